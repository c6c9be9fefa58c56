package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

// maxReason bounds the text of a fault, in bytes.
const maxReason = 8 << 10

// RolloutRunner is what a Worker needs of a Runner.
type RolloutRunner interface {
	// Run calls commit with the rollout's result, or else returns a farm fault.
	Run(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) error
}

// PlanReader looks up the rollout that work refers to.
type PlanReader interface {
	Rollout(ctx context.Context, digest, jobID string, index int64) (tasks.Rollout, error)
}

// Worker runs the rollouts that the scheduler gives it, and commits their results.
type Worker struct {
	Offer  bus.Offer
	Link   *bus.Link
	Plans  PlanReader
	Runner RolloutRunner
	// Admission, if set, is the Runner's. While rollouts wait for room, the worker asks for no more.
	Admission *Admission
	// Check, if set, says why the host can run nothing, whatever the job. It is asked after a fault.
	// The worker then hands its work back, at no cost in attempts, and takes none until Check passes.
	Check func() error
	// Mux, if set, serves the requests that servers make of this worker directly.
	Mux *http.ServeMux
	// Drain is how long its rollouts may run on once it is told to stop.
	Drain time.Duration
	// Metrics may be nil.
	Metrics prometheus.Registerer
	// OnFault, if set, hears of each fault that the worker gets over, on any goroutine.
	OnFault func(error)

	metrics *workerMetrics
	running sync.WaitGroup
	desk    desk
}

// Run works until ctx ends. It then drains, hands back what is left, and returns nil.
func (w *Worker) Run(ctx context.Context) error {
	if w.Offer.Slots < 1 {
		return fmt.Errorf("a worker needs at least one slot, not %d", w.Offer.Slots)
	}
	w.metrics = newWorkerMetrics(w.Metrics, w.Offer.Slots)
	linked, unlink := context.WithCancel(context.WithoutCancel(ctx))
	defer unlink()
	working, halt := context.WithCancel(linked)
	defer halt()
	w.desk.open(working, w.Offer.Slots, func(first *claim) { w.running.Go(func() { w.fillSlot(first) }) })
	if err := w.Link.Obey(linked, w.desk.follow); err != nil {
		return err
	}
	finishCalls := func(context.Context) error { return nil }
	if w.Mux != nil {
		calls, err := w.Link.Listen(linked)
		if err != nil {
			return err
		}
		server := &http.Server{Handler: w.Mux, BaseContext: func(net.Listener) context.Context { return working }}
		go func() { _ = server.Serve(calls) }()
		finishCalls = server.Shutdown
	}
	var reporting sync.WaitGroup
	reporting.Go(func() { w.keepReporting(linked) })

	<-ctx.Done()
	w.desk.drain()
	defer time.AfterFunc(w.Drain, halt).Stop()
	w.running.Wait()
	w.desk.awaitReserved(working)
	// An answer may be on its way still.
	lingering, cancel := context.WithTimeout(linked, 2*time.Second)
	defer cancel()
	_ = finishCalls(lingering)
	unlink()
	reporting.Wait()
	last := w.nextReport(true)
	last.Beat.Leaving = true
	_ = w.Link.Report(last) // or else its leases run out
	w.Link.Flush()
	return nil
}

// fillSlot runs one rollout after another, for as long as the desk has one waiting.
func (w *Worker) fillSlot(c *claim) {
	for c != nil {
		began := time.Now()
		committed, fault := w.handle(c, began)
		c.took += time.Since(began)
		c = w.desk.finish(c, committed, fault)
	}
}

// handle returns neither a commit nor a fault if it was stopped.
func (w *Worker) handle(c *claim, began time.Time) (committed bool, fault error) {
	ctx, work := c.ctx, c.work
	w.metrics.busy.Inc()
	defer w.metrics.busy.Dec()
	waited := work.Waited + began.Sub(c.received)
	rollout, fault := w.Plans.Rollout(ctx, work.Plan, work.Job, work.Index)
	subject := func() string { return fmt.Sprintf("rollout %d of job %s", work.Index, work.Job) }
	if fault == nil {
		rollout.Attempt, rollout.Generation, rollout.Owner = work.Attempt, work.Generation, work.Owner
		subject = func() string { return "task " + rollout.Task.ID }
		fault = w.attempt(ctx, rollout, func(row tasks.Result) error {
			row.Worker = w.Offer.Name
			row.QueueMS += milliseconds(waited)
			asked := time.Now()
			if err := w.commit(ctx, work, row); err != nil {
				return err
			}
			c.took -= time.Since(asked)
			committed = true
			w.metrics.observe(&row)
			return nil
		})
	}
	if ctx.Err() != nil { // our stopping is no fault of the rollout's
		return committed, nil
	}
	if committed {
		if fault != nil {
			w.report(fmt.Errorf("clean up after %s: %w", subject(), fault))
		}
		return true, nil
	}
	if !w.checkHost() {
		return false, nil
	}
	fault = cmp.Or(fault, errors.New("the runner gave no result"))
	w.metrics.faults.Inc()
	w.report(fmt.Errorf("%s, attempt %d: %w", subject(), work.Attempt, fault))
	if reason := fault.Error(); len(reason) > maxReason {
		fault = errors.New(strings.ToValidUTF8(reason[:maxReason], "") + "...")
	}
	return false, fault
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

// commit writes until it works: an outage must stall a rollout, not use up its attempts.
// Once ctx has ended it writes nothing, since the rollout may have been cut short.
func (w *Worker) commit(ctx context.Context, work bus.Work, row tasks.Result) error {
	w.desk.committing.Add(1)
	defer w.desk.committing.Add(-1)
	for wait := 50 * time.Millisecond; ctx.Err() == nil; wait = min(2*wait, 2*time.Second) {
		err := w.Link.Commit(ctx, work.Range(), work.Index, row)
		if err == nil || errors.Is(err, bus.ErrBadResult) {
			return err
		}
		if ctx.Err() == nil && wait == 50*time.Millisecond {
			w.report(fmt.Errorf("a result waits for the farm: %w", err))
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

func (w *Worker) report(err error) {
	if w.OnFault != nil {
		w.OnFault(err)
	}
}
