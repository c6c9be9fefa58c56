//go:build linux

package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"

	"github.com/rollfarm/rollfarm/internal/lategc"
)

// leastGarbage, plus half of what is live, is what a run's heap may hold beyond that.
const leastGarbage = 40 << 20

// steadyHeap holds from the first collection on. Go's default would collect a small
// heap many times a second, and double a large one at its peak.
var steadyHeap = sync.OnceFunc(func() { allowGarbage(func(live uint64) uint64 { return leastGarbage + live/2 }) })

// allowGarbage paces the collector from its first run on, unless GOGC does. It is for one call in a process.
func allowGarbage(allowance func(live uint64) uint64) {
	var pace func(current int)
	pace = func(current int) {
		sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		metrics.Read(sample)
		live := max(4<<20, sample[0].Value.Uint64())
		// In steps, since each change stops the world.
		percent := max(25, int(10*allowance(live)/live)*10)
		if percent != current {
			debug.SetGCPercent(percent)
		}
		runtime.AddCleanup(new([32]byte), pace, percent) // so again after the next collection
	}
	if os.Getenv("GOGC") == "" {
		go func() {
			lategc.Wait()
			pace(100)
		}()
	}
}
