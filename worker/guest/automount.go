package guest

import "golang.org/x/sys/unix"

// The gVisor in Debian 12 refuses AT_NO_AUTOMOUNT, which coreutils passes to
// every stat, so that even ls fails there. The flag means nothing in a sandbox.
// On such a kernel the agent traces all processes, and clears it.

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

// clearNoAutomount mends the call at which a thread has stopped.
func clearNoAutomount(thread int) {
	var registers unix.PtraceRegs
	if unix.PtraceGetRegs(thread, &registers) == nil {
		*thirdArgument(&registers) &^= unix.AT_NO_AUTOMOUNT
		_ = unix.PtraceSetRegs(thread, &registers)
	}
}
