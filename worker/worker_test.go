package worker_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
)

type commitFunc = func(tasks.Result) error

type runnerFunc func(context.Context, tasks.Rollout, commitFunc) error

func (f runnerFunc) Run(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
	return f(ctx, r, commit)
}

type onePlan string

func (p onePlan) Rollout(_ context.Context, digest, jobID string, index int64) (tasks.Rollout, error) {
	if digest != string(p) {
		return tasks.Rollout{}, fs.ErrNotExist
	}
	return tasks.Rollout{JobID: jobID, Index: index, ID: fmt.Sprint(index), Task: &tasks.Task{ID: "task"}}, nil
}

// queue is a real NATS server and a real scheduler, with a range of work.
type queue struct {
	t       *testing.T
	bus     *bus.Bus
	records <-chan bus.Record
	unread  []tasks.Result
	// errors gets the reason of each rollout whose attempts run out.
	errors chan string
	plans  onePlan
	drain  time.Duration
	check  func() error
}

func newQueue(t *testing.T, rollouts int64, lease time.Duration) *queue {
	q := &queue{t: t, errors: make(chan string, rollouts), plans: "plan"}
	q.bus = bustest.Open(t)
	scheduler, err := schedule.Start(t.Context(), schedule.Config{
		Bus: q.bus, Lease: lease, Backoff: 10 * time.Millisecond,
		GiveUp: func(_ context.Context, _ bus.Work, _, reason string) { q.errors <- reason },
	})
	q.must(err)
	t.Cleanup(scheduler.Wait)
	demand := bus.Demand{Range: bus.Range{Job: "job"}, Plan: "plan", Size: rollouts}
	for index := range rollouts {
		demand.Missing.Add(index)
	}
	q.must(q.bus.Post(t.Context(), demand))
	q.records, err = q.bus.Follow(t.Context(), demand.Range, 0)
	q.must(err)
	return q
}

func (q *queue) must(err error) {
	q.t.Helper()
	if err != nil {
		q.t.Fatal(err)
	}
}

func (q *queue) start(name string, slots int, run runnerFunc) (stop func()) {
	ctx, cancel := context.WithCancel(q.t.Context())
	done := make(chan struct{})
	w := &worker.Worker{Offer: bus.Offer{Name: name, Slots: slots}, Link: q.bus.Link(rand.Text()), Plans: q.plans,
		Runner: run, Drain: q.drain, Check: q.check}
	go func() {
		defer close(done)
		if err := w.Run(ctx); err != nil {
			q.t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	q.t.Cleanup(stop)
	return stop
}

func (q *queue) next() tasks.Result {
	q.t.Helper()
	if len(q.unread) == 0 {
		select {
		case record := <-q.records:
			rows, _, err := q.bus.Load(q.t.Context(), record)
			q.must(err)
			q.unread = rows
		case <-time.After(time.Minute):
			q.t.Fatal("no result came")
		}
	}
	row := q.unread[0]
	q.unread = q.unread[1:]
	return row
}

func commitReward(r tasks.Rollout, reward float64, commit commitFunc) error {
	row := tasks.NewResult(r)
	row.Status, row.Reward = tasks.StatusScored, &reward
	return commit(row)
}

func commitZero(_ context.Context, r tasks.Rollout, commit commitFunc) error {
	return commitReward(r, 0, commit)
}

func TestWorkerReportsEveryKindOfFault(t *testing.T) {
	for reason, fault := range map[string]runnerFunc{
		"no fork":          func(context.Context, tasks.Rollout, commitFunc) error { return errors.New("no fork") },
		"context canceled": func(context.Context, tasks.Rollout, commitFunc) error { return context.Canceled },
		"internal error":   func(context.Context, tasks.Rollout, commitFunc) error { panic("bug") },
		"no result":        func(context.Context, tasks.Rollout, commitFunc) error { return nil },
		"malformed":        func(_ context.Context, r tasks.Rollout, c commitFunc) error { return commitReward(r, math.NaN(), c) },
	} {
		t.Run(reason, func(t *testing.T) {
			q := newQueue(t, 1, 0)
			var runs atomic.Int64
			q.start("w", 2, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
				if n := runs.Add(1); r.Attempt != n {
					t.Errorf("run %d is attempt %d", n, r.Attempt)
				}
				return fault(ctx, r, commit)
			})
			if given := <-q.errors; runs.Load() != 3 || !strings.Contains(given, reason) {
				t.Errorf("after %d runs: %s", runs.Load(), given)
			}
		})
	}
}

func TestWorkerKeepsAResultWhoseCleanUpFails(t *testing.T) {
	q := newQueue(t, 1, 0)
	committed := make(chan struct{})
	stop := q.start("w", 1, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
		defer close(committed)
		return errors.Join(commitZero(ctx, r, commit), errors.New("destroy failed"))
	})
	if row := q.next(); row.Reward == nil || *row.Reward != 0 || row.Worker != "w" || row.QueueMS <= 0 {
		t.Errorf("%+v", row)
	}
	<-committed // the log may show a result before its worker knows
	stop()
	for { // with no worker, a job that had anything left to run would have a reason to wait
		workers, err := schedule.Workers(t.Context(), q.bus)
		if q.must(err); len(workers) == 0 {
			break
		}
	}
	if jobs, err := schedule.Jobs(t.Context(), q.bus, "job"); err != nil || jobs[0].Reason != "" {
		t.Errorf("it is to run again: %+v (%v)", jobs, err)
	}
}

func TestWorkerTakesOnlyForFreeSlotsAndKeepsItsLeases(t *testing.T) {
	const lease = time.Second
	q := newQueue(t, 4, lease)
	started, release := make(chan struct{}, 4), make(chan struct{})
	q.start("slow", 2, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
		started <- struct{}{}
		<-release
		return commitZero(ctx, r, commit)
	})
	<-started
	<-started
	q.start("quick", 1, commitZero)
	if a, b := q.next(), q.next(); a.Worker+a.RolloutID+b.Worker+b.RolloutID != "quick2quick3" {
		t.Errorf("the rest went as %+v and %+v", a, b)
	}
	// This one's lease ends well after the slow worker's would have.
	q.must(q.bus.Link("silent").Report(bus.Report{Beat: &bus.Beat{}}))
	for _, want := range []int{3, 2} {
		for workers := []schedule.WorkerStatus(nil); len(workers) != want; time.Sleep(10 * time.Millisecond) {
			workers, _ = schedule.Workers(t.Context(), q.bus)
		}
	}
	close(release)
	if a, b := q.next(), q.next(); a.Worker != "slow" || b.Worker != "slow" {
		t.Errorf("the long rollouts went to %s and %s", a.Worker, b.Worker)
	}
}

func TestWorkerDrains(t *testing.T) {
	q := newQueue(t, 2, time.Hour)
	q.drain = time.Hour
	started, release := make(chan struct{}), make(chan struct{})
	stop := q.start("draining", 1, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
		close(started)
		<-release
		return commitZero(ctx, r, commit)
	})
	<-started
	go stop()
	for workers := []schedule.WorkerStatus(nil); len(workers) == 0 || workers[0].State != schedule.WorkerDraining; {
		workers, _ = schedule.Workers(t.Context(), q.bus)
	}
	close(release)
	stop()
	q.start("next", 1, commitZero)
	if a, b := q.next(), q.next(); a.Worker != "draining" || b.Worker != "next" {
		t.Errorf("the rollouts went to %s and %s", a.Worker, b.Worker)
	}
}

func TestWorkerHandsBackRolloutsWhenStopped(t *testing.T) {
	q := newQueue(t, 1, time.Hour)
	for range 4 {
		started := make(chan struct{})
		stop := q.start("stopped", 1, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
			close(started)
			<-ctx.Done()
			return commitZero(ctx, r, commit) // the verdict of a sandbox that was cut short
		})
		<-started
		stop()
	}
	q.start("last", 1, commitZero)
	if row := q.next(); row.Worker != "last" || row.Attempt != 1 {
		t.Errorf("%+v", row)
	}
}

func TestWorkerOutlivesAPlanItCannotRead(t *testing.T) {
	q := newQueue(t, 1, time.Hour)
	q.plans = "another"
	q.start("w", 1, commitZero)
	if reason := <-q.errors; !strings.Contains(reason, fs.ErrNotExist.Error()) {
		t.Error(reason)
	}
}

func TestAWorkerWhoseHostIsUnfitSpendsNoAttempts(t *testing.T) {
	q := newQueue(t, 1, 300*time.Millisecond)
	var checks atomic.Int32
	const mendedAt = 5 // more than a rollout has attempts
	q.check = func() error {
		if checks.Add(1) < mendedAt {
			return errors.New("the cache cannot be written")
		}
		return nil
	}
	q.start("unfit", 1, func(_ context.Context, r tasks.Rollout, commit commitFunc) error {
		if checks.Load() < mendedAt {
			return errors.New("no snapshot")
		}
		return commitReward(r, 1, commit)
	})
	if row := q.next(); row.Attempt != 1 {
		t.Errorf("it took %d attempts", row.Attempt)
	}
}
