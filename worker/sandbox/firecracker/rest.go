package firecracker

import (
	"context"
	"fmt"
	"os"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// longLull makes the milliseconds that it takes to read a program back negligible.
const longLull = 10 * time.Second

// Rest implements remote.Rester. The jailer gives each VMM its own copy of
// Firecracker, so that no two share pages. That is a quarter of a waiting
// machine's memory, and little of it runs after the restore.
func (m *machine) Rest(ctx context.Context) {
	if m.uid == 0 {
		return
	}
	select {
	case <-ctx.Done():
	case <-m.Done():
	case <-time.After(longLull):
		_ = evictProgram(m.PID()) // if it cannot be done, the machine only stays larger
	}
}

// evictProgram moves a process's program file out of memory. It is read back as it is needed.
func evictProgram(pid int) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(process) }()
	program, err := os.Open(fmt.Sprintf("/proc/%d/exe", pid))
	if err != nil {
		return err
	}
	defer func() { _ = program.Close() }()
	ranges, err := mappingsOf(pid, program)
	if err != nil || len(ranges) == 0 {
		return err
	}
	// Only clean pages can go, and a new copy's are not.
	const write = unix.SYNC_FILE_RANGE_WRITE_AND_WAIT
	if err := unix.SyncFileRange(int(program.Fd()), 0, 0, write); err != nil {
		return err
	}
	_, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, uintptr(process), uintptr(unsafe.Pointer(&ranges[0])), uintptr(len(ranges)), unix.MADV_PAGEOUT, 0, 0)
	if errno != 0 {
		return os.NewSyscallError("process_madvise", errno)
	}
	return unix.Fadvise(int(program.Fd()), 0, 0, unix.FADV_DONTNEED) // the pages that were never mapped
}

// mappingsOf lists where a process has mapped a file to read it.
func mappingsOf(pid int, file *os.File) (ranges []unix.RemoteIovec, err error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, err
	}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	mappings, err := process.ProcMaps()
	for _, m := range mappings {
		if m.Inode == stat.Ino && !m.Perms.Write {
			ranges = append(ranges, unix.RemoteIovec{Base: m.StartAddr, Len: int(m.EndAddr - m.StartAddr)})
		}
	}
	return ranges, err
}
