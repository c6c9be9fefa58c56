package guest

import (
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
	unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSPICK, unix.SYS_OPEN_TREE,
	unix.SYS_MOVE_PAGES, unix.SYS_MIGRATE_PAGES, unix.SYS_PIDFD_GETFD, unix.SYS_VMSPLICE,
}, deniedArchCalls...)

// socketFamilies leaves out those, like vsock, that a network namespace does not confine.
var socketFamilies = []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}

// newestCall is the last that has been weighed for the list above.
const newestCall = unix.SYS_MSEAL

// installFilter puts this process, and all that it starts, under the filter.
func installFilter() error {
	fail := func(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }
	var f filter
	f.load(archOffset)
	f.answerUnless(auditArch, fail(unix.ENOSYS))
	f.load(callOffset)
	f.answerIf(unix.BPF_JGT, newestCall, fail(unix.ENOSYS))
	// This would flush every disk of the host. Programs expect it never to fail.
	f.answerIf(unix.BPF_JEQ, unix.SYS_SYNC, fail(0))
	for _, call := range deniedCalls {
		f.answerIf(unix.BPF_JEQ, call, fail(unix.EPERM))
	}
	// Another process's CPU limit is the one way to have the kernel kill PID 1,
	// which would pass for a kill from outside.
	f.within(unix.SYS_PRLIMIT64, func(f *filter) {
		f.load(argumentOffset(0))
		f.answerIf(unix.BPF_JEQ, 0, unix.SECCOMP_RET_ALLOW)
		f.load(argumentOffset(1))
		f.answerIf(unix.BPF_JEQ, unix.RLIMIT_CPU, fail(unix.EPERM))
		f.answer(unix.SECCOMP_RET_ALLOW)
	})
	f.answerUnless(unix.SYS_SOCKET, unix.SECCOMP_RET_ALLOW)
	f.load(argumentOffset(0))
	for _, family := range socketFamilies {
		f.answerIf(unix.BPF_JEQ, family, unix.SECCOMP_RET_ALLOW)
	}
	f.answer(fail(unix.EAFNOSUPPORT))
	return f.install(unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH)
}

// forbidPreallocation leaves writing as the only way to take up disk, which is slow enough for a diskQuota
// to stop. Many file systems answer so, and the C library then writes zeros.
func forbidPreallocation() error {
	const unsupported = unix.SECCOMP_RET_ERRNO | uint32(unix.EOPNOTSUPP)
	var f filter
	f.load(callOffset)
	f.answerIf(unix.BPF_JEQ, unix.SYS_FALLOCATE, unsupported)
	f.answerUnless(unix.SYS_IOCTL, unix.SECCOMP_RET_ALLOW)
	f.load(argumentOffset(1))
	for _, request := range preallocatingIoctls {
		f.answerIf(unix.BPF_JEQ, request, unsupported)
	}
	f.answer(unix.SECCOMP_RET_ALLOW)
	return f.install(unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH)
}

// preallocatingIoctls are FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE, older ways to call fallocate.
var preallocatingIoctls = []uint32{0x40305828, 0x4030582a, 0x40305839}

// filter is a seccomp program in which each test either answers or goes on.
type filter []unix.SockFilter

// Offsets are into struct seccomp_data.
const callOffset, archOffset = 0, 4

func argumentOffset(index uint32) uint32 { return 16 + 8*index }

func (f *filter) load(offset uint32) {
	*f = append(*f, unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset})
}

func (f *filter) answer(action uint32) {
	*f = append(*f, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action})
}

func (f *filter) answerIf(test uint16, value, action uint32) {
	*f = append(*f, unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jf: 1})
	f.answer(action)
}

func (f *filter) answerUnless(value, action uint32) {
	*f = append(*f, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jt: 1})
	f.answer(action)
}

// within runs tests, which must end in an answer, on one call alone.
func (f *filter) within(call uint32, tests func(*filter)) {
	var inner filter
	tests(&inner)
	*f = append(append(*f, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: uint8(len(inner))}), inner...)
}

func (f filter) install(flags uintptr) error {
	program := &unix.SockFprog{Len: uint16(len(f)), Filter: &f[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program))); errno != 0 {
		return errno
	}
	return nil
}
