// Package schedule hands the rollouts of the work queue's ranges to workers: in
// fair shares, within quotas, and again elsewhere after a fault.
//
// It stores nothing. A scheduler that takes over learns what is wanted from the
// work queue and the results log, and what is running from the workers. Whatever
// it gets wrong meanwhile costs a second run of a rollout, never a second row.
package schedule

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// DefaultLease is how long a silent worker keeps its rollouts.
const DefaultLease = 30 * time.Second

const tick = 100 * time.Millisecond

// Config is what a scheduler needs. Only Bus and GiveUp are required.
type Config struct {
	Bus   *bus.Bus
	Lease time.Duration
	// Backoff is about how long a second attempt waits; a third waits four times
	// as long. Zero means half a second.
	Backoff time.Duration
	// GiveUp commits the error row of a rollout whose attempts have run out.
	// If it does not, the rollout is found missing and tried again.
	GiveUp  func(ctx context.Context, work bus.Work, worker, reason string)
	Log     *slog.Logger
	Metrics *Metrics
}

// Scheduler is a board, connected to the bus.
type Scheduler struct {
	config Config
	mu     sync.Mutex
	board  *board
	ctx    context.Context
	// work counts the goroutines that Wait waits for.
	work sync.WaitGroup
}

// Start schedules until ctx ends. Only one should run at a time; two merely waste work.
func Start(ctx context.Context, config Config) (*Scheduler, error) {
	config.Lease, config.Backoff = cmp.Or(config.Lease, DefaultLease), cmp.Or(config.Backoff, 500*time.Millisecond)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Metrics == nil {
		config.Metrics = NewMetrics(nil)
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &Scheduler{config: config, ctx: ctx, board: newBoard(config, time.Now())}
	s.board.order = func(worker string, orders bus.Orders) { _ = config.Bus.Order(worker, orders) } // beats show what was lost
	s.board.giveUp = func(work bus.Work, worker, reason string) {
		s.work.Go(func() { config.GiveUp(ctx, work, worker, reason) })
	}
	if err := s.takeOver(); err != nil {
		cancel()
		return nil, err
	}
	s.work.Go(func() {
		defer cancel()
		s.keepTime()
	})
	return s, nil
}

// Wait returns once the scheduler has stopped.
func (s *Scheduler) Wait() {
	<-s.ctx.Done()
	s.with(func(*board) {}) // no event is under way, and no later one is taken
	s.work.Wait()
}

func (s *Scheduler) takeOver() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, b := s.ctx, s.config.Bus
	demands, err := b.WatchDemands(ctx, func(d bus.Demand) { s.handle(func(b *board) { b.demand(d) }) })
	for _, d := range demands {
		if s.board.demand(d); len(d.Missing) > 0 && err == nil {
			err = b.Read(ctx, d.Range, d.Through, func(record bus.Record) error {
				for _, index := range record.Indexes {
					s.board.logged(bus.Ref{Job: d.Job, Generation: d.Generation, Index: index})
				}
				return nil
			})
		}
		if len(d.Missing) > 0 {
			s.board.opens = time.Now().Add(2 * s.board.interval())
		}
	}
	if err != nil {
		return err
	}
	return errors.Join(
		b.Hear(ctx, func(worker string, r bus.Report) { s.handle(func(b *board) { b.report(worker, r) }) }),
		bus.Answer(ctx, b, jobsTopic, func(id string) (all []Progress) {
			s.with(func(b *board) { all = b.progress(id) })
			return all
		}),
		bus.Answer(ctx, b, workersTopic, func(string) (all []WorkerStatus) {
			s.with(func(b *board) { all = b.workers() })
			return all
		}),
	)
}

func (s *Scheduler) with(use func(*board)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.board.now = time.Now()
	use(s.board)
}

// handle applies an event, and hands out whatever that makes possible.
func (s *Scheduler) handle(event func(*board)) {
	s.with(func(b *board) {
		if s.ctx.Err() == nil {
			event(b)
			b.assign()
		}
	})
}

func (s *Scheduler) keepTime() {
	defer s.config.Metrics.observe(nil)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for last, n := time.Now(), 0; s.ctx.Err() == nil; n++ {
		s.handle(func(b *board) {
			if b.now.Sub(last) > b.interval()+tick || !s.config.Bus.Connected() {
				b.excuse()
			}
			last = b.now
			if b.expire(); n%10 == 0 {
				b.metrics.observe(b)
			}
		})
		select {
		case <-ticker.C:
		case <-s.ctx.Done():
		}
	}
}
