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
var steadyHeap = sync.OnceFunc(func() {
	if os.Getenv("GOGC") == "" {
		go func() {
			lategc.Wait()
			paceCollector(100)
		}()
	}
})

// paceCollector runs again after each collection.
func paceCollector(current int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	// In steps, since each change stops the world.
	percent := 50 + int(10*leastGarbage/max(4<<20, live[0].Value.Uint64()))*10
	if percent != current {
		debug.SetGCPercent(percent)
	}
	runtime.AddCleanup(new([32]byte), paceCollector, percent)
}
