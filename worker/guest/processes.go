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

func capabilityMask(capabilities []int) (mask uint64) {
	for _, capability := range capabilities {
		mask |= 1 << capability
	}
	return mask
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

// processTable reaps every process, as PID 1 must, and tells those who wait.
type processTable struct {
	mu      sync.Mutex
	waiting map[int]chan ending
	// orphanCPU is what reaped processes that nobody waited for had used.
	orphanCPU time.Duration
	// Once a tracer has taken over the reaping, stirred tells it that there may be a child.
	handedOver bool
	stirred    chan struct{}
}

func newProcessTable() *processTable {
	t := &processTable{waiting: map[int]chan ending{}, stirred: make(chan struct{}, 1)}
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		for range children {
			t.reap()
		}
	}()
	return t
}

// thread runs work on one thread of its own. Capability bounds, v1 cgroups and
// the root folder belong to a thread, and a process inherits those of the one that starts it.
type thread chan func()

func newThread(setUp func() error) (t thread, err error) {
	t = make(thread)
	go func() {
		runtime.LockOSThread()
		for work := range t {
			work()
		}
	}()
	t.do(func() { err = setUp() })
	return t, err
}

func (t thread) do(work func()) {
	done := make(chan struct{})
	t <- func() {
		defer close(done)
		work()
	}
	<-done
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
func boundCapabilities(kept []int) error {
	for capability := range 64 {
		if slices.Contains(kept, capability) {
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

// start starts a process from the calling thread.
func (t *processTable) start(path string, argv []string, attr *syscall.ProcAttr) (int, <-chan ending, error) {
	t.mu.Lock() // so that it is not reaped before it is known
	defer t.mu.Unlock()
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return 0, nil, err
	}
	t.stir()
	return pid, t.expectLocked(pid), nil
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

func (t *processTable) handOver() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handedOver = true
}

func (t *processTable) stir() {
	select {
	case t.stirred <- struct{}{}:
	default:
	}
}

func (t *processTable) reap() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.handedOver {
		t.stir()
		return
	}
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
		t.endLocked(pid, endingOf(status, cpuOf(&usage), usage.Maxrss))
	}
}

// end is for a process whose end a tracer may have told of already.
func (t *processTable) end(pid int, how ending) { t.endTraced(pid, how, 0) }

// endTraced counts only orphanCPU for a process that nobody waits for.
func (t *processTable) endTraced(pid int, how ending, orphanCPU time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.waiting[pid] == nil {
		how.cpu = orphanCPU
	}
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
