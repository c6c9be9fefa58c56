package rescore

import (
	"context"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
)

// Runner returns a runner for the job's rollouts, which has grader grade them.
func (j *Job) Runner(grader worker.RolloutRunner) worker.RolloutRunner { return runner{j, grader} }

type runner struct {
	job    *Job
	grader worker.RolloutRunner
}

func (r runner) Run(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) error {
	old, err := r.job.row(rollout.Index)
	if err != nil {
		return err
	}
	keepAgent := func(row tasks.Result) error {
		row.AgentStatus, row.ExitCode, row.AgentMS, row.Truncated = old.AgentStatus, old.ExitCode, old.AgentMS, old.Truncated
		row.Completion, row.Stdout, row.Stderr, row.Patch, row.Artifacts = old.Completion, old.Stdout, old.Stderr, old.Patch, old.Artifacts
		row.Turns, row.PromptTokens, row.CompletionTokens, row.Transcript = old.Turns, old.PromptTokens, old.CompletionTokens, old.Transcript
		row.Flags, row.Trace = old.Flags, old.Trace
		return commit(row)
	}
	reason := r.job.ruledOut(rollout.Task)
	switch {
	case reason != "":
	case forfeited(&old):
		old.JobID, old.Attempt, old.QueueMS = rollout.JobID, rollout.Attempt, 0
		return commit(old)
	default:
		if reason = lacking(&old, rollout.Task.Score); reason == "" {
			return r.grader.Run(ctx, rollout, keepAgent)
		}
	}
	row := tasks.NewResult(rollout)
	row.Status, row.Error = tasks.StatusError, "cannot be graded again: "+reason
	return keepAgent(row)
}

// reachedGrader allows for a grading too quick for the clock, which can only be one without a sandbox.
// With one, a failure that took no time is a diff that did not apply.
func reachedGrader(old *tasks.Result) bool {
	return old.ScoreMS != 0 || old.Verdict == tasks.VerdictPassed || old.Verdict == tasks.VerdictFailed && old.Snapshot == ""
}

// forfeited reports whether the agent earned 0 whatever the grader.
func forfeited(old *tasks.Result) bool {
	return old.Status == tasks.StatusScored && !reachedGrader(old)
}

// lacking says why a row does not hold all the work that score would judge, or is empty.
func lacking(old *tasks.Result, score tasks.Score) string {
	if !reachedGrader(old) {
		return "its agent's work never reached a grader: " + old.Error
	}
	// An agent that runs nothing changes files only by a completion that a suite takes for a diff.
	changed := old.ExitCode != nil || old.Completion != "" && score.HasSuite()
	if scorer, err := scoring.For(score); err == nil && scorer.GradesFiles() && changed && len(old.Patch) == 0 {
		return "its row holds no patch, since the changes were too large to keep or its scorer needed none"
	}
	return ""
}
