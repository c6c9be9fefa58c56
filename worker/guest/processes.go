package guest

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// commandCapabilities is what root has inside a sandbox: a container's usual
// set, less the making of devices. It cannot mount, trace the agent or lift a limit.
var commandCapabilities = []int{
	unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_KILL,
	unix.CAP_SETGID, unix.CAP_SETUID, unix.CAP_SETPCAP, unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_RAW,
	unix.CAP_SYS_CHROOT, unix.CAP_AUDIT_WRITE, unix.CAP_SETFCAP,
}

// ending is how a process ended, with what its waited-for children used.
type ending struct {
	code int
	cpu  time.Duration
	rss  int64
	// early says that the process gave its status but still lives, so cpu is not known.
	early bool
}

func endingOf(status unix.WaitStatus, cpu time.Duration, rssKiB int64) ending {
	code := status.ExitStatus()
	if status.Signaled() {
		code = 128 + int(status.Signal())
	}
	return ending{code: code, cpu: cpu, rss: rssKiB << 10}
}

// processTable starts processes and, as PID 1, reaps all of them.
type processTable struct {
	starts chan func()

	mu      sync.Mutex
	waiting map[int]chan ending
	// orphanCPU is what reaped processes that nobody waited for had used.
	orphanCPU time.Duration
}

// newProcessTable runs setUp on the thread that starts every process, which
// inherits that thread's capability bounds and v1 cgroups.
func newProcessTable(setUp func() error) (*processTable, error) {
	t := &processTable{starts: make(chan func()), waiting: map[int]chan ending{}}
	ignoreDeadlySignals()
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		for range children {
			t.reap()
		}
	}()
	failed := make(chan error)
	go func() {
		runtime.LockOSThread()
		failed <- setUp()
		for start := range t.starts {
			start()
		}
	}()
	return t, <-failed
}

// ignoreDeadlySignals removes Go's handlers. The kernel drops a signal that is
// sent to PID 1 from inside only if it has none.
func ignoreDeadlySignals() {
	var defaultAction [4]uint64
	for _, sig := range []unix.Signal{
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT,
		unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS,
	} {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&defaultAction)), 0, 8, 0, 0)
	}
}

// boundCapabilities limits what the calling thread's children can ever hold.
func boundCapabilities() error {
	for capability := range 64 {
		if slices.Contains(commandCapabilities, capability) {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); err == unix.EINVAL {
			break // past the kernel's last
		} else if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	sets[0].Inheritable, sets[1].Inheritable = 0, 0
	return unix.Capset(&header, &sets[0])
}

func (t *processTable) start(path string, argv []string, attr *syscall.ProcAttr) (pid int, ended <-chan ending, err error) {
	done := make(chan struct{})
	t.starts <- func() {
		defer close(done)
		t.mu.Lock() // so that it is not reaped before it is known
		defer t.mu.Unlock()
		if pid, err = syscall.ForkExec(path, argv, attr); err == nil {
			ended = t.expectLocked(pid)
		}
	}
	<-done
	return pid, ended, err
}

// expect waits for a process that another parent started.
func (t *processTable) expect(pid int) <-chan ending {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.expectLocked(pid)
}

func (t *processTable) expectLocked(pid int) <-chan ending {
	t.waiting[pid] = make(chan ending, 1)
	return t.waiting[pid]
}

func (t *processTable) reap() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		var status unix.WaitStatus
		var usage unix.Rusage
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, &usage)
		if err == unix.EINTR {
			continue
		}
		if pid <= 0 {
			return
		}
		t.endLocked(pid, endingOf(status, time.Duration(usage.Utime.Nano()+usage.Stime.Nano()), usage.Maxrss))
	}
}

func (t *processTable) end(pid int, how ending) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.endLocked(pid, how)
}

func (t *processTable) endLocked(pid int, how ending) {
	if waiter, ok := t.waiting[pid]; ok {
		waiter <- how
		delete(t.waiting, pid)
	} else {
		t.orphanCPU += how.cpu
	}
}

// endIfGone settles a process whose parent reaped it and died without a word.
func (t *processTable) endIfGone(pid int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if unix.Kill(pid, 0) == unix.ESRCH {
		t.endLocked(pid, ending{code: 128 + int(unix.SIGKILL)})
	}
}

func (t *processTable) orphansUsed() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.orphanCPU
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
