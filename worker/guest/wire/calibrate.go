package wire

import (
	"math"
	"runtime"
	"sort"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Calibrate does a fixed amount of work and returns its checksum. Host and
// guest both run it, to find what emulation costs. Like an interpreter, it is
// made of indirect calls, hashing, allocation and a little floating point.
func Calibrate() float64 {
	var total float64
	for round := range 40 {
		counts := map[string]float64{}
		var words []string
		for i := range 2000 {
			word := strconv.Itoa((i*7919 + round) % 1499)
			counts[word] += math.Sqrt(float64(i))
			words = append(words, word)
		}
		sort.Slice(words, func(a, b int) bool { return counts[words[a]] < counts[words[b]] })
		total += counts[words[0]]
	}
	return total
}

// TimeCalibration returns the least CPU time that Calibrate takes here, of a few tries.
func TimeCalibration() time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	best := time.Duration(math.MaxInt64)
	for range 3 {
		var start, end unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &start)
		Calibrate()
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &end)
		best = min(best, time.Duration(end.Nano()-start.Nano()))
	}
	return best
}
