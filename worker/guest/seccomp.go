package guest

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// deniedCalls are not confined by namespaces, or open large parts of the kernel
// that ordinary programs do without. Mounting and the like stay, since sandboxes
// set themselves up under this filter; commands lack the capabilities for them.
var deniedCalls = append([]uint32{
	unix.SYS_ACCT, unix.SYS_ADD_KEY, unix.SYS_KEYCTL, unix.SYS_REQUEST_KEY, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN,
	unix.SYS_USERFAULTFD, unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER,
	unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE, unix.SYS_KEXEC_LOAD, unix.SYS_KEXEC_FILE_LOAD,
	unix.SYS_REBOOT, unix.SYS_SWAPON, unix.SYS_SWAPOFF, unix.SYS_SYSLOG, unix.SYS_VHANGUP, unix.SYS_QUOTACTL, unix.SYS_QUOTACTL_FD,
	unix.SYS_SETTIMEOFDAY, unix.SYS_CLOCK_SETTIME, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_FANOTIFY_INIT, unix.SYS_LOOKUP_DCOOKIE,
	unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSPICK, unix.SYS_OPEN_TREE, unix.SYS_UNSHARE,
	unix.SYS_MOVE_PAGES, unix.SYS_MIGRATE_PAGES, unix.SYS_PIDFD_GETFD, unix.SYS_VMSPLICE,
}, deniedArchCalls...)

// socketFamilies leaves out those, like vsock, that a network namespace does not confine.
var socketFamilies = []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}

// newestCall is the last that has been weighed for the list above.
const newestCall = unix.SYS_MSEAL

// installFilter puts this process, and all that it starts, under the filter.
func installFilter() error {
	const callOffset, archOffset, firstArgumentOffset = 0, 4, 16
	var program []unix.SockFilter
	load := func(offset uint32) {
		program = append(program, unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset})
	}
	answer := func(action uint32) {
		program = append(program, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action})
	}
	answerIf := func(test uint16, value, action uint32) {
		program = append(program, unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jf: 1})
		answer(action)
	}
	answerUnless := func(value, action uint32) {
		program = append(program, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jt: 1})
		answer(action)
	}
	fail := func(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }

	load(archOffset)
	answerUnless(auditArch, fail(unix.ENOSYS))
	load(callOffset)
	answerIf(unix.BPF_JGT, newestCall, fail(unix.ENOSYS))
	// This would flush every disk of the host. Programs expect it never to fail.
	answerIf(unix.BPF_JEQ, unix.SYS_SYNC, fail(0))
	for _, call := range deniedCalls {
		answerIf(unix.BPF_JEQ, call, fail(unix.EPERM))
	}
	answerUnless(unix.SYS_SOCKET, unix.SECCOMP_RET_ALLOW)
	load(firstArgumentOffset)
	for _, family := range socketFamilies {
		answerIf(unix.BPF_JEQ, family, unix.SECCOMP_RET_ALLOW)
	}
	answer(fail(unix.EAFNOSUPPORT))

	filter := &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_TSYNC|unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH, uintptr(unsafe.Pointer(filter)))
	runtime.KeepAlive(program)
	if errno != 0 {
		return errno
	}
	return nil
}
