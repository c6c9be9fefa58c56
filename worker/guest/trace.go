package guest

import (
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

const traceOptions = unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK | unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACEEXEC

// booted is when this program began.
var booted = time.Now()

// tracer follows commands with ptrace, stopping them only at forks, execs and
// signals. Unlike a seccomp listener, that cannot make an exec or an exit fail.
type tracer struct {
	waiter
	table *processTable
	// always says that every process needs a tracer; see automount.go.
	always bool

	mu    sync.Mutex
	tasks map[int]*tracee // by thread
	// early holds threads that stopped before their parents told of them.
	early map[int]bool
	// leaving holds threads to let go at their next stop; debuggers wait for that.
	leaving   map[int]bool
	debuggers []int
	programs  map[stamp]*program
	// ruled is the last command that had program rules.
	ruled *launch

	ledger process.Ledger
	runs   []*process.Entry
}

// tracee is a process. All but pid are zero for one that is not recorded.
type tracee struct {
	pid     int
	command *launch
	run     *process.Entry
	// forked says that it still runs its parent's program.
	forked bool
	// heir is the command that its first child is recorded for.
	heir *launch
}

func newTracer(table *processTable) *tracer {
	return &tracer{table: table, tasks: map[int]*tracee{}, early: map[int]bool{}, leaving: map[int]bool{}, programs: map[stamp]*program{}}
}

func (t *tracer) handle(pid int, status unix.WaitStatus, usage *unix.Rusage) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.tasks[pid]
	if !status.Stopped() {
		if p != nil && p.pid == pid && p.run != nil {
			p.run.Exit(endingOf(status, 0, 0).code, time.Since(booted))
		}
		t.forget(pid)
		t.passOn(pid, status, usage)
		return
	}
	if p == nil {
		facts := readAt(unix.AT_FDCWD, "/proc/"+strconv.Itoa(pid)+"/status")
		group := int(keyedValue(facts, "Tgid:"))
		if t.early[pid] = true; group == pid {
			p = t.born(pid, t.tasks[int(keyedValue(facts, "PPid:"))], false)
		} else {
			p = t.born(pid, t.tasks[group], true)
		}
	}
	request, signal := unix.PTRACE_CONT, 0
	switch event, cause := int(status>>16), unix.Signal(status>>8&0xff); event {
	case 0:
		signal = int(cause)
	case unix.PTRACE_EVENT_STOP:
		if cause != unix.SIGTRAP {
			request = unix.PTRACE_LISTEN // job control has stopped it
		}
	case unix.PTRACE_EVENT_SECCOMP:
		clearNoAutomount(pid)
	case unix.PTRACE_EVENT_EXEC:
		if former, err := unix.PtraceGetEventMsg(pid); err == nil && int(former) != pid {
			t.forget(int(former))
		}
		if t.executed(p) {
			return
		}
	case unix.PTRACE_EVENT_FORK, unix.PTRACE_EVENT_VFORK, unix.PTRACE_EVENT_CLONE:
		message, err := unix.PtraceGetEventMsg(pid)
		if child := int(message); t.early[child] {
			delete(t.early, child)
		} else if err == nil {
			t.born(child, p, event == unix.PTRACE_EVENT_CLONE && unix.Tgkill(p.pid, child, 0) == nil)
		}
	}
	if t.leaving[pid] {
		request = unix.PTRACE_DETACH
	}
	if ptrace(request, pid, uintptr(signal)) == 0 && request == unix.PTRACE_DETACH {
		t.forget(pid)
	}
}

func (t *tracer) forget(thread int) {
	delete(t.tasks, thread)
	if delete(t.leaving, thread); len(t.leaving) == 0 {
		debuggers := t.debuggers
		t.debuggers = nil
		for _, pid := range debuggers {
			_ = ptrace(unix.PTRACE_DETACH, pid, 0)
			delete(t.tasks, pid)
		}
	}
}

func (t *tracer) born(pid int, parent *tracee, thread bool) *tracee {
	p := &tracee{pid: pid, forked: true}
	switch {
	case parent == nil: // its parent has died, or gave it to its own by CLONE_PARENT
		p.command, t.ledger.Truncated = t.ruled, t.ledger.Truncated || !t.always
	case thread:
		p = parent
	case parent.heir != nil:
		t.lead(p, parent.heir, nil, "")
		if parent.heir = nil; !t.always {
			t.leaving[parent.pid] = true
		}
	case parent.run != nil:
		p.command, p.run = parent.command, t.record(parent.command, parent.run.ID, parent.run.Argv, parent.run.Program)
	default:
		p.command = parent.command
	}
	t.tasks[pid] = p
	return p
}

// lead makes p the first recorded process of a command.
func (t *tracer) lead(p *tracee, l *launch, argv []string, program string) {
	p.command, p.forked, p.run = l, false, t.record(l, 0, argv, program)
	if l.Trace.HasRules() {
		t.ruled = l
	}
}

// record returns nil past the bounds.
func (t *tracer) record(l *launch, parent int, argv []string, program string) *process.Entry {
	r := t.ledger.Add(parent, argv, program, time.Since(booted))
	if r != nil {
		t.runs, l.runs = append(t.runs, r), append(l.runs, r)
	}
	return r
}

// executed notes the program that a stopped process is about to run. It
// reports whether the process has been dealt with, and must not be resumed.
func (t *tracer) executed(p *tracee) bool {
	if p.command == nil {
		return false
	}
	folder := "/proc/" + strconv.Itoa(p.pid)
	path, _ := os.Readlink(folder + "/exe")
	argv := t.readArgv(folder + "/cmdline")
	if p.run != nil && (p.forked || p.run.Program == "" && !p.command.Trace.FirstChild) {
		t.ledger.Name(p.run, argv, path)
	} else if p.run != nil {
		p.run.Finish(time.Since(booted))
		p.run = t.record(p.command, p.run.ID, argv, path)
	}
	p.forked = false
	if rules := p.command.Trace; rules.HasRules() {
		if t.permits(rules, folder+"/exe") {
			return false
		}
		if _ = unix.Kill(p.pid, unix.SIGKILL); p.run != nil {
			p.run.Denied = true
		}
		return true
	}
	if t.always || !t.usesPtrace(folder+"/exe") {
		return false
	}
	t.standAside(p, argv)
	return true
}

func (t *tracer) readArgv(path string) []string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	var buffer [process.MaxArgv]byte
	n, _ := unix.Read(fd, buffer[:])
	return t.ledger.SplitArgv(buffer[:max(n, 0)])
}

// standAside lets go of a debugger, and first of the processes that its
// arguments may name, since a thread can have only one tracer.
func (t *tracer) standAside(debugger *tracee, argv []string) {
	t.ledger.Truncated = true
	released := map[*tracee]bool{debugger: true}
	for _, word := range argv {
		pid, _ := strconv.Atoi(word[strings.LastIndexAny(word, "p= ")+1:])
		if target := t.tasks[pid]; target != nil {
			released[target] = true
		}
	}
	for thread, p := range t.tasks {
		if !released[p] {
			continue
		}
		if p.run != nil {
			p.run.Over = true
		}
		if stat, ok := readStat(strconv.Itoa(thread)); p != debugger && ok && stat.state != 'Z' && ptrace(unix.PTRACE_INTERRUPT, thread, 0) == 0 {
			t.leaving[thread] = true
		}
	}
	t.debuggers = append(t.debuggers, debugger.pid)
	t.forget(debugger.pid)
}
