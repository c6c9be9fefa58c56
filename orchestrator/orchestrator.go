// Package orchestrator sees a job through to one row per rollout. A Temporal
// workflow walks the job in ranges; its activities put each range's rollouts on
// the bus, and cut Parquet parts from the results that come back.
//
// The published parts are the truth. Every activity starts by reading them, so
// any may be repeated, on any server, whatever else has been lost.
package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// DefaultRangeSize suits any job: Temporal sees a few events for this many rollouts.
const DefaultRangeSize = 8192

// Job is a stored plan and the place for its results.
type Job struct {
	Identity
	Name     string `json:"name"`
	Rollouts int64  `json:"rollouts"`
	// Dir is the folder of the parts.
	Dir string `json:"dir"`
}

// Identity is what all of a job's parts have in common.
type Identity struct {
	// ID holds only letters, digits, '-' and '_'.
	ID string `json:"job_id"`
	// Plan is the digest of the plan's manifest.
	Plan      string `json:"plan"`
	RangeSize int64  `json:"range_size"`
}

// Config is what a Server needs. The callbacks may be nil, and are called from many goroutines.
type Config struct {
	Temporal client.Client
	Bus      *bus.Bus
	Metrics  prometheus.Registerer
	// OnProgress gets the latest counts of the range that starts at index first.
	OnProgress func(jobID string, first int64, counts Counts)
	// OnStall hears of each step that fails, and how often it has been tried.
	// It is tried again without end.
	OnStall func(err error, tries int)
}

// Server runs workflows and their activities.
type Server struct {
	config Config
	worker worker.Worker
	cancel context.CancelFunc
	// running is read-locked by each activity, so that Stop can wait for them.
	running sync.RWMutex

	parts, rows, requeued prometheus.Counter
}

// Start begins to take Temporal's tasks.
func Start(config Config) (*Server, error) {
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(config.Metrics).NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	ctx, cancel := context.WithCancel(context.Background())
	// The default of one second takes a host that is busy with sandboxes for a deadlock.
	options := worker.Options{BackgroundActivityContext: ctx, DeadlockDetectionTimeout: 10 * time.Second}
	s := &Server{
		config: config, cancel: cancel,
		worker:   worker.New(config.Temporal, taskQueue, options),
		parts:    counter("rollfarm_parts_total", "Parquet parts published."),
		rows:     counter("rollfarm_rows_total", "Rows published in Parquet parts."),
		requeued: counter("rollfarm_requeued_total", "Rollouts queued again because their work or result was lost."),
	}
	s.worker.RegisterWorkflowWithOptions(jobWorkflow, workflow.RegisterOptions{Name: jobWorkflowName})
	s.worker.RegisterActivityWithOptions(func(ctx context.Context, job Job, first int64) error {
		return s.supervise(ctx, func() error { return s.dispatch(ctx, job, first) })
	}, activity.RegisterOptions{Name: dispatchActivity})
	s.worker.RegisterActivityWithOptions(func(ctx context.Context, job Job, first int64) error {
		return s.supervise(ctx, func() error { return s.collect(ctx, job, first) })
	}, activity.RegisterOptions{Name: collectActivity})
	s.worker.RegisterActivityWithOptions(func(ctx context.Context, job Job) (reopen []int64, err error) {
		err = s.supervise(ctx, func() (err error) {
			reopen, err = s.seal(ctx, job)
			return err
		})
		return reopen, err
	}, activity.RegisterOptions{Name: sealActivity})
	if err := s.worker.Start(); err != nil {
		cancel()
		return nil, fmt.Errorf("start the Temporal worker: %w", err)
	}
	return s, nil
}

// Run starts the job's workflow, or joins it, and returns once the job is
// sealed. The workflow carries on if ctx ends.
func (s *Server) Run(ctx context.Context, job Job) error {
	published, err := Survey(job)
	if err != nil {
		return err
	}
	start := cursor{Job: job, Next: job.Rollouts}
	if unfinished := published.Unfinished(); len(unfinished) > 0 {
		start.Next = unfinished[0]
	}
	for {
		run, err := s.config.Temporal.ExecuteWorkflow(ctx,
			client.StartWorkflowOptions{ID: "job-" + job.ID, TaskQueue: taskQueue}, jobWorkflowName, start)
		if err == nil {
			err = run.Get(ctx, nil)
		}
		if err == nil {
			return nil
		}
		// A call times out when this process is suspended or starved; the job is none the worse.
		_, timedOut := errors.AsType[*serviceerror.DeadlineExceeded](err)
		if ctx.Err() != nil || !timedOut && !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("run the job's workflow: %w", err)
		}
	}
}

// Stop returns once no activity can write any more.
func (s *Server) Stop() {
	s.cancel()
	s.worker.Stop()
	s.running.Lock()
	defer s.running.Unlock()
}

// supervise runs an activity's body with heartbeats, and reports its failure.
func (s *Server) supervise(ctx context.Context, body func() error) (err error) {
	s.running.RLock()
	defer s.running.RUnlock()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	done := make(chan struct{})
	go func() {
		beat := time.NewTicker(heartbeatTimeout / 10)
		defer beat.Stop()
		for {
			select {
			case <-beat.C:
				activity.RecordHeartbeat(ctx)
			case <-done:
				return
			}
		}
	}()
	defer func() {
		close(done)
		if p := recover(); p != nil { // Temporal would retry it in silence
			err = fmt.Errorf("internal error: %v", p)
		}
		// Losing a part's name to an earlier try is no stall: the rows are out.
		if err != nil && ctx.Err() == nil && !errors.Is(err, fs.ErrExist) && s.config.OnStall != nil {
			s.config.OnStall(err, int(activity.GetInfo(ctx).Attempt))
		}
	}()
	return body()
}
