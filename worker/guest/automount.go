package guest

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"
)

// The gVisor in Debian 12 refuses AT_NO_AUTOMOUNT, which coreutils passes to
// every stat, so that even ls fails there. The flag means nothing in a sandbox.
// On such a kernel the supervisor traces all processes, and clears it.

func refusesNoAutomount() bool {
	var stat unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, "/", unix.AT_NO_AUTOMOUNT, unix.STATX_TYPE, &stat) == unix.EINVAL
}

// stopAtNoAutomount has the calling thread's children stop for their tracer at just those calls.
func stopAtNoAutomount() error {
	var f filter
	f.load(callOffset)
	f.answerUnless(unix.SYS_STATX, unix.SECCOMP_RET_ALLOW)
	f.load(argumentOffset(2))
	f.answerIf(unix.BPF_JSET, unix.AT_NO_AUTOMOUNT, unix.SECCOMP_RET_TRACE)
	f.answer(unix.SECCOMP_RET_ALLOW)
	return f.install(0)
}

func ptrace(request, pid int, data uintptr) unix.Errno {
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(pid), 0, data, 0, 0)
	return errno
}

// seize traces each of a process's threads, and all that they start. The caller's thread must be locked.
func seize(pid int) {
	const options = unix.PTRACE_O_TRACESECCOMP | unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK | unix.PTRACE_O_TRACECLONE
	for more := true; more; {
		more = false
		for _, name := range numberedEntries("/proc/" + strconv.Itoa(pid) + "/task") {
			thread, _ := strconv.Atoi(name)
			more = ptrace(unix.PTRACE_SEIZE, thread, options) == 0 || more
		}
	}
}

// clearNoAutomount serves the seized agent until it ends.
func clearNoAutomount(agent int) error {
	var status unix.WaitStatus
	for {
		pid, err := unix.Wait4(-1, &status, unix.WALL, nil)
		switch event, signal := int(status>>16), unix.Signal(status>>8&0xff); {
		case err == unix.EINTR:
		case err != nil || pid == agent && (status.Exited() || status.Signaled()):
			return errors.Join(errors.New("the agent ended"), err)
		case status.Exited() || status.Signaled():
		case event == 0:
			_ = unix.PtraceCont(pid, int(signal))
		case event == unix.PTRACE_EVENT_STOP && signal != unix.SIGTRAP:
			_ = ptrace(unix.PTRACE_LISTEN, pid, 0)
		default:
			var registers unix.PtraceRegs
			if event == unix.PTRACE_EVENT_SECCOMP && unix.PtraceGetRegs(pid, &registers) == nil {
				*thirdArgument(&registers) &^= unix.AT_NO_AUTOMOUNT
				_ = unix.PtraceSetRegs(pid, &registers)
			}
			_ = unix.PtraceCont(pid, 0)
		}
	}
}
