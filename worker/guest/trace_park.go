package guest

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// park takes a child from the trap after its exec to a plain stop. Only
// PTRACE_SEIZE keeps job control working, and Go cannot start a process under it.
func (t *tracer) park(pid int) bool {
	_, _ = unix.Kill(pid, unix.SIGSTOP), ptrace(unix.PTRACE_DETACH, pid, 0)
	return t.stops(pid)
}

// stops waits for a child to stop, and returns false if it ends.
func (t *tracer) stops(pid int) bool {
	status, usage, err := nextChange(pid)
	if err == nil && !status.Stopped() {
		t.passOn(pid, status, &usage)
	}
	return err == nil && status.Stopped()
}

func nextChange(pid int) (status unix.WaitStatus, usage unix.Rusage, err error) {
	for err = unix.EINTR; err == unix.EINTR; {
		_, err = unix.Wait4(pid, &status, unix.WUNTRACED|unix.WALL, &usage)
	}
	return status, usage, err
}

// nowhere is an address at which a new program has nothing mapped.
const nowhere = 0

// disable points a trapped child at no code, and returns where its program begins.
// Any process can end a plain stop with SIGCONT; this child then faults, and runs nothing untraced.
func disable(pid int) (entry uint64) {
	var none uint64 // see holdContinue
	_, _, _ = unix.RawSyscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(pid), unsafe.Sizeof(none), uintptr(unsafe.Pointer(&none)), 0, 0)
	return jump(pid, nowhere)
}

// enable undoes disable once the child is seized. It is in a stop by then, or on its way to the fault.
func (t *tracer) enable(pid int, entry uint64) {
	if status, usage, err := nextChange(pid); err == nil {
		if status.Stopped() {
			jump(pid, entry)
		}
		t.handle(pid, status, &usage)
	}
}

// jump has a stopped tracee go on at an address, or else kills it. It returns the former one.
func jump(pid int, to uint64) (from uint64) {
	var registers unix.PtraceRegs
	err := unix.PtraceGetRegs(pid, &registers)
	if from = registers.PC(); err == nil {
		registers.SetPC(to)
		err = unix.PtraceSetRegs(pid, &registers)
	}
	if err != nil {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	return from
}

// holdContinue blocks SIGCONT in the calling thread's children, until disable. Before
// its exec, the signal would stop a traced child while that thread still waits for it.
func holdContinue() error {
	var set unix.Sigset_t
	set.Val[0] = 1 << (unix.SIGCONT - 1)
	return unix.PthreadSigmask(unix.SIG_BLOCK, &set, nil)
}
