package orchestrator

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const seatKey = "scheduler"

// seat names the server that leads, which writes it again and again. The others go by
// how long it has not changed, so no two clocks need agree.
type seat struct {
	Holder string `json:"holder"`
}

// campaign leads whenever it is this server's turn, until ctx ends.
func (f *Farm) campaign(ctx context.Context) {
	if f.config.Alone {
		f.lead(ctx)
		return
	}
	seats, self, lease := bus.NewTable[seat](f.config.Bus, "seats"), rand.Text(), f.server.config.Lease
	var seen bus.Revision
	var seenAt time.Time
	var term sync.WaitGroup
	var resign context.CancelFunc
	stepDown := func() {
		if resign != nil {
			resign()
			term.Wait()
			resign = nil
		}
	}
	for ctx.Err() == nil {
		trying, cancel := context.WithTimeout(ctx, lease/4)
		current, revision, err := seats.Get(trying, seatKey)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			seenAt = time.Now() // the leader may be as cut off as we are
		} else {
			if revision != seen {
				seen, seenAt = revision, time.Now()
			}
			if current.Holder != self {
				stepDown()
			}
			if current.Holder == self || current.Holder == "" || time.Since(seenAt) > lease/2 {
				if seen, err = seats.Swap(trying, seatKey, seat{self}, revision); err == nil && resign == nil {
					leading, stop := context.WithCancel(ctx)
					resign = stop
					term.Go(func() { f.lead(leading) })
				}
			}
		}
		cancel()
		pause(ctx, lease/10)
	}
	if resign != nil {
		stepDown()
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = seats.Swap(leaving, seatKey, seat{}, seen) // or else the others wait it out
	}
}

// lead schedules, and sees that each job has its workflow, until ctx ends.
func (f *Farm) lead(ctx context.Context) {
	scheduler, err := f.server.Schedule(ctx)
	for ; err != nil; scheduler, err = f.server.Schedule(ctx) {
		if ctx.Err() != nil {
			return
		}
		f.config.Log.Warn("cannot start scheduling", "error", err)
		pause(ctx, time.Second)
	}
	defer scheduler.Wait()
	f.config.Log.Info("leading")
	for ctx.Err() == nil {
		// A server may have died between storing a job and starting it, or Temporal may have lost it.
		for _, copied := range f.records.where(func(r record) bool { return r.Summary == nil }) {
			if r, err := f.records.get(ctx, copied.Job.ID); err == nil {
				f.start(ctx, r)
			}
		}
		f.sweep(ctx)
		pause(ctx, f.server.config.Lease)
	}
}

// sweep drops what came to the bus after its job was sealed. What it misses waits for the next time.
func (f *Farm) sweep(ctx context.Context) {
	logged, _ := f.config.Bus.Logged(ctx, "*")
	demanded, _ := f.config.Bus.Demanded(ctx)
	generations := map[bus.Range]bool{}
	for _, span := range append(logged, demanded...) {
		generations[bus.Range{Job: span.Job, Generation: span.Generation}] = true
	}
	for span := range generations {
		r, err := f.records.get(ctx, span.Job)
		if err == nil && (span.Generation < r.Job.Generation || span.Generation == r.Job.Generation && r.Summary != nil) {
			_ = f.config.Bus.Forget(ctx, span.Job, span.Generation)
		}
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
