// Package orchestrator sees a job through to one row per rollout. A Temporal
// workflow walks the job in ranges. An activity for each keeps what the range lacks
// in the work queue, and cuts Parquet parts from the results that come back.
//
// The published parts are the truth. Every activity starts by reading them, so
// any may be repeated, on any server, whatever else has been lost.
package orchestrator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

// DefaultRangeSize suits any job: Temporal sees a few events for this many rollouts.
const DefaultRangeSize = 8192

// Job is a stored plan, to be run.
type Job struct {
	Identity
	Name     string `json:"name"`
	Rollouts int64  `json:"rollouts"`
	// Generation counts retries. In each, the rollouts that were not scored run again.
	Generation int64     `json:"generation,omitempty"`
	Terms      bus.Terms `json:"terms,omitzero"`
}

func (j Job) span(first int64) bus.Range {
	return bus.Range{Job: j.ID, Generation: j.Generation, First: first}
}

// Identity is what all of a job's parts have in common.
type Identity struct {
	// ID holds only letters, digits, '-' and '_'.
	ID string `json:"job_id"`
	// Plan is the digest of the plan's manifest.
	Plan      string `json:"plan"`
	RangeSize int64  `json:"range_size"`
}

// PlanReader says whose a row is, for rollouts that no worker finished.
type PlanReader interface {
	Rollout(ctx context.Context, digest, jobID string, index int64) (tasks.Rollout, error)
}

// Config is what a Server needs. All after Plans may be zero. The callbacks are called from many goroutines.
type Config struct {
	Temporal client.Client
	Bus      *bus.Bus
	// Results returns a job's folder.
	Results func(jobID string) store.Store
	Plans   PlanReader
	// Lease is how long a silent worker keeps its rollouts, and a silent server its ranges.
	Lease   time.Duration
	Metrics prometheus.Registerer
	Log     *slog.Logger
	// OnProgress gets the latest counts of the range that starts at index first.
	OnProgress func(jobID string, first int64, counts tasks.Counts)
	// OnStall hears of each step that fails, and how often it has been tried.
	// It is tried again without end.
	OnStall func(err error, tries int)
	// OnSeal hears that a job has its summary, a little before Temporal does.
	OnSeal func(jobID string)
	// OnFatal hears that Temporal will give this server no more tasks.
	OnFatal func(error)

	// records is nil where jobs cannot be cancelled.
	records *records
}

// Server runs workflows and their activities.
type Server struct {
	config  Config
	metrics *metrics
	worker  worker.Worker
	cancel  context.CancelFunc
	// running is read-locked by each activity, so that Stop can wait for them.
	running sync.RWMutex
}

// nameBuild gives histories the program's version. Left to itself, the SDK would hash the whole executable at each start.
var nameBuild = sync.OnceFunc(func() {
	name := "rollfarm"
	if build, ok := debug.ReadBuildInfo(); ok {
		name += " " + build.Main.Version
	}
	worker.SetBinaryChecksum(name)
})

// Start begins to take Temporal's tasks.
func Start(config Config) (*Server, error) {
	config.Lease = cmp.Or(config.Lease, schedule.DefaultLease)
	nameBuild()
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{config: config, cancel: cancel, metrics: newMetrics(config.Metrics)}
	s.worker = worker.New(config.Temporal, taskQueue, worker.Options{
		BackgroundActivityContext: ctx, OnFatalError: config.OnFatal,
		// The default of one second takes a host that is busy with sandboxes for a deadlock.
		DeadlockDetectionTimeout: 10 * time.Second,
		// Each open range is an activity, and a job whose range had none would wait behind the others.
		MaxConcurrentActivityExecutionSize: 1 << 15,
		MaxHeartbeatThrottleInterval:       config.Lease / 4,
	})
	s.worker.RegisterWorkflowWithOptions(jobWorkflow, workflow.RegisterOptions{Name: jobWorkflowName})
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

// Schedule makes this server the one that hands out work, until ctx ends.
func (s *Server) Schedule(ctx context.Context) (*schedule.Scheduler, error) {
	return schedule.Start(ctx, schedule.Config{
		Bus: s.config.Bus, Lease: s.config.Lease, GiveUp: s.giveUp, Log: s.config.Log, Metrics: s.metrics.scheduler,
	})
}

// launch starts the job's workflow, or finds it running.
func (s *Server) launch(ctx context.Context, job Job) (client.WorkflowRun, error) {
	options := client.StartWorkflowOptions{ID: fmt.Sprintf("job-%s-%d", job.ID, job.Generation), TaskQueue: taskQueue}
	// Where this is the only server, the first task may as well come back with the answer.
	options.EnableEagerStart = s.config.records == nil
	return s.config.Temporal.ExecuteWorkflow(ctx, options, jobWorkflowName, cursor{Job: job, Heartbeat: s.config.Lease})
}

// Run starts the job's workflow, or joins it, and returns once the job is
// sealed. The workflow carries on if ctx ends.
func (s *Server) Run(ctx context.Context, job Job) error {
	for {
		run, err := s.launch(ctx, job)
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

func (s *Server) standing(job Job) standing {
	if s.config.records == nil {
		return active
	}
	return s.config.records.standing(job)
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
		beat := time.NewTicker(activity.GetInfo(ctx).HeartbeatTimeout / 4)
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
		if isStall(ctx, err) {
			if s.metrics.stalls.Inc(); s.config.OnStall != nil {
				s.config.OnStall(err, int(activity.GetInfo(ctx).Attempt))
			}
		}
	}()
	return body()
}
