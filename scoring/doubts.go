package scoring

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// doubts are things about a grading that a cheat would cause, and that some
// graders cause by themselves: a skipped test, say. Equal words mean the same thing.
type doubts []string

// These follow a test's name.
const (
	isSkipped        = " is skipped"
	isExpectedToFail = " is expected to fail"
)

// An inquiry is a trial that may have doubts.
type inquiry func(ctx context.Context, r Request, work Work) (Grade, doubts, error)

// scrutinized is controlled, and lets a reward stand only if each doubt about it
// also arises on work that the agent had no hand in.
func scrutinized(ctx context.Context, r Request, score tasks.Score, try inquiry) (Grade, error) {
	var stripped *Work
	if score.Environment == nil {
		stripped = newLayout(r, score).stripped()
	}
	var open doubts
	grade, err := controlled(ctx, r, func(ctx context.Context, r Request, work Work) (grade Grade, err error) {
		grade, open, err = try(ctx, r, work)
		return grade, err
	}, stripped)
	if err != nil || grade.Reward <= 0 || len(open) == 0 {
		return grade, err
	}

	settle := func(work Work) (graded bool, err error) {
		_, usual, err := try(ctx, r, work)
		if errors.As(err, new(*death)) {
			return false, nil
		}
		slices.Sort(usual)
		open = slices.DeleteFunc(open, func(doubt string) bool {
			_, found := slices.BinarySearch(usual, doubt)
			return found
		})
		return err == nil, err
	}
	solved := false
	if r.Task.Solution != "" {
		var reference Work
		if reference, err = r.Reference(ctx); err == nil {
			defer reference.Changes.Close()
			solved, err = settle(reference)
		} else if errors.As(err, new(*TaskError)) {
			err = nil // a broken solution must not let a cheat earn a null
		}
	}
	// A test that the solution runs may be skipped on untouched state, for want of the very work.
	unrun := func(doubt string) bool {
		return strings.HasSuffix(doubt, isSkipped) || strings.HasSuffix(doubt, isExpectedToFail)
	}
	if err == nil && len(open) > 0 && (!solved || !slices.ContainsFunc(open, unrun)) {
		_, err = settle(Work{})
	}
	if err != nil || len(open) == 0 {
		return grade, err
	}
	output := grade.Output
	for _, doubt := range open[:min(len(open), maxNotes)] {
		output = withNotes(output, "no reward, since with the agent's work alone "+doubt)
	}
	return Grade{Verdict: tasks.VerdictFailed, Output: output, Tests: grade.Tests}, nil
}
