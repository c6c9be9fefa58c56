package worker_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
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

// queue is a real NATS server with a range of work in it.
type queue struct {
	t       *testing.T
	bus     *bus.Bus
	span    bus.Range
	records <-chan bus.Record
}

func newQueue(t *testing.T, rollouts int64, lease time.Duration) *queue {
	q := &queue{t: t, span: bus.Range{Job: "job"}}
	s, err := server.NewServer(&server.Options{DontListen: true, NoSigs: true, JetStream: true, StoreDir: t.TempDir()})
	q.must(err)
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	conn, err := nats.Connect("", nats.InProcessServer(s))
	q.must(err)
	t.Cleanup(conn.Close)
	q.bus, err = bus.Open(t.Context(), conn, bus.Config{Lease: lease})
	q.must(err)
	for index := range rollouts {
		q.must(q.bus.Enqueue(t.Context(), bus.Work{Range: q.span, Plan: "plan", Index: index, Attempt: 1, Due: time.Now()}))
	}
	q.records, err = q.bus.Follow(t.Context(), q.span)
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
	go func() {
		defer close(done)
		w := &worker.Worker{Name: name, Slots: slots, Bus: q.bus, Plans: onePlan("plan"), Runner: run, Backoff: 10 * time.Millisecond}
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
	select {
	case record := <-q.records:
		row, _, err := q.bus.Load(q.t.Context(), record)
		q.must(err)
		return row
	case <-time.After(time.Minute):
		q.t.Fatal("no result came")
		return tasks.Result{}
	}
}

func commitReward(r tasks.Rollout, reward float64, commit commitFunc) error {
	row := tasks.NewResult(r)
	row.Status, row.Reward = tasks.StatusScored, &reward
	return commit(row)
}

func commitZero(_ context.Context, r tasks.Rollout, commit commitFunc) error {
	return commitReward(r, 0, commit)
}

func TestWorkerTurnsThreeFaultsIntoAnErrorRow(t *testing.T) {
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
			row := q.next()
			if runs.Load() != 3 || row.Status != tasks.StatusError || row.Reward != nil || row.RolloutID != "0" || !strings.Contains(row.Error, reason) {
				t.Errorf("after %d runs: %+v", runs.Load(), row)
			}
		})
	}
}

func TestWorkerKeepsAResultWhoseCleanUpFails(t *testing.T) {
	q := newQueue(t, 2, 0)
	stop := q.start("w", 1, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
		if r.Index == 0 {
			return errors.Join(commitZero(ctx, r, commit), errors.New("destroy failed"))
		}
		return commitZero(ctx, r, commit)
	})
	if row := q.next(); row.Reward == nil || *row.Reward != 0 || row.Worker != "w" || row.QueueMS <= 0 {
		t.Errorf("%+v", row)
	}
	// A second attempt would by now be in the queue, or in the log.
	q.next()
	stop()
	q.must(q.bus.Enqueue(t.Context(), bus.Work{Range: q.span, Plan: "plan", Index: 9, Attempt: 2, Due: time.Now().Add(100 * time.Millisecond)}))
	q.start("w", 1, commitZero)
	for row := q.next(); row.RolloutID != "9"; row = q.next() {
		if row.RolloutID == "0" {
			t.Errorf("it ran again: %+v", row)
		}
	}
}

func TestWorkerTakesOnlyForFreeSlotsAndKeepsItsLeases(t *testing.T) {
	const lease = time.Second
	q := newQueue(t, 6, lease)
	started, release := make(chan struct{}, 6), make(chan struct{})
	q.start("slow", 2, func(ctx context.Context, r tasks.Rollout, commit commitFunc) error {
		started <- struct{}{}
		<-release
		return commitZero(ctx, r, commit)
	})
	<-started
	<-started
	// Left alone, this lease ends well after the slow worker's would have.
	q.must(q.bus.Take(t.Context(), 1, func(d *bus.Delivery) { d.Release(2 * lease) }))
	q.start("quick", 1, commitZero)
	var order []string
	for range 4 {
		row := q.next()
		order = append(order, row.Worker+row.RolloutID)
	}
	close(release)
	if got := strings.Join(order, " "); got != "quick3 quick4 quick5 quick2" {
		t.Errorf("results came as %s", got)
	}
	if a, b := q.next(), q.next(); a.Worker != "slow" || b.Worker != "slow" {
		t.Errorf("the long rollouts went to %s and %s", a.Worker, b.Worker)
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

func TestWorkerGivesUpOnAPlanItCannotRead(t *testing.T) {
	q := newQueue(t, 1, time.Hour)
	w := &worker.Worker{Slots: 1, Bus: q.bus, Plans: onePlan("another"), Runner: runnerFunc(commitZero), Backoff: time.Millisecond}
	if err := w.Run(t.Context()); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("Run returned %v", err)
	}
	q.start("able", 1, commitZero)
	if row := q.next(); row.Worker != "able" || row.Attempt != 1 {
		t.Errorf("%+v", row)
	}
}
