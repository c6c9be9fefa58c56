package scoring

import (
	"context"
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

func (d doubts) without(usual doubts) doubts {
	usual = slices.Sorted(slices.Values(usual))
	return slices.DeleteFunc(d, func(doubt string) bool {
		_, found := slices.BinarySearch(usual, doubt)
		return found
	})
}

func isUnrun(doubt string) bool {
	return strings.HasSuffix(doubt, isSkipped) || strings.HasSuffix(doubt, isExpectedToFail)
}

// settleDoubts lets the agent's reward stand only if each doubt about it also arises in a control.
func (q *inquiry) settleDoubts(ctx context.Context) (Grade, error) {
	grade, open := q.agent.Grade, q.agent.doubts
	if grade.Reward < 0 || len(open) == 0 {
		return grade, nil
	}
	solutionRan := false
	if q.Reference != nil {
		solved, err := q.solution(ctx)
		if err != nil {
			return Grade{}, err
		}
		open, solutionRan = open.without(solved.doubts), !solved.troubled()
	}
	// A test that the solution runs may be skipped on untouched state, for want of the very work.
	if len(open) > 0 && (!solutionRan || !slices.ContainsFunc(open, isUnrun)) {
		untouched, err := q.untouched(ctx)
		if err != nil {
			return Grade{}, err
		}
		open = open.without(untouched.doubts)
	}
	if len(open) == 0 {
		return grade, nil
	}
	output := grade.Output
	for _, doubt := range open[:min(len(open), maxNotes)] {
		output = withNotes(output, "no reward, since with the agent's work alone "+doubt)
	}
	return Grade{Verdict: tasks.VerdictFailed, Output: output, Tests: grade.Tests}, nil
}
