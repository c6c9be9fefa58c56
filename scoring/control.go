package scoring

import (
	"context"
	"errors"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// death is grading that ended without a verdict, by a fault not yet assigned.
type death struct {
	verdict string // the agent's, should it prove to be the cause
	reason  string
	output  string
	// violent is a limit, a signal or a breakdown, rather than something missing.
	violent bool
	// explained says that the output, if it can be trusted, blames a file that is the agent's job.
	explained bool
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

// A trial grades work once, in a fresh fork. Its error may be a *death.
type trial func(ctx context.Context, r Request, work Work) (Grade, error)

// controlled grades the request's work. If that dies, it grades work that the
// agent had no hand in; a verdict on any of it shows that the grader is sound,
// so the agent earns 0. The blame thus never rests on what the agent's code printed.
//
// The first control is the untouched state. That can be deadly by design (the
// task is to mend a hang), so next come the task's solution or else, after a
// violent death, stripped: work without the code that the agent is to mend, or nil.
func controlled(ctx context.Context, r Request, try trial, stripped *Work) (Grade, error) {
	grade, err := try(ctx, r, r.Work)
	var first, control *death
	if !errors.As(err, &first) {
		return grade, err
	}
	sound := func(work Work) (bool, error) {
		var d *death
		if _, err := try(ctx, r, work); !errors.As(err, &d) {
			return err == nil, err
		}
		if control == nil {
			control = d
		}
		return d.explained, nil
	}

	ok, err := sound(Work{})
	if !ok && err == nil && r.Task.Solution != "" {
		var reference Work
		if reference, err = r.Reference(ctx); err == nil {
			defer reference.Changes.Close()
			ok, err = sound(reference)
		}
	} else if !ok && err == nil && control.violent && stripped != nil {
		ok, err = sound(*stripped)
	}
	switch {
	case err != nil:
		return Grade{}, err
	case !ok:
		reason := "the grader gives no verdict, even on untouched state: " + control.reason
		if line := lastLine(control.output); line != "" {
			reason += fmt.Sprintf(" (%.300s)", line)
		}
		return Grade{}, &TaskError{Reason: reason, Output: control.output}
	}
	return Grade{Verdict: first.verdict, Tests: first.tests, Output: withNotes(first.output, "the grader gave no verdict on the agent's work: "+first.reason)}, nil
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
