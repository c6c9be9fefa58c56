package orchestrator

import (
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"
)

// Temporal stores these names in histories, so they never change.
const (
	taskQueue       = "rollfarm"
	jobWorkflowName = "rollfarm.job.v1"
	collectActivity = "rollfarm.collect.v1"
	sealActivity    = "rollfarm.seal.v1"
)

const (
	// window is how many of a job's ranges may be open at once.
	window = 8
	// rangesPerRun keeps a history to about 1,500 events.
	rangesPerRun = 256
)

// cursor is all that one run of the workflow hands to the next.
type cursor struct {
	Job Job `json:"job"`
	// Heartbeat is how long a silent server keeps a range.
	Heartbeat time.Duration `json:"heartbeat"`
	// Next is the first index that no run has opened.
	Next int64 `json:"next"`
	// Reopen lists ranges in which the seal found rows missing.
	Reopen []int64 `json:"reopen,omitempty"`
}

// jobWorkflow moves a window of ranges over the job, then seals it.
func jobWorkflow(ctx workflow.Context, c cursor) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		// A range takes as long as its rollouts do; heartbeats find dead servers.
		StartToCloseTimeout: 365 * 24 * time.Hour,
		HeartbeatTimeout:    c.Heartbeat,
		RetryPolicy:         &temporal.RetryPolicy{InitialInterval: 200 * time.Millisecond, MaximumInterval: c.Heartbeat / 3},
	})
	ranges := c.Reopen
	for c.Reopen = nil; c.Next < c.Job.Rollouts && len(ranges) < rangesPerRun; c.Next += c.Job.RangeSize {
		ranges = append(ranges, c.Next)
	}
	if err := runRanges(ctx, c.Job, ranges); err != nil {
		return err
	}
	if c.Next >= c.Job.Rollouts {
		err := workflow.ExecuteActivity(ctx, sealActivity, c.Job).Get(ctx, &c.Reopen)
		if err != nil || len(c.Reopen) == 0 {
			return err
		}
	}
	return workflow.NewContinueAsNewError(ctx, jobWorkflowName, c)
}

// runRanges collects ranges side by side, so that a slow rollout holds up no other.
func runRanges(ctx workflow.Context, job Job, ranges []int64) (err error) {
	collecting := workflow.NewSelector(ctx)
	open := 0
	for i, first := range ranges {
		open++
		collecting.AddFuture(workflow.ExecuteActivity(ctx, collectActivity, job, first), func(f workflow.Future) {
			open--
			err = f.Get(ctx, nil)
		})
		for open == window || open > 0 && i == len(ranges)-1 {
			if collecting.Select(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}
