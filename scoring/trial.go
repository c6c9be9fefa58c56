package scoring

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// A trial grades work once, in a fresh fork. Its error may be a *death.
type trial func(ctx context.Context, r Request, score tasks.Score, work Work) (result, error)

// result is how a trial ended.
type result struct {
	Grade
	doubts doubts
	// death is set if there is no verdict. Grade is then what the agent gets, should it prove to be the cause.
	death *death
	// code is the grader's exit status.
	code     int
	obstacle obstacle
}

// run turns a death into a result, so that its error is the task's or the farm's.
func (try trial) run(ctx context.Context, r Request, score tasks.Score, work Work) (result, error) {
	o, err := try(ctx, r, score, work)
	if d, ok := errors.AsType[*death](err); ok {
		o.death, o.Grade = d, Grade{Verdict: d.verdict, Output: d.output, Tests: d.tests}
		return o, nil
	}
	return o, err
}

// troubled reports whether the grader died, or gave its 0 on meeting an obstacle.
func (o result) troubled() bool { return o.death != nil || o.obstacle.problem != "" }

// endsLike reports whether two trials met the same trouble.
func (o result) endsLike(other result) bool {
	return o.troubled() && (o.death == nil) == (other.death == nil) && o.Verdict == other.Verdict &&
		o.code == other.code && o.obstacle.is(other.obstacle)
}

// explanation says in a line why there is no reward.
func (o result) explanation() string {
	switch {
	case o.death != nil && o.obstacle.problem != "":
		return fmt.Sprintf("%s (%.300s)", o.death.reason, o.obstacle.problem)
	case o.death != nil && lastLine(o.Output) != "":
		return fmt.Sprintf("%s (%.300s)", o.death.reason, lastLine(o.Output))
	case o.death != nil:
		return o.death.reason
	case o.obstacle.problem != "":
		return fmt.Sprintf("%.300s", o.obstacle.problem)
	}
	if i := slices.IndexFunc(o.Tests, isFailure); i >= 0 {
		return fmt.Sprintf("%.300s fails (%.300s)", o.Tests[i].Name, lastLine(o.Tests[i].Message))
	}
	if line := lastLine(o.Output); line != "" {
		return fmt.Sprintf("the grader exited with %d (%.300s)", o.code, line)
	}
	return fmt.Sprintf("the grader exited with %d", o.code)
}

func isFailure(t tasks.Test) bool { return t.Status == "failed" || t.Status == "error" }

// death is grading that ended without a verdict, by a fault not yet assigned.
type death struct {
	verdict string // the agent's, should it prove to be the cause
	reason  string
	output  string
	// violent is a limit, a signal or a breakdown, rather than something missing.
	violent bool
	// badReward says that the reward file was written, but holds no reward.
	badReward bool
	tests     []tasks.Test
}

func (d *death) Error() string { return d.reason }

// deathOf returns the death that a command's end amounts to, or a fault of the farm, or nil.
func deathOf(exit process.Exit, err error, output string) error {
	switch {
	case Blame(err) != "":
		return &death{verdict: Blame(err), reason: err.Error(), output: output, violent: true}
	case err != nil:
		return err
	case exit.Status != process.Exited:
		return &death{verdict: string(exit.Status), reason: "it ended with " + string(exit.Status), output: output, violent: true}
	}
	return nil
}

// exitDeath is for a grader whose exit status is no verdict.
func exitDeath(code int, output string) *death {
	d := &death{verdict: tasks.VerdictFailed, output: output, reason: fmt.Sprintf("it exited with %d", code)}
	switch {
	case code == 126:
		d.reason += ": a command cannot be run"
	case code == 127:
		d.reason += ": a command does not exist"
	case signalled(code):
		d.reason, d.violent = fmt.Sprintf("signal %d killed it", code-128), true
	}
	return d
}

func signalled(code int) bool { return code > 128 && code <= 128+64 }

// ordinaryFailure reports whether an exit status is one with which a program says no.
func ordinaryFailure(code int) bool {
	return code != 0 && code != 126 && code != 127 && !signalled(code)
}
