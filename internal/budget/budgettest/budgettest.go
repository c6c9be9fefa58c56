// Package budgettest measures the memory that a request takes, for tests that do not run in parallel.
package budgettest

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"testing"
	"time"
)

// AtMost fails the test if work keeps more than limit bytes alive at some time.
// It looks after each collection, so it can miss a peak but never makes one up.
func AtMost(t *testing.T, what string, limit int, work func()) {
	t.Helper()
	defer debug.SetGCPercent(debug.SetGCPercent(25))
	live := func() int {
		sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		metrics.Read(sample)
		return int(sample[0].Value.Uint64())
	}
	runtime.GC()
	runtime.GC() // which empties the pools of earlier work
	before, peak, done := live(), 0, make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for ticks := time.Tick(time.Millisecond); ; {
			select {
			case <-ticks:
				peak = max(peak, live())
			case <-done:
				return
			}
		}
	})
	func() {
		defer close(done)
		work()
	}()
	watcher.Wait()
	if cost := max(peak, live()) - before; cost > limit {
		t.Errorf("%s took %d MiB, and may take %d", what, cost>>20, limit>>20)
	}
}
