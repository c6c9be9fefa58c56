package guest

import (
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

var errUnfollowed = errors.New("the kernel does not let it be traced, which program rules need")

// spawn starts a process from the calling thread. It is traced if l, which may be nil, or the kernel needs that.
func (t *tracer) spawn(l *launch, path string, argv []string, attr *syscall.ProcAttr) (pid int, ended <-chan ending, err error) {
	if l != nil && l.Trace == nil {
		l = nil
	}
	if l == nil && !t.always {
		return t.table.start(path, argv, attr)
	}
	ruled, sys := l != nil && l.Trace.HasRules(), attr.Sys
	joinLater := ruled && sys.UseCgroupFD // under the rules' filter there is no clone3
	sys.Ptrace, sys.UseCgroupFD = true, sys.UseCgroupFD && !joinLater

	// The tracer waits meanwhile, or it would take the stops that are meant for this thread.
	stopped, followed := make(chan bool), false
	done := t.submit(func() {
		if !<-stopped {
			return
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		p := t.seize(pid)
		if followed = p != nil; !followed && ruled {
			_ = unix.Kill(pid, unix.SIGKILL)
		} else if followed && l != nil && l.Trace.FirstChild {
			p.heir = l
		} else if followed && l != nil {
			t.lead(p, l, nil, "")
			_ = t.executed(p) // it stays stopped until the signal below
		}
		_ = unix.Kill(pid, unix.SIGCONT)
	})
	pid, ended, err = t.table.start(path, argv, attr)
	if err == nil && joinLater && writeAt(sys.CgroupFD, "cgroup.procs", strconv.Itoa(pid)) != nil {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	stopped <- err == nil && t.park(pid)
	<-done
	refused := errors.Is(err, unix.EPERM)
	if l != nil {
		l.unfollowed = refused || err == nil && !followed
	}
	if refused && ruled {
		return 0, nil, errUnfollowed
	} else if refused {
		sys.Ptrace = false
		return t.table.start(path, argv, attr)
	}
	return pid, ended, err
}

// park takes a child from the trap after its exec to a plain stop. Only
// PTRACE_SEIZE keeps job control working, and Go cannot start a process under it.
func (t *tracer) park(pid int) bool {
	stops := func() bool {
		var status unix.WaitStatus
		var usage unix.Rusage
		_, err := unix.Wait4(pid, &status, unix.WUNTRACED, &usage)
		for err == unix.EINTR {
			_, err = unix.Wait4(pid, &status, unix.WUNTRACED, &usage)
		}
		if err == nil && !status.Stopped() {
			t.passOn(pid, status, &usage)
		}
		return err == nil && status.Stopped()
	}
	if !stops() {
		return false
	}
	_, _ = unix.Kill(pid, unix.SIGSTOP), ptrace(unix.PTRACE_DETACH, pid, 0)
	return stops()
}

// seize returns nil if the kernel refuses.
func (t *tracer) seize(pid int) *tracee {
	options := uintptr(traceOptions)
	if t.always {
		options |= unix.PTRACE_O_TRACESECCOMP
	}
	if known := t.tasks[pid]; known != nil && t.always {
		return known
	} else if ptrace(unix.PTRACE_SEIZE, pid, options) != 0 {
		return nil
	}
	t.tasks[pid] = &tracee{pid: pid}
	return t.tasks[pid]
}

// adopt follows a fork of the warm interpreter, which is waiting for us or for its input.
func (t *tracer) adopt(l *launch, pid int, python string, awaitChild bool) {
	<-t.submit(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		switch p := t.seize(pid); {
		case p == nil:
			l.unfollowed = true
		case awaitChild:
			p.heir = l
		case l.Trace.Completion:
			t.lead(p, l, nil, python)
		default:
			t.lead(p, l, slices.Concat([]string{"python3"}, l.Python.Args), python)
		}
	})
}

// settle catches up with what has happened to a command's processes, and
// with left set, notes those that still run.
func (t *tracer) settle(l *launch, left bool) {
	open := func(r *run) bool { return r.command == l && !r.over && (r.Parent != 0 || !left && !l.Trace.FirstChild) }
	t.mu.Lock()
	behind := slices.ContainsFunc(t.runs, open)
	t.mu.Unlock()
	if !behind {
		return
	}
	<-t.submit(t.drain)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.runs {
		if left && open(r) {
			r.Left, r.reported = true, false
		}
	}
}

// report sends the host what is new. l is nil if the request ran nothing.
func (a *agent) report(conn *wire.Conn, request *process.Trace, l *launch) {
	var report process.Report
	if request.Files {
		report.Files, report.Truncated = a.changedFiles(request.Completion)
	}
	t := a.tracer
	if l != nil {
		t.settle(l, false)
		report.Unfollowed = l.unfollowed
	}
	t.mu.Lock()
	for _, r := range t.runs {
		if !r.reported {
			report.Runs, r.reported = append(report.Runs, r.Run), true
		}
	}
	report.Now, report.Truncated = time.Since(booted), report.Truncated || t.truncated
	t.mu.Unlock()
	text, _ := json.Marshal(report)
	_, _ = conn.Writer(wire.KindTrace).Write(text)
}
