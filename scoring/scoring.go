// Package scoring turns what an agent left into a reward. A reward of 0 always
// means that the agent failed; a grader that cannot tell gives a TaskError.
package scoring

import (
	"context"
	"errors"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// Sandbox is what a scorer needs of a fork.
type Sandbox interface {
	Exec(ctx context.Context, command process.Command) (process.Exit, error)
	layer.Target
	layer.Source
}

// Workplace is the sandbox that an agent worked in, with all that it left running.
type Workplace interface {
	Sandbox
	// Shielded returns a view in which dirs are new, empty and out of the reach of
	// the agent's processes. The sandbox's network becomes the given one.
	Shielded(ctx context.Context, dirs []string, network tasks.Network) (Sandbox, error)
}

// Work is what an agent left. The zero value is the untouched state.
type Work struct {
	Completion string
	// Changes are relative to the task's files, and may be nil.
	Changes *layer.Changes
	// Place is set for `sandbox: same`. Changes then cover its whole root.
	Place Workplace
}

// Request is one piece of work to grade.
type Request struct {
	Task *tasks.Task
	Work Work
	// Seed is for the agent's code, GraderSeed for the tests.
	Seed, GraderSeed int64
	Site             layer.Site
	// WarmPython says that forks hold an interpreter with Programs loaded.
	WarmPython bool
	// Traced asks for a trace of the commands that run the completion itself.
	Traced bool
	// Fork starts a clean sandbox, ending the one before it. A bare one is for a single run of one of Programs.
	Fork func(ctx context.Context, bare bool) (Sandbox, error)
	// ForkFor is Fork with the score's own network and, if it has one, environment.
	ForkFor func(ctx context.Context, score tasks.Score) (Sandbox, layer.Site, error)
	// Untouched produces the work of an agent that does nothing, where the zero Work will not do.
	Untouched func(ctx context.Context) (Work, error)
	// Unreachable, if set, describes an allowed destination that the latest fork could not reach, or is empty.
	Unreachable func() string
	// Reference produces the work of the task's solution, and is nil without one. It may fork too.
	Reference func(ctx context.Context) (Work, error)
	// TrustSolution lets a plain failure stand without asking whether the solution passes.
	TrustSolution bool
	// Controls may be nil. Setting names all else that a control depends on, such as the snapshot.
	Controls *Controls
	Setting  any
	// Requests, if set, counts the requests that the rollout's sandboxes have made so far.
	Requests func() int64
}

// Grade is a verdict on an agent's work.
type Grade struct {
	Reward  float64
	Verdict string
	Output  string
	Tests   []tasks.Test
	Metrics []tasks.Metric
}

// TaskError means that the task or its grader is at fault: there is no reward,
// and trying again will not help.
type TaskError struct {
	Reason string
	Output string // what the grader printed
	// unsolved says that the grader works, and only the solution earns nothing. The agent's Grade comes with it.
	unsolved bool
}

func (e *TaskError) Error() string { return e.Reason }

// Scorer grades work as a task's score says.
type Scorer interface {
	// GradesFiles reports whether it needs Work.Changes.
	GradesFiles() bool
	// NeedsSandbox reports whether it forks at all.
	NeedsSandbox() bool
	// Grade fails with a *TaskError, or else with a fault of the farm.
	Grade(ctx context.Context, request Request) (Grade, error)
}

// For returns the scorer that score describes, or a *TaskError.
func For(score tasks.Score) (Scorer, error) {
	switch score.Type {
	case tasks.ScoreScript:
		return script{score}, nil
	case tasks.ScoreSuite:
		return suite{Score: score}, nil
	case tasks.ScoreFunction:
		return function{score}, nil
	case tasks.ScoreStdio:
		return stdio{score}, nil
	case tasks.ScoreAnswer:
		return answer{score}, nil
	case tasks.ScoreList:
		return weighted{score}, nil
	}
	return nil, &TaskError{Reason: fmt.Sprintf("this worker knows no scorer of type %q: upgrade it", score.Type)}
}

// Blame returns the verdict for a sandbox's error that the code inside may have
// caused, and "" for nil and for the farm's own faults.
func Blame(err error) string {
	switch {
	case errors.Is(err, process.ErrTooLarge):
		return "changes_limit"
	case errors.Is(err, process.ErrBroken), errors.Is(err, process.ErrRefused):
		return "sandbox_broken"
	}
	return ""
}

// Lay puts a job's own files into a sandbox that no agent has touched. A refusal
// is then the task's fault and a breakdown the farm's, so Blame finds neither.
func Lay(ctx context.Context, box layer.Target, parts ...layer.Part) error {
	err := layer.Put(ctx, box, parts...)
	if errors.Is(err, process.ErrRefused) {
		return &TaskError{Reason: fmt.Sprintf("the job's files cannot be laid; check their paths and limits.disk: %v", err)}
	} else if err != nil {
		return fmt.Errorf("lay the job's files: %v", err)
	}
	return nil
}

func verdictOf(reward float64) string {
	if reward >= 1 {
		return tasks.VerdictPassed
	}
	return tasks.VerdictFailed
}
