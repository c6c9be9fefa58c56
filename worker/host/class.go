package host

import (
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
)

var cpuInfo = sync.OnceValue(func() map[string]string {
	text, _ := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(text), "\n\n")
	info := map[string]string{}
	for line := range strings.Lines(first) {
		name, value, _ := strings.Cut(line, ":")
		info[strings.TrimSpace(name)] = strings.TrimSpace(value)
	}
	return info
})

// Class is the same on hosts that can restore each other's snapshots.
func Class() string {
	var system unix.Utsname
	_ = unix.Uname(&system)
	return cache.Digest(cpuInfo()["model name"], cpuInfo()["flags"], unix.ByteSliceToString(system.Release[:]))
}

// CPUFlags lists what the processor offers.
func CPUFlags() []string { return strings.Fields(cpuInfo()["flags"]) }
