package worker

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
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
	// Controls may be nil, which runs each control anew for every rollout.
	Controls *scoring.Controls
	// Pace, if set, may hold a rollout back before it is admitted.
	Pace func(context.Context) error
	// Replay is nil, except on a runner that serves one replay.
	Replay *Replay
}

// NewRunner returns the runner of a host, which admits rollouts as they fit and remembers controls.
func NewRunner(snapshots Snapshots, blobs blob.Source, gateway *egress.Gateway, tempDir string) *Runner {
	return &Runner{
		Snapshots: snapshots, Blobs: blobs, Egress: gateway, TempDir: tempDir,
		Admission: NewAdmission(tempDir), Controls: new(scoring.Controls),
	}
}

// Run forks, runs the agent, scores, commits, and only then destroys the last
// sandbox. Apart from commit's own, it returns an error only for a fault of the
// farm that deserves a retry, and then it has committed nothing.
func (r *Runner) Run(ctx context.Context, rollout tasks.Rollout, commit func(tasks.Result) error) error {
	return r.persist(ctx, rollout, func(ctx context.Context, l *life) error { return l.runAndCommit(ctx, r, commit) })
}

func (l *life) runAndCommit(ctx context.Context, r *Runner, commit func(tasks.Result) error) error {
	row := l.row
	row.StartedAt = time.Now().UTC()
	stopTape := l.openTape(r.Replay)
	err := l.run(ctx, r)
	stopTape()
	l.closeTrace()

	var build *sandbox.BuildError
	var task *scoring.TaskError
	switch cause := l.cutShort(ctx); {
	case cause != nil:
		return cause
	case errors.As(err, &build):
		row.Status, row.Error = tasks.StatusError, build.Reason
	case errors.As(err, &task):
		row.Status, row.Error, row.GraderOutput = tasks.StatusError, task.Reason, task.Output
	case err != nil:
		return err
	}
	makeValid(row)
	return commit(*row)
}

func (l *life) run(ctx context.Context, r *Runner) (err error) {
	task := l.rollout.Task
	if l.rollout.Stored != nil && len(task.Steps) > 0 {
		return &scoring.TaskError{Reason: "a task with steps cannot be graded from stored work: run it again"}
	}
	l.turns = turnsOf(task)
	for i := range l.turns {
		if l.turns[i].scorer, err = scoring.For(l.turns[i].task.Score); err != nil {
			return err
		}
	}
	if err := l.openModel(ctx, r); err != nil {
		return err
	}
	if !l.needsSandbox() {
		l.row.Runtime, l.row.CPUScale = "none", 1
	} else if l.live == nil {
		if err := l.begin(ctx, r); err != nil {
			return err
		}
	}

	l.openTrace()
	var grades []scoring.Grade
	for _, t := range l.turns {
		grade, err := l.play(ctx, t)
		if lost := (*forfeit)(nil); errors.As(err, &lost) {
			// The later steps count too, or giving up would raise the mean.
			for range l.turns[t.index:] {
				grades = append(grades, scoring.Grade{Verdict: lost.verdict, Output: "rollfarm: not graded: " + lost.Error() + "\n"})
			}
			break
		} else if err != nil {
			return err
		}
		if grades = append(grades, grade); !t.cleared(grade) {
			break
		}
	}
	grade := combine(task, grades)
	passed, row := grade.Reward >= 1, l.row
	row.Status, row.Reward, row.Passed, row.Verdict = tasks.StatusScored, &grade.Reward, &passed, grade.Verdict
	row.GraderOutput, row.Tests, row.Metrics = grade.Output, grade.Tests, grade.Metrics
	return nil
}

// play runs the agent for one turn, and grades it.
func (l *life) play(ctx context.Context, t turn) (scoring.Grade, error) {
	l.forks.destroy(&l.forks.control, &l.forks.grader)
	stop := l.forks.time(&l.row.AgentMS)
	work, err := l.attempt(ctx, &l.forks.agent, t, l.rollout, l.row)
	stop()
	defer work.Changes.Close()
	if failed := (*unready)(nil); errors.As(err, &failed) {
		var control scoring.Work
		if control, err = l.rehearse(ctx, t, false); err == nil {
			control.Changes.Close()
			err = &forfeit{tasks.VerdictFailed, fmt.Errorf("the agent's work keeps step %s from starting: %w", t.step.Name, failed)}
		}
	}
	if err != nil {
		return scoring.Grade{}, err
	}
	if work.Changes != nil && work.Changes.Complete() && !l.leftRunning && len(t.task.Steps) == 0 {
		if l.row.Patch, err = layer.Bytes(ctx, maxPatch, work.Changes.Part); err != nil && !errors.Is(err, process.ErrTooLarge) {
			return scoring.Grade{}, err
		}
	}

	defer l.forks.time(&l.row.ScoreMS)()
	grade, err := t.scorer.Grade(ctx, scoring.Request{
		Task: t.task, Work: work, Seed: l.rollout.Seed, GraderSeed: l.rollout.GraderSeed,
		Site: l.site, WarmPython: l.python, Traced: l.forks.trace != nil,
		Fork: func(ctx context.Context, bare bool) (scoring.Sandbox, error) {
			network := t.task.Score.Network
			return l.forks.forGrader(ctx, l.plain, sandbox.ForkOptions{Light: bare, Bare: bare && len(network.Allow) == 0}, network)
		},
		ForkFor: func(ctx context.Context, score tasks.Score) (scoring.Sandbox, layer.Site, error) {
			snapshot, site := l.plain, l.site
			if own := l.separate[score.Environment]; own != nil {
				snapshot, site = own, siteOf(own.Info(), site.Blobs)
			}
			box, err := l.forks.forGrader(ctx, snapshot, sandbox.ForkOptions{}, score.Network)
			return box, site, err
		},
		Unreachable: l.forks.unreachable,
		Untouched:   func(ctx context.Context) (scoring.Work, error) { return l.rehearse(ctx, t, false) },
		Reference:   l.reference(t), TrustSolution: l.rollout.TrustSolution,
		Controls: l.controls, Setting: l.setting(t), Requests: l.forks.requests.Load,
	})
	if err == nil && grade.Reward < 1 {
		err = l.checkStarted(ctx, t, work)
	}
	return grade, err
}

// makeValid makes all text that a guest had a hand in valid UTF-8.
func makeValid(row *tasks.Result) {
	texts := []*string{&row.Error, &row.Completion, &row.Stdout, &row.Stderr, &row.GraderOutput}
	for i := range row.Artifacts {
		texts = append(texts, &row.Artifacts[i].Path)
	}
	for i := range row.Tests {
		texts = append(texts, &row.Tests[i].Name, &row.Tests[i].Message)
	}
	for _, text := range texts {
		*text = strings.ToValidUTF8(*text, "\uFFFD")
	}
}
