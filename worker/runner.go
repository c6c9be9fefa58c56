package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// What a row keeps, in bytes.
const (
	maxPatch     = 16 << 20
	maxArtifacts = 16 << 20
)

// Snapshots lends out the warm snapshot of an environment.
type Snapshots interface {
	// Acquire keeps the snapshot usable until release is called.
	Acquire(ctx context.Context, environment tasks.Environment) (snapshot sandbox.Snapshot, release func(), err error)
}

// Runner takes rollouts from fork to verdict. It is safe for concurrent use.
type Runner struct {
	Snapshots Snapshots
	Blobs     blob.Source
	// TempDir holds the agent's changes between two forks; empty means the system's.
	TempDir string
	// Egress may be nil where no job has a network or an endpoint.
	Egress *egress.Gateway
	// Admission may be nil, which admits every rollout at once.
	Admission *Admission
}

// Run forks, runs the agent, scores, commits, and only then destroys the last
// sandbox. Apart from commit's own, it returns an error only for a fault of the
// farm that deserves a retry, and then it has committed nothing.
func (r *Runner) Run(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) error {
	row := tasks.NewResult(rollout)
	row.StartedAt = time.Now().UTC()
	l, err := r.begin(ctx, rollout, &row, needsSandbox(rollout))
	if err == nil {
		defer l.end()
		err = l.run(ctx)
	}

	var build *sandbox.BuildError
	var task *scoring.TaskError
	switch {
	case ctx.Err() != nil:
		// Whatever a cancelled sandbox seemed to say is no verdict.
		return ctx.Err()
	case errors.As(err, &build):
		row.Status, row.Error = tasks.StatusError, build.Reason
	case errors.As(err, &task):
		row.Status, row.Error, row.GraderOutput = tasks.StatusError, task.Reason, task.Output
	case err != nil:
		return err
	}
	makeValid(&row)
	return commit(row)
}

func (l *life) run(ctx context.Context) error {
	scorer, err := scoring.For(l.rollout.Task.Score)
	if err != nil {
		return err
	}
	stop := l.forks.time(&l.row.AgentMS)
	work, err := l.attempt(ctx, l.rollout, scorer.GradesFiles(), l.row)
	stop()
	defer work.Changes.Close()
	if lost := (*forfeit)(nil); errors.As(err, &lost) {
		l.record(scoring.Grade{Verdict: scoring.Blame(lost.cause), Output: "rollfarm: not graded: " + lost.Error()})
		return nil
	} else if err != nil {
		return err
	}
	if work.Changes != nil {
		if l.row.Patch, err = layer.Bytes(ctx, maxPatch, work.Changes.Part); err != nil && !errors.Is(err, process.ErrTooLarge) {
			return err
		}
	}

	defer l.forks.time(&l.row.ScoreMS)()
	grade, err := scorer.Grade(ctx, scoring.Request{
		Task: l.rollout.Task, Work: work, Seed: l.rollout.Seed, GraderSeed: l.rollout.GraderSeed,
		Site: l.site, WarmPython: l.python,
		Fork: func(ctx context.Context, light bool) (scoring.Sandbox, error) {
			return l.forks.next(ctx, l.plain, light, egress.Grant{Allow: l.rollout.Task.Score.Network.Allow})
		},
		Unreachable: l.forks.unreachable,
		Reference:   func(ctx context.Context) (scoring.Work, error) { return l.reference(ctx, scorer.GradesFiles()) },
	})
	if err == nil {
		l.record(grade)
	}
	return err
}

func (l *life) record(grade scoring.Grade) {
	passed := grade.Reward >= 1
	row := l.row
	row.Status, row.Reward, row.Passed, row.Verdict = tasks.StatusScored, &grade.Reward, &passed, grade.Verdict
	row.GraderOutput, row.Tests, row.Metrics = grade.Output, grade.Tests, grade.Metrics
}

// forfeit is the agent leaving nothing that can be graded, which earns 0.
type forfeit struct{ cause error }

func (f *forfeit) Error() string { return "after the agent started: " + f.cause.Error() }

// attempt runs a rollout's agent and fills in the agent's columns of row.
func (l *life) attempt(ctx context.Context, rollout tasks.Rollout, gradesFiles bool, row *tasks.Result) (scoring.Work, error) {
	if rollout.Stored != nil {
		row.Completion, row.AgentStatus = rollout.Stored.Completion, string(process.Exited)
		work := scoring.Work{Completion: rollout.Stored.Completion}
		var err error
		if patch := rollout.Stored.Patch; gradesFiles && len(patch) > 0 {
			work.Changes, err = layer.Spool(l.tempDir, l.site.Roots(rollout.Task.Score.Paths), int64(len(patch)), func(w io.Writer) error {
				_, err := w.Write(patch)
				return err
			})
		}
		if scoring.Blame(err) != "" {
			err = &scoring.TaskError{Reason: "the stored patch is damaged: " + err.Error()}
		}
		return work, err
	}
	plan, err := agent.For(rollout, gradesFiles)
	if err != nil {
		return scoring.Work{}, &scoring.TaskError{Reason: err.Error()}
	}
	if plan.Command == nil {
		row.Completion, row.AgentStatus = plan.Completion, string(process.Exited)
		return scoring.Work{Completion: plan.Completion}, nil
	}
	box, err := l.stage(ctx, rollout, plan)
	if err != nil {
		return scoring.Work{}, err
	}

	outcome, err := plan.Run(ctx, box)
	row.Completion, row.Stdout, row.Stderr = outcome.Stdout, outcome.Stdout, outcome.Stderr
	work := scoring.Work{Completion: outcome.Stdout}
	if err == nil {
		code := int64(outcome.Code)
		row.AgentStatus, row.ExitCode = string(outcome.Status), &code
		var complete bool
		row.Artifacts, complete, err = agent.Artifacts(ctx, box, l.site, rollout.Agent.Artifacts, maxArtifacts)
		row.Truncated = !complete || outcome.Status == process.OutputLimit
	} else {
		row.AgentStatus = scoring.Blame(err)
	}
	if err == nil || scoring.Blame(err) != "" {
		if outage := l.forks.outage(ctx); outage != nil {
			return work, &scoring.TaskError{Reason: outage.Error()}
		}
	}
	if err == nil && gradesFiles {
		work.Changes, err = l.changes(ctx, box, plan)
	}
	if work.Changes != nil && rollout.Agent.Image != nil {
		for _, e := range work.Changes.Entries() {
			if layer.Within(e.Path, "/agent") { // the harness is no part of its own work
				work.Changes.Drop(e.Path)
			}
		}
	}
	if scoring.Blame(err) != "" {
		err = &forfeit{err}
	}
	return work, err
}

func (l *life) changes(ctx context.Context, box sandbox.Sandbox, plan agent.Plan) (*layer.Changes, error) {
	task := l.rollout.Task
	roots, limit := l.site.Roots(task.Score.Paths), task.Environment.Limits.Changes
	if limit == 0 {
		limit = tasks.DefaultLimits().Changes
	}
	// What was laid comes back too, and is not the agent's to pay for.
	limit += l.site.TarSize(roots, task.Files) + l.site.TarSize(roots, plan.Files)
	changes, err := layer.Spool(l.tempDir, roots, limit, func(w io.Writer) error { return box.Changes(ctx, roots, limit, w) })
	if err == nil {
		err = changes.Subtract(ctx, box, l.site, roots, task.Files, plan.Files)
	}
	if err != nil {
		changes.Close()
		return nil, fmt.Errorf("carry its changes: %w", err)
	}
	return changes, nil
}

// reference produces the work of the task's own solution.
func (l *life) reference(ctx context.Context, gradesFiles bool) (scoring.Work, error) {
	rollout := l.rollout
	rollout.Stored = nil
	rollout.Agent = &tasks.Agent{Kind: tasks.AgentOracle, WallTime: max(rollout.Agent.WallTime, rollout.Task.Score.WallTime)}
	work, err := l.attempt(ctx, rollout, gradesFiles, &tasks.Result{})
	if lost := (*forfeit)(nil); errors.As(err, &lost) {
		err = &scoring.TaskError{Reason: "the grader dies on untouched state, and the task's solution cannot be graded: " + lost.cause.Error()}
	}
	return work, err
}

// makeValid makes all text that a guest had a hand in valid UTF-8.
func makeValid(row *tasks.Result) {
	texts := []*string{&row.Error, &row.Completion, &row.Stdout, &row.Stderr, &row.GraderOutput}
	for i := range row.Artifacts {
		texts = append(texts, &row.Artifacts[i].Path)
	}
	for _, text := range texts {
		*text = strings.ToValidUTF8(*text, "\uFFFD")
	}
}
