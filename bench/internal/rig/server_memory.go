package rig

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// PeakMemory is the server's largest resident set so far, in bytes. Unlike a Usage's, it owes nothing to this process.
func (s *Server) PeakMemory() (int64, error) { return s.sizeOf("VmHWM") }

// PrivateMemory is what is resident now, without the program's file: in the main, its heap.
func (s *Server) PrivateMemory() (int64, error) { return s.sizeOf("RssAnon") }

// ResetPeakMemory lowers the peak to the present resident set, and returns that.
func (s *Server) ResetPeakMemory() (int64, error) {
	if err := os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", s.cmd.Process.Pid), []byte("5"), 0); err != nil {
		return 0, fmt.Errorf("reset the server's peak memory: %w", err)
	}
	return s.PeakMemory()
}

func (s *Server) sizeOf(name string) (int64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.cmd.Process.Pid))
	var size int64
	if _, rest, _ := strings.Cut(string(status), name+":"); err == nil {
		_, err = fmt.Sscan(rest, &size)
	}
	if err != nil {
		return 0, fmt.Errorf("read the server's memory: %w", err)
	}
	return size << 10, nil
}

// CPU is the time that the server has used so far, without its children.
func (s *Server) CPU() time.Duration { return ProcessCPU(s.cmd.Process.Pid) }

// ProcessCPU is zero for a process that is gone.
func ProcessCPU(pid int) time.Duration {
	var cpu unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &cpu) // as from clock_getcpuclockid(3)
	return time.Duration(cpu.Nano())
}
