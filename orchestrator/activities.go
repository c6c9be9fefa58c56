package orchestrator

import (
	"context"
	"time"

	"go.temporal.io/sdk/activity"
)

// quietTime is how often a range that hears nothing checks for lost work.
const quietTime = time.Second

// dispatch queues every rollout of the range that has no result.
func (s *Server) dispatch(ctx context.Context, job Job, first int64) error {
	c, err := newCollector(s.config.Bus, job, first)
	if err != nil {
		return err
	}
	if activity.GetInfo(ctx).Attempt > 1 {
		if err := s.config.Bus.Withdraw(ctx, c.span); err != nil {
			return err
		}
	}
	if err := c.catchUp(ctx); err != nil {
		return err
	}
	return s.config.Bus.Enqueue(ctx, c.missing()...)
}

// collect returns once every rollout of a dispatched range has its row in a part.
func (s *Server) collect(ctx context.Context, job Job, first int64) error {
	c, err := newCollector(s.config.Bus, job, first)
	if err != nil {
		return err
	}
	c.onPart = func(rows int) {
		s.parts.Inc()
		s.rows.Add(float64(rows))
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	records, err := s.config.Bus.Follow(ctx, c.span)
	if err != nil {
		return err
	}
	check := time.NewTicker(quietTime)
	defer check.Stop()
	for quiet := true; ; {
		if s.config.OnProgress != nil {
			s.config.OnProgress(job.ID, first, c.counts)
		}
		if c.complete() {
			return c.cut(ctx)
		}
		select {
		case record := <-records:
			quiet = false
			err = c.add(ctx, record)
		case <-c.due:
			err = c.cut(ctx)
		case <-check.C:
			if quiet {
				err = s.reconcile(ctx, c)
			}
			quiet = true
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}

// reconcile queues again the rollouts that are neither in the queue nor in the
// log. Work leaves the queue only after its result is logged, so looking in that
// order cannot miss one on its way.
func (s *Server) reconcile(ctx context.Context, c *collector) error {
	if queued, err := s.config.Bus.Queued(ctx, c.span); err != nil || queued > 0 {
		return err
	}
	if err := c.catchUp(ctx); err != nil {
		return err
	}
	lost := c.missing()
	s.requeued.Add(float64(len(lost)))
	return s.config.Bus.Enqueue(ctx, lost...)
}

// seal writes the summary if the parts hold every row, and otherwise returns
// ranges that lack some.
func (s *Server) seal(ctx context.Context, job Job) ([]int64, error) {
	published, err := Survey(job)
	if err != nil {
		return nil, err
	}
	if unfinished := published.Unfinished(); len(unfinished) > 0 {
		return unfinished[:min(len(unfinished), rangesPerRun)], nil
	}
	if err := s.config.Bus.Forget(ctx, job.ID); err != nil {
		return nil, err
	}
	return nil, published.writeSummary()
}
