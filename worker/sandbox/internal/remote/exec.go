package remote

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// killTimeout is how long a guest may go on reporting on a command that it was told to kill.
const killTimeout = 2 * time.Minute

// maxReport is more than an honest guest sends. The rest is dropped.
const maxReport = 24 << 20

// execution is one command, as the host sees it.
type execution struct {
	process.Command
	clock clock
	// written counts the bytes of stdout and stderr.
	written [2]int64
	// limit is the first limit that the host saw passed.
	limit      process.Status
	kill       func()
	unequipped bool
	report     []byte
	rest       rest
}

func (r *remote) Exec(ctx context.Context, command process.Command) (exit process.Exit, err error) {
	if err := ctx.Err(); err != nil {
		return process.Exit{}, err
	}
	request := &wire.Exec{
		Argv: command.Argv, Python: command.Python, Env: command.Env, Dir: command.Dir, User: command.User,
		Stdin: command.Stdin != nil, KeepBackground: command.KeepBackground, Trace: command.Trace,
	}
	if command.Terminal != nil {
		request.Terminal = &command.Terminal.Size
	}
	if follower, ok := r.machine.(Follower); ok && command.Trace != nil {
		complete := follower.Follow(request)
		defer func() { exit.Report = complete(exit.Report) }()
	}
	e := &execution{Command: command, clock: newClock(r.machine, r.scale, time.Now())}
	// Only a guest that is still there can be given the command.
	first := !r.session.IsClosed() && !r.used.Swap(true)
	c, err := r.open(wire.Request{Exec: request})
	if err != nil {
		return process.Exit{}, r.broke(ctx, err)
	}
	defer c.stream.abandon()
	finished := make(chan struct{})
	defer close(finished)
	e.kill = sync.OnceFunc(func() { go r.kill(c, finished) })
	defer context.AfterFunc(ctx, e.kill)()
	e.sendInput(c, finished)
	e.rest = rest{remote: r, target: c.stream, paused: command.Paused}
	defer e.rest.end()

	exit, err = e.follow(c)
	switch {
	case ctx.Err() != nil:
		return exit, ctx.Err()
	case errors.As(err, new(callerError)):
		e.kill()
		return exit, errors.Unwrap(err)
	case err != nil:
		return exit, r.broke(ctx, err)
	case e.unequipped && first && r.sharesKernel(): // later, a command may have used up what was needed
		return exit, errors.New("the guest could not make a cgroup or pipes for its first command")
	}
	// A command may well hide that its writes failed, or that a child was killed.
	return exit, r.machine.Fault(false)
}

// sharesKernel reports whether the guest draws on the host's own resources.
// Elsewhere it cannot lack them, and its word must not earn a retry.
func (r *remote) sharesKernel() bool {
	_, shares := r.machine.(interface{ SharesKernel() })
	return shares
}

func (r *remote) kill(target call, finished <-chan struct{}) {
	giveUp := time.AfterFunc(killTimeout, target.stream.abandon)
	defer giveUp.Stop()
	if c, err := r.open(wire.Request{Kill: target.stream.StreamID()}); err == nil {
		c.stream.abandon()
	}
	<-finished
}

func (e *execution) sendInput(c call, finished <-chan struct{}) {
	c.stream.endless.Store(true)
	if e.Stdin != nil {
		go func() {
			if c.sendAll(e.Stdin) != nil {
				_ = c.Send(wire.KindEnd, nil)
			}
		}()
	}
	if e.Terminal != nil {
		go func() {
			for {
				select {
				case size := <-e.Terminal.Resize:
					_ = c.SendMessage(size)
				case <-finished:
					return
				}
			}
		}()
	}
}

// callerError is a failure of the caller's own writer.
type callerError struct{ error }

func (e callerError) Unwrap() error { return e.error }

// follow reads output and events up to the last event.
func (e *execution) follow(c call) (process.Exit, error) {
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return process.Exit{}, err
		}
		var event wire.Event
		switch kind {
		case wire.KindData:
			err = e.output(e.Stdout, &e.written[0], payload)
		case wire.KindStderr:
			err = e.output(e.Stderr, &e.written[1], payload)
		case wire.KindTrace:
			if e.Trace != nil && len(e.report) < maxReport {
				e.report = append(e.report, payload...)
			}
		default:
			if err = json.Unmarshal(payload, &event); err == nil {
				e.account(event)
			}
		}
		if err != nil {
			return process.Exit{}, err
		}
		if event.Status != "" {
			return e.exit(event)
		}
	}
}

func (e *execution) output(to io.Writer, written *int64, data []byte) error {
	if room := e.Output - *written; e.Output > 0 && int64(len(data)) > room {
		data = data[:room]
		e.stop(process.OutputLimit)
	}
	*written += int64(len(data))
	if to == nil || len(data) == 0 {
		return nil
	}
	if _, err := to.Write(data); err != nil {
		return callerError{err}
	}
	return nil
}

func (e *execution) account(event wire.Event) {
	now, paused := time.Now(), e.Paused != nil && e.Paused()
	e.clock.advance(now, event, e.rest.end() || paused)
	running := event.Status == ""
	e.rest.consider(now, event, paused && running && e.limit == "")
	// CPU time also counts at the end, so that the verdict does not hang on when we looked.
	if e.clock.overCPU(e.CPUTime) || running && e.clock.overWall(e.WallTime) {
		e.stop(process.Timeout)
	}
}

func (e *execution) stop(limit process.Status) {
	if e.limit == "" {
		e.limit = limit
		e.kill()
	}
}

func (e *execution) exit(last wire.Event) (process.Exit, error) {
	exit := process.Exit{Status: last.Status, Code: last.Code & 0xff, CPU: e.clock.cpu, PeakMemory: max(0, last.PeakMemory), Wall: e.clock.wall}
	e.unequipped, exit.Report = last.Unequipped, readReport(e.report)
	switch last.Status {
	case process.Exited, process.MemoryLimit, process.ProcessLimit, process.DiskLimit:
	default:
		return exit, errors.New("the guest gave an unknown status")
	}
	if e.limit != "" {
		exit.Status = e.limit
	}
	return exit, nil
}
