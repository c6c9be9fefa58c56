package rig

import (
	"fmt"
	"os"
	"strings"
)

// PeakMemory is the server's largest resident set so far, in bytes. Unlike a Usage's, it owes nothing to this process.
func (s *Server) PeakMemory() (int64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.cmd.Process.Pid))
	var peak int64
	if _, rest, _ := strings.Cut(string(status), "VmHWM:"); err == nil {
		_, err = fmt.Sscan(rest, &peak)
	}
	if err != nil {
		return 0, fmt.Errorf("read the server's peak memory: %w", err)
	}
	return peak << 10, nil
}
