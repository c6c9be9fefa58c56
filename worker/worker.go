package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

// maxAttempts is how many farm faults turn a rollout into an error row.
const maxAttempts = 3

// RolloutRunner is what a Worker needs of a Runner.
type RolloutRunner interface {
	// Run calls commit with the rollout's result, or else returns a farm fault.
	Run(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) error
}

// PlanReader looks up the rollout that work refers to.
type PlanReader interface {
	Rollout(ctx context.Context, digest, jobID string, index int64) (tasks.Rollout, error)
}

// Worker takes rollouts from the bus, runs them and commits their results.
type Worker struct {
	// Name goes into each row.
	Name string
	// Slots is how many rollouts run at once.
	Slots  int
	Bus    *bus.Bus
	Plans  PlanReader
	Runner RolloutRunner
	// Backoff is about how long a second attempt waits; a third waits four times
	// as long. Zero means half a second.
	Backoff time.Duration
	// Metrics may be nil.
	Metrics prometheus.Registerer
	// OnFault, if set, hears of each fault that the worker gets over, on any goroutine.
	OnFault func(error)

	metrics *workerMetrics
}

// Run works until ctx ends, then stops its rollouts, hands them back and
// returns nil. It gives up early only on a plan that it cannot read.
func (w *Worker) Run(ctx context.Context) error {
	if w.Slots < 1 {
		return fmt.Errorf("a worker needs at least one slot, not %d", w.Slots)
	}
	w.metrics = newWorkerMetrics(w.Metrics, w.Slots)
	working, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	var running sync.WaitGroup
	busy := make(chan struct{}, w.Slots)
	for {
		select {
		case busy <- struct{}{}: // waits for a free slot; only this goroutine fills them
			<-busy
		case <-working.Done():
		}
		if working.Err() != nil {
			break
		}
		err := w.Bus.Take(working, w.Slots-len(busy), func(d *bus.Delivery) {
			busy <- struct{}{}
			running.Go(func() {
				defer func() { <-busy }()
				if err := w.handle(working, d); err != nil {
					giveUp(err)
				}
			})
		})
		if err != nil && working.Err() == nil {
			w.report(err)
			pause(working, time.Second)
		}
	}
	running.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(working)
}

// handle ends with the delivery's result or next attempt stored, or with the
// delivery handed back.
func (w *Worker) handle(ctx context.Context, d *bus.Delivery) error {
	if wait := time.Until(d.Due); wait > 0 && d.Attempt > 1 {
		d.Release(wait) // backing off takes up no slot
		return nil
	}
	defer d.Hold()()
	w.metrics.busy.Inc()
	defer w.metrics.busy.Dec()
	began := time.Now()

	rollout, err := w.lookUp(ctx, d.Work)
	if err != nil {
		d.Release(0)
		return err
	}
	committed := false
	commit := func(row tasks.Result) error {
		row.Worker = w.Name
		row.QueueMS += max(0, began.Sub(d.Due).Seconds()*1000)
		if err := w.persist(ctx, func() error { return w.Bus.Commit(ctx, d.Work, row) }); err != nil {
			return err
		}
		committed = true
		d.Done()
		w.metrics.observe(row)
		return nil
	}
	fault := w.attempt(ctx, rollout, commit)
	if committed {
		if fault != nil && ctx.Err() == nil {
			w.report(fmt.Errorf("clean up after task %s: %w", rollout.Task.ID, fault))
		}
		return nil
	}
	if ctx.Err() != nil {
		d.Release(0) // our stopping is no fault of the rollout's
		return nil
	}

	fault = cmp.Or(fault, errors.New("the runner gave no result"))
	w.metrics.faults.Inc()
	w.report(fmt.Errorf("task %s, attempt %d of %d: %w", rollout.Task.ID, d.Attempt, maxAttempts, fault))
	if d.Attempt < maxAttempts {
		err = w.retry(ctx, d)
	} else {
		row := tasks.NewResult(rollout)
		row.Status, row.Error, row.StartedAt = tasks.StatusError, fault.Error(), began.UTC()
		err = commit(row)
	}
	if err != nil {
		d.Release(0)
	}
	return nil
}

// lookUp finds the rollout. Without it, not even an error row could say whose it is.
func (w *Worker) lookUp(ctx context.Context, work bus.Work) (tasks.Rollout, error) {
	for try := int64(1); ; try++ {
		rollout, err := w.Plans.Rollout(ctx, work.Plan, work.Range.Job, work.Index)
		if err == nil {
			rollout.Attempt = work.Attempt
			return rollout, nil
		}
		if try == maxAttempts || !pause(ctx, w.backoff(try)) {
			return rollout, fmt.Errorf("read rollout %d of the job's plan: %w", work.Index, err)
		}
	}
}

// attempt keeps a bug met by one rollout from ending all the others.
func (w *Worker) attempt(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("internal error: %v", p)
		}
	}()
	return w.Runner.Run(ctx, rollout, commit)
}

// retry queues the next attempt, for any worker to take.
func (w *Worker) retry(ctx context.Context, d *bus.Delivery) error {
	next := d.Work
	next.Attempt++
	next.Due = time.Now().Add(w.backoff(d.Attempt))
	err := w.persist(ctx, func() error { return w.Bus.Enqueue(ctx, next) })
	if err == nil {
		d.Done()
	}
	return err
}

func (w *Worker) backoff(faults int64) time.Duration {
	wait := cmp.Or(w.Backoff, 500*time.Millisecond) << (2 * max(0, faults-1))
	return wait + rand.N(wait/2+1)
}

// persist repeats a write to the bus until it works: an outage must stall a
// rollout, not use up its attempts. Once ctx has ended it writes nothing, since
// the rollout may have been cut short.
func (w *Worker) persist(ctx context.Context, write func() error) error {
	for wait := 50 * time.Millisecond; ctx.Err() == nil; wait = min(2*wait, 5*time.Second) {
		err := write()
		if err == nil || errors.Is(err, bus.ErrBadResult) {
			return err
		}
		if ctx.Err() == nil {
			w.report(fmt.Errorf("stalled: %w", err))
			pause(ctx, wait)
		}
	}
	return ctx.Err()
}

func (w *Worker) report(err error) {
	if w.OnFault != nil {
		w.OnFault(err)
	}
}

// pause waits for d, and reports whether ctx outlasted it.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
