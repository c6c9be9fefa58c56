package host

import (
	"fmt"
	"strings"
	"sync"
)

// Load is how many threads want a CPU just now, for each of the machine's. It is 0 where that cannot be read.
func Load() float64 {
	var average float64
	var runnable int
	_, _ = fmt.Sscanf(readText("/proc/loadavg"), "%f %f %f %d/", &average, &average, &average, &runnable)
	return float64(runnable) / float64(machineCPUs())
}

// machineCPUs includes those that a container may not use, as the count of threads does.
var machineCPUs = sync.OnceValue(func() int { return max(1, strings.Count(readText("/proc/stat"), "\ncpu")) })
