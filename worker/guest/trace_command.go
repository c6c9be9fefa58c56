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

// ptraced reports whether it is for us to follow the command, and not for the host.
func (l *launch) ptraced() bool { return l.Trace != nil && l.Cgroup == "" }

// spawn starts a process from the calling thread. It is traced if l, which may be nil, or the kernel needs that.
func (t *tracer) spawn(l *launch, path string, argv []string, attr *syscall.ProcAttr) (pid int, ended <-chan ending, err error) {
	if l != nil && !l.ptraced() {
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
	var entry uint64
	done := t.submit(func() {
		if !<-stopped {
			return
		}
		if followed = t.take(l, pid); ruled && followed {
			t.enable(pid, entry)
		} else if ruled {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		_ = unix.Kill(pid, unix.SIGCONT)
	})
	pid, ended, err = t.table.start(path, argv, attr)
	if err == nil && joinLater && writeAt(sys.CgroupFD, "cgroup.procs", strconv.Itoa(pid)) != nil {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	trapped := err == nil && t.stops(pid)
	if trapped && ruled {
		entry = disable(pid)
	}
	stopped <- trapped && t.park(pid)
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

// take seizes a parked child for l, which may be nil. It reports whether the kernel let it.
func (t *tracer) take(l *launch, pid int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.seize(pid)
	if p != nil && l != nil && l.Trace.FirstChild {
		p.heir = l
	} else if p != nil && l != nil {
		t.lead(p, l, nil, "")
		_ = t.executed(p)
	}
	return p != nil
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
	if !l.ptraced() {
		l.outside.Python = python
		return
	}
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
	if left && !l.ptraced() {
		var now unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
		l.outside.Ended = time.Duration(now.Nano())
	}
	open := func(r *process.Entry) bool { return !r.Over && (r.Parent != 0 || !left && !l.Trace.FirstChild) }
	t.mu.Lock()
	behind := slices.ContainsFunc(l.runs, open)
	t.mu.Unlock()
	if !behind {
		return
	}
	<-t.submit(t.drain)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range l.runs {
		if left && open(r) {
			r.Leave()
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
		report.Unfollowed, report.Outside = l.unfollowed, l.outside
	}
	t.mu.Lock()
	report.AddNews(t.runs)
	report.Now, report.Truncated = time.Since(booted), report.Truncated || t.ledger.Truncated
	t.mu.Unlock()
	text, _ := json.Marshal(report)
	_, _ = conn.Writer(wire.KindTrace).Write(text)
}
