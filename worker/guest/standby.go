package guest

import (
	"encoding/json"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// startStandby starts each warm program and lets it run until it waits for its
// input. A fork whose first command is that program then has no process to start.
func (a *agent) startStandby() {
	if a.python == nil {
		return
	}
	for name := range a.env.Programs {
		l, err := a.launch(&a.plain, wire.Exec{Python: &process.Python{Program: name}, User: "0"})
		if err != nil {
			continue
		}
		for quiet, deadline := 0, time.Now().Add(time.Minute); quiet < 3 && time.Now().Before(deadline); quiet++ {
			time.Sleep(shortestTick)
			if l.tree.sample().runnable {
				quiet = -1
			}
		}
		l.cpu = l.tree.sample().cpu
		for pid, stat := range readProcesses() {
			if stat.parent == l.pid {
				l.child = pid
			}
		}
		a.standby = append(a.standby, l)
	}
}

// rouseStandby tells the waiting programs that their input may come soon.
func (a *agent) rouseStandby() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.roused {
		return
	}
	a.roused = true
	for _, l := range a.standby {
		_ = unix.Kill(l.pid, unix.SIGWINCH) // ignored by those that have no use for it
		if a.confine.firstTick > 0 {        // emulated
			a.limberUp(l)
		}
	}
}

// limberUp goes through what a command's start and end will, and changes nothing.
// An emulator then has that code translated before the command comes.
func (a *agent) limberUp(l *launch) {
	request, _ := json.Marshal(wire.Request{Exec: &wire.Exec{Python: l.Python, User: "0", Stdin: true, Trace: &process.Trace{Files: true}}})
	_ = json.Unmarshal(request, new(wire.Request))
	if r, w, err := os.Pipe(); err == nil {
		go func() {
			_, _ = w.Write(request)
			_ = w.Close()
		}()
		_, _ = io.ReadAll(r)
		_ = r.Close()
	}
	_, _ = a.survey(), a.confine.peak()
	_, _ = json.Marshal(process.Report{Runs: []process.Run{{}}})
	_, _ = json.Marshal(wire.Event{CPU: l.tree.finalCPU(ending{}), Status: process.Exited})
}

// takeStandby returns the waiting program that request asks for, if there is
// one. It kills the rest, so that no command ever meets them.
func (a *agent) takeStandby(v *view, request wire.Exec) (taken *launch) {
	a.mu.Lock()
	defer a.mu.Unlock()
	plain := v == &a.plain && request.Python != nil && request.User == "0" && request.Dir == "" && request.Terminal == nil &&
		len(request.Python.Args)+len(request.Env) == 0
	for _, l := range a.standby {
		if plain && request.Python.Program == l.Python.Program && len(l.ended) == 0 {
			taken, l.Exec = l, request
			continue
		}
		l.tree.kill()
		l.streams.discard()
		l.tree.release()
	}
	a.standby = nil
	return taken
}
