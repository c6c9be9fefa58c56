package qemu

import (
	"sync"
	"time"
)

// cycleRateKHz measures the host's time-stamp counter, which an emulated guest reads as its own.
var cycleRateKHz = sync.OnceValue(func() int64 {
	// The tightest of a few readings cannot have been interrupted.
	read := func() (at time.Time, count uint64) {
		tightest := time.Hour
		for range 20 {
			before := time.Now()
			cycles := readCycles()
			if took := time.Since(before); took < tightest {
				tightest, at, count = took, before, cycles
			}
		}
		return at, count
	}
	start, first := read()
	time.Sleep(20 * time.Millisecond)
	end, last := read()
	return int64(float64(last-first) / end.Sub(start).Seconds() / 1000)
})
