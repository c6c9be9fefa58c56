package browse

import (
	"crypto/rand"
	"flag"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/internal/store/bucket"
	"github.com/rollfarm/rollfarm/internal/store/storetest"
)

var million = flag.Bool("million", false, "measure the index on a million rows")

// TestMillionRows prints the times that docs/dashboard.md gives. Run it with -million.
func TestMillionRows(t *testing.T) {
	if !*million {
		t.Skip("a measurement; pass -million to take it")
	}
	t.Run("folder", func(t *testing.T) { measure(t, store.Dir(t.TempDir()), 100) })
	t.Run("many tasks", func(t *testing.T) { measure(t, store.Dir(t.TempDir()), 1) })
	t.Run("bucket", func(t *testing.T) {
		storetest.Setenv(t)
		results, err := bucket.Open(t.Context(), storetest.StartSeaweed(t).Location("job"))
		check(t, err)
		measure(t, results, 100)
	})
}

func cpuTime(t *testing.T) time.Duration {
	var usage syscall.Rusage
	check(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func measure(t *testing.T, results store.Store, samples int) {
	const parts, size = 250, 4000
	write := func(n int) {
		rows := rowsOf(n*size, (n+1)*size, samples)
		for i := range rows {
			rows[i].Completion = strings.Repeat(rand.Text()+rand.Text()+rand.Text(), 6)
		}
		writePart(t, results, n, rows)
	}
	for n := range parts {
		write(n)
	}
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // which empties the pools
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc) >> 20
	}
	library, job, before := NewLibrary(1<<30), Job{ID: "job", Results: results}, heap()
	timed := func(what string, ask func() error) {
		began, spent := time.Now(), cpuTime(t)
		check(t, ask())
		t.Logf("%-28s %5d ms, %5d ms of CPU", what, time.Since(began).Milliseconds(), (cpuTime(t) - spent).Milliseconds())
	}
	var o Overview
	overview := func() (err error) { o, err = library.Overview(t.Context(), job); return err }
	grid := func(q Query) func() error {
		q.Limit, q.Samples = 50, 100
		return func() error { _, err := library.Grid(t.Context(), job, q); return err }
	}
	timed("first, to the whole overview", func() (err error) {
		for timed("first answer", overview); err == nil && o.PendingParts > 0; {
			err = overview()
		}
		return err
	})
	same(t, "rows", o.Rows, int64(parts*size))
	timed("first grid", grid(Query{}))
	write(parts)
	job.Sealed = true
	timed("both, after one more part", func() error { check(t, overview()); return grid(Query{})() })
	same(t, "rows", o.Rows, int64(parts*size+size))
	timed("later overview", overview)
	timed("later grid", grid(Query{Offset: 5000}))
	timed("filtered and sorted grid", grid(Query{Verdict: "failed", Order: "lowest"}))
	timed("one rollout", func() error { _, err := library.Rollout(t.Context(), job, "job-999999"); return err })
	t.Logf("the index takes %d MiB, and is reckoned at %d", heap()-before, library.shelves["job"].bytes>>20)
	timed("a report's excerpt", func() error {
		_, err := library.shelves["job"].index.Excerpt(t.Context(), Bounds{Cells: 20_000, Details: 2_000, DetailBytes: 16 << 20, ColumnBytes: 64 << 10})
		return err
	})
}
