// Package replay runs the rollouts of an earlier job again, and compares them with their rows.
package replay

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/model"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// NoSandbox is the runtime of a row that needed none.
const NoSandbox = "none"

// tries is how often a fault of the farm may end a replay.
const tries = 3

// The values of Report.Outcome.
const (
	Match        = "match"
	Differs      = "differs"
	Unreplayable = "unreplayable"
)

// Report is what became of one replay. Its text is a guest's, and so hostile.
type Report struct {
	RolloutID string `json:"rollout_id"`
	TaskID    string `json:"task_id"`
	Sample    int64  `json:"sample"`
	Outcome   string `json:"outcome"`
	// Reason is why it is Unreplayable.
	Reason string `json:"reason,omitempty"`
	Comparison
	// Unrecorded lists requests that had no recording.
	Unrecorded []string `json:"unrecorded,omitempty"`
	// OtherSnapshot is the snapshot that it ran from, if that is not the recorded one.
	OtherSnapshot string `json:"other_snapshot,omitempty"`
}

// Replayer replays the rows of one plan. It is safe for concurrent use.
type Replayer struct {
	Plans *plan.Reader
	Plan  string
	// Runner returns one for a recorded runtime, which may be NoSandbox, and a task's floor.
	Runner func(ctx context.Context, runtime string, floor tasks.Isolation) (*worker.Runner, error)
	// Network lets a request that has no recording go out. A model is never asked.
	Network bool
	// AnySnapshot accepts a snapshot with another digest.
	AnySnapshot bool
}

// Visit is called while a replay's sandbox is still as its agent left it.
type Visit func(Report, *worker.Replay)

// One replays a row that has its side tables. visit may be nil.
func (p *Replayer) One(ctx context.Context, old *tasks.Result, visit Visit) Report {
	for try := 1; ; try++ {
		report := Report{RolloutID: old.RolloutID, TaskID: old.TaskID, Sample: old.Sample}
		err := p.attempt(ctx, old, &report, visit)
		if err == nil {
			return report
		}
		if errors.As(err, new(obstacle)) || errors.As(err, new(*sandbox.BuildError)) || try == tries || ctx.Err() != nil {
			report.Outcome, report.Reason = Unreplayable, err.Error()
			return report
		}
	}
}

// obstacle is a failure that no further try mends.
type obstacle struct{ error }

func obstaclef(format string, args ...any) error { return obstacle{fmt.Errorf(format, args...)} }

func (p *Replayer) attempt(ctx context.Context, old *tasks.Result, report *Report, visit Visit) error {
	rollout, err := p.rolloutOf(ctx, old)
	if err != nil {
		return obstacle{err}
	}
	shared, err := p.Runner(ctx, old.Runtime, rollout.Task.Environment.Isolation)
	if err != nil {
		return obstaclef("its runtime cannot be had: %w", err)
	}
	runner := *shared
	if old.Runtime == NoSandbox {
		runner.Snapshots = noSnapshots{}
	} else {
		snapshot, release, err := runner.Snapshots.Acquire(ctx, rollout.Task.Environment)
		if err != nil {
			return fmt.Errorf("its snapshot cannot be had again: %w", err)
		}
		defer release() // until then, the runner gets this very one
		if digest := snapshot.Info().Digest; digest != old.Snapshot && p.AnySnapshot {
			report.OtherSnapshot = digest
		} else if digest != old.Snapshot {
			return obstaclef("its snapshot %.19s cannot be had again: this host makes %.19s, since the image, the runtime or rollfarm differs. --any-snapshot accepts that", old.Snapshot, digest)
		}
	}
	again := &worker.Replay{Player: egress.NewPlayer(old.Recording, p.Network), Keep: visit != nil}
	if rollout.Agent.Model != nil {
		again.Script = model.NewScript(old)
	}
	runner.Replay = again
	// The solution may have run for another row, so its requests are not among the replies of this one.
	rollout.TrustSolution = old.Reward != nil
	return runner.Run(ctx, rollout, func(row tasks.Result) error {
		report.Comparison, report.Unrecorded = compareRows(old, &row), again.Player.Unrecorded()
		switch {
		case len(report.Unrecorded) > 0 && !p.Network:
			report.Outcome, report.Reason = Unreplayable, "a request has no recording; --network lets it go out"
		case report.Difference != nil:
			report.Outcome = Differs
		default:
			report.Outcome = Match
		}
		if visit != nil {
			visit(*report, again)
		}
		return nil
	})
}

// rolloutOf finds a row's inputs.
func (p *Replayer) rolloutOf(ctx context.Context, old *tasks.Result) (tasks.Rollout, error) {
	index, ok := indexOf(old)
	switch {
	case !ok:
		return tasks.Rollout{}, errors.New("its id names no rollout of its job")
	case old.Status == tasks.StatusCancelled:
		return tasks.Rollout{}, errors.New("it was cancelled")
	case old.Runtime == "":
		return tasks.Rollout{}, fmt.Errorf("it never ran: %.300s", old.Error)
	}
	r, err := p.Plans.Rollout(ctx, p.Plan, old.JobID, index)
	switch {
	case err != nil:
		return r, err
	case r.Task.ID != old.TaskID || r.Sample != old.Sample:
		return r, fmt.Errorf("the plan has sample %d of task %.100q in its place", r.Sample, r.Task.ID)
	case r.Agent.Model != nil && old.Transcript == nil:
		return r, errors.New("its transcript is missing from _transcripts")
	}
	agent := WithoutKeys(*r.Agent, p.Network)
	r.Attempt, r.Seed, r.Agent = old.Attempt, old.Seed, &agent
	return r, nil
}

// WithoutKeys returns an agent that names only the secrets that a replay could send.
func WithoutKeys(agent tasks.Agent, network bool) tasks.Agent {
	if agent.Model != nil {
		agent.Model = new(*agent.Model)
		agent.Model.Secret = ""
	}
	if !network {
		agent.Endpoints = maps.Clone(agent.Endpoints)
		for name, endpoint := range agent.Endpoints {
			endpoint.Secret = ""
			agent.Endpoints[name] = endpoint
		}
	}
	return agent
}

type noSnapshots struct{}

func (noSnapshots) Acquire(context.Context, tasks.Environment) (sandbox.Snapshot, func(), error) {
	return nil, nil, obstaclef("it needs a sandbox, and its row names no snapshot")
}
