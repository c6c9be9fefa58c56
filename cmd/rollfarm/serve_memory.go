//go:build linux

package main

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// garbageAllowance is what the heap may hold beyond what is live, until that is four times as much.
const garbageAllowance = 128 << 20

// boundGarbage keeps a burst of results from doubling the server's peak, as Go's default would. It returns when ctx ends.
func boundGarbage(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	for current := 100; ctx.Err() == nil; <-ticker.C {
		metrics.Read(live)
		// In steps, since each change stops the world.
		if percent := int(max(25, min(100, 10*garbageAllowance/max(1, live[0].Value.Uint64())*10))); percent != current {
			debug.SetGCPercent(percent)
			current = percent
		}
	}
}
