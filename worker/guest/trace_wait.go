package guest

import (
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

// wakeSignal interrupts the tracer's wait.
const wakeSignal = unix.SIGPWR

// manyEvents is when a second processor begins to pay.
const manyEvents = 32

// waiter is the one thread that may make ptrace requests. Any thread's wait would
// take its events, so once it has started it also reaps for the process table.
type waiter struct {
	start   sync.Once
	tid     atomic.Int64
	blocked atomic.Bool
	// handling is set while some process waits for us.
	handling atomic.Bool
	work     chan func()
	// eager lets it keep a processor between events that come in quick succession.
	eager bool
	// reaped is the CPU time of all the children that we have reaped.
	reaped time.Duration
}

// submit returns once the tracer's thread has begun work.
func (t *tracer) submit(work func()) (done <-chan struct{}) {
	t.start.Do(func() {
		t.work = make(chan func(), 16)
		t.table.handOver()
		go t.run()
	})
	begun, ended := make(chan struct{}), make(chan struct{})
	t.work <- func() {
		close(begun)
		work()
		close(ended)
	}
	for { // a signal that comes just before the wait is lost
		if t.blocked.Load() {
			_ = unix.Tgkill(unix.Getpid(), int(t.tid.Load()), wakeSignal)
		}
		select {
		case <-begun:
			return ended
		case <-time.After(time.Millisecond):
		}
	}
}

func (t *tracer) run() {
	runtime.LockOSThread()
	t.tid.Store(int64(unix.Gettid()))
	letInterrupt(wakeSignal)
	var onChild, byDefault signalAction
	// While we wait, a SIGCHLD for each event would only wake other threads.
	sigaction(unix.SIGCHLD, &byDefault, &onChild)
	t.reaped = childrenCPU()
	for events, keep := 0, false; ; {
		t.blocked.Store(true)
		if len(t.work) > 0 {
			t.blocked.Store(false)
			(<-t.work)()
			continue
		}
		var status unix.WaitStatus
		var usage unix.Rusage
		pid, errno := waitForAny(&status, &usage, &t.handling, keep)
		t.blocked.Store(false)
		if events++; t.eager && events == manyEvents {
			letInterrupt(unix.SIGURG) // by which Go takes a processor back
			runtime.GOMAXPROCS(2)
		}
		keep = t.eager && events >= manyEvents && errno == 0
		switch errno {
		case 0:
			t.handle(pid, status, &usage)
			t.handling.Store(false)
		case unix.ECHILD:
			sigaction(unix.SIGCHLD, &onChild, nil)
			t.drain()
			select {
			case work := <-t.work:
				work()
			case <-t.table.stirred:
			}
			sigaction(unix.SIGCHLD, &byDefault, nil)
		}
	}
}

// behind reports whether a process may be stopped because the tracer waits for a CPU.
func (t *tracer) behind() bool {
	stat, _ := readStat("self/task/" + strconv.FormatInt(t.tid.Load(), 10))
	return t.handling.Load() || stat.state == 'R'
}

// busy is the CPU time of the tracer's thread. A process that waits for that work, such as
// the hashing of its program, would wait on an idle host too.
func (t *tracer) busy() time.Duration {
	const ofThread = 6 // CPUCLOCK_PERTHREAD_MASK | CPUCLOCK_SCHED
	var used unix.Timespec
	if tid := int32(t.tid.Load()); tid != 0 {
		_ = unix.ClockGettime(^tid<<3|ofThread, &used)
	}
	return time.Duration(used.Nano())
}

// drain handles the events that are there already, or as many as a fork bomb lets it.
func (t *tracer) drain() {
	for range process.MaxRuns {
		var status unix.WaitStatus
		var usage unix.Rusage
		pid, _ := unix.Wait4(-1, &status, unix.WALL|unix.WNOHANG, &usage)
		if pid <= 0 {
			return
		}
		t.handle(pid, status, &usage)
	}
}

// passOn tells the process table of an end. A tracer hears of others' children
// too, whose CPU time is their parents' to count.
func (t *tracer) passOn(pid int, status unix.WaitStatus, usage *unix.Rusage) {
	before := t.reaped
	t.reaped = childrenCPU()
	t.table.endTraced(pid, endingOf(status, cpuOf(usage), usage.Maxrss), t.reaped-before)
}

func cpuOf(usage *unix.Rusage) time.Duration {
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func childrenCPU() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_CHILDREN, &usage)
	return cpuOf(&usage)
}

// letInterrupt has a signal end a wait, which would otherwise be restarted.
func letInterrupt(signal unix.Signal) {
	const restart = 0x10000000 // SA_RESTART
	var action signalAction
	sigaction(signal, nil, &action)
	action.flags &^= restart
	sigaction(signal, &action, nil)
}

type signalAction struct{ handler, flags, restorer, mask uint64 }

func sigaction(signal unix.Signal, set, old *signalAction) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(old)), 8, 0, 0)
}

func ptrace(request, pid int, data uintptr) unix.Errno {
	_, _, errno := unix.RawSyscall6(unix.SYS_PTRACE, uintptr(request), uintptr(pid), 0, data, 0, 0)
	return errno
}
