package guest

import (
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// waitForAny gives up Go's processor at once. A sandbox has only one, which an
// ordinary system call would keep from every other goroutine for up to 10 ms.
// With keep, it holds on until it is preempted, which spares waking Go's monitor for each event.
//
//go:nosplit
func waitForAny(status *unix.WaitStatus, usage *unix.Rusage, found *atomic.Bool, keep bool) (int, unix.Errno) {
	if !keep {
		entersyscallblock()
	}
	pid, _, errno := syscall.RawSyscall6(unix.SYS_WAIT4, ^uintptr(0), uintptr(unsafe.Pointer(status)), unix.WALL, uintptr(unsafe.Pointer(usage)), 0, 0)
	if errno == 0 {
		found.Store(true)
	}
	if !keep {
		exitsyscall()
	}
	return int(pid), errno
}
