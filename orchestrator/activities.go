package orchestrator

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// postEvery is how often a range that hears results renews its demand.
	postEvery = 500 * time.Millisecond
	// maxQuiet is the longest that a range which hears none goes without looking for lost ones.
	maxQuiet = 8 * time.Second
)

// errSuperseded ends the workflow of a generation that a retry has followed.
var errSuperseded = temporal.NewNonRetryableApplicationError("a later generation of the job has begun", "superseded", nil)

// collect keeps a range's demand in the work queue until each of its rollouts has a row in a part.
func (s *Server) collect(ctx context.Context, job Job, first int64) (err error) {
	demand := bus.Demand{Range: job.span(first), Terms: job.Terms, Plan: job.Plan}
	defer func() { s.postStall(ctx, demand, err) }()
	c, err := s.open(ctx, job, first)
	if err == nil && !c.complete() {
		demand.Stretches, err = s.stretches(ctx, c)
	}
	if err != nil {
		return err
	}
	post := func(quiet bool) error {
		demand.Size, demand.Counts, demand.Through, demand.Quiet = int64(len(c.done)), c.counts, c.through, quiet
		if demand.Missing = nil; !demand.Withdrawn {
			demand.Missing = c.missing()
		}
		return s.config.Bus.Post(ctx, demand)
	}
	if !c.complete() && s.standing(job) == active {
		err = s.follow(ctx, c, post)
	}
	if err == nil && !c.complete() {
		demand.Withdrawn = true
		if err = post(false); err == nil {
			err = s.cancelRest(ctx, c)
		}
	}
	if err == nil {
		err = c.cut(ctx)
	}
	if err != nil {
		return err
	}
	s.progress(c)
	return post(false)
}

// isStall tells a failure from an activity's being stopped, or losing a part's name to an earlier try.
func isStall(ctx context.Context, err error) bool {
	return err != nil && ctx.Err() == nil && !errors.Is(err, fs.ErrExist) && !errors.Is(err, errSuperseded)
}

func (s *Server) postStall(ctx context.Context, demand bus.Demand, err error) {
	if isStall(ctx, err) {
		demand.Stall, demand.Quiet = shorten(err.Error()), false
		_ = s.config.Bus.Post(ctx, demand) // or else NATS is what failed
	}
}

// open returns a collector that is level with the log.
func (s *Server) open(ctx context.Context, job Job, first int64) (*collector, error) {
	if s.standing(job) == superseded {
		return nil, errSuperseded
	}
	results := s.config.Results(job.ID)
	if job.Generation > 0 && first == 0 {
		if err := results.Remove(ctx, SummaryFile); err != nil {
			return nil, err
		}
	}
	c, err := newCollector(ctx, s.config.Bus, results, job, first)
	if err != nil {
		return nil, err
	}
	c.onPart = s.metrics.observe
	// After a failure, this shows that the store works before more is asked for.
	if err = c.catchUp(ctx); err == nil && activity.GetInfo(ctx).Attempt > 1 {
		err = c.cut(ctx)
	}
	return c, err
}

func (s *Server) stretches(ctx context.Context, c *collector) (stretches []bus.Stretch, err error) {
	plans, ok := s.config.Plans.(interface {
		EachEnvironment(ctx context.Context, digest string, first, count int64, visit func(first int64, key string)) error
	})
	if ok {
		err = plans.EachEnvironment(ctx, c.job.Plan, c.first, int64(len(c.done)), func(first int64, key string) {
			stretches = append(stretches, bus.Stretch{First: first, Environment: key})
		})
	}
	return stretches, err
}

// follow returns nil once the range is complete or its job is no longer active.
func (s *Server) follow(ctx context.Context, c *collector, post func(quiet bool) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := post(false); err != nil {
		return err
	}
	records, err := s.config.Bus.Follow(ctx, c.span, c.through)
	check := time.NewTicker(postEvery)
	defer check.Stop()
	posted, lastPost, patience := c.counts.Rows, time.Now(), postEvery
	for err == nil && !c.complete() {
		s.progress(c)
		select {
		case record := <-records:
			err = c.add(ctx, record)
		case <-c.due:
			err = c.cut(ctx)
		case now := <-check.C:
			switch {
			case s.standing(c.job) != active:
				return nil
			case c.counts.Rows > posted:
				err, patience = post(false), postEvery
			case now.Sub(lastPost) >= patience:
				if err, patience = c.catchUp(ctx), min(2*patience, maxQuiet); err == nil {
					err = post(true)
				}
			default:
				continue
			}
			posted, lastPost = c.counts.Rows, now
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func (s *Server) progress(c *collector) {
	if s.config.OnProgress != nil {
		s.config.OnProgress(c.job.ID, c.first, c.counts)
	}
}

// cancelRest gives a cancelled row to each rollout that has no result.
func (s *Server) cancelRest(ctx context.Context, c *collector) error {
	if s.standing(c.job) == superseded {
		return errSuperseded
	}
	err := c.catchUp(ctx)
	now := time.Now().UTC()
	for index := c.first; err == nil && !c.complete(); index++ {
		if !c.lacks(index) {
			continue
		}
		var rollout tasks.Rollout
		if rollout, err = s.config.Plans.Rollout(ctx, c.job.Plan, c.job.ID, index); err == nil {
			row := tasks.NewResult(rollout)
			row.Status, row.StartedAt = tasks.StatusCancelled, now
			c.keep(index, row, 512+len(row.Metadata))
			err = c.cutIfFull(ctx)
		}
	}
	return err
}

// giveUp commits the error row of a rollout whose attempts have run out.
func (s *Server) giveUp(ctx context.Context, work bus.Work, worker, reason string) {
	rollout, err := s.config.Plans.Rollout(ctx, work.Plan, work.Job, work.Index)
	if err == nil {
		row := tasks.NewResult(rollout)
		row.Attempt, row.Worker = work.Attempt, worker
		row.Status, row.Error, row.StartedAt = tasks.StatusError, reason, time.Now().UTC()
		err = s.config.Bus.Commit(ctx, work.Range(), work.Index, row)
	}
	if err != nil && ctx.Err() == nil && s.config.OnStall != nil {
		s.config.OnStall(err, int(work.Attempt))
	}
}

// seal writes the summary if the parts hold every row, and otherwise returns
// ranges that lack some.
func (s *Server) seal(ctx context.Context, job Job) (reopen []int64, err error) {
	defer func() { s.postStall(ctx, bus.Demand{Range: job.span(0), Terms: job.Terms, Plan: job.Plan}, err) }()
	if s.standing(job) == superseded {
		return nil, errSuperseded
	}
	if err := settleTables(ctx, s.config.Results(job.ID), "part-"); err != nil {
		return nil, err
	}
	published, err := Survey(ctx, s.config.Results(job.ID), job)
	if err == nil {
		err = s.config.Bus.Forget(ctx, job.ID, job.Generation)
	}
	if err != nil {
		return nil, err
	}
	if unfinished := published.Unfinished(); len(unfinished) > 0 {
		return unfinished[:min(len(unfinished), rangesPerRun)], nil
	}
	summary, err := published.writeSummary(ctx)
	if err == nil && s.config.records != nil {
		err = s.config.records.seal(ctx, summary)
	}
	if err == nil && s.config.OnSeal != nil {
		s.config.OnSeal(job.ID)
	}
	return nil, err
}
