package scoring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
)

// weighted is the weighted mean of other scorers.
type weighted struct{ tasks.Score }

func (w weighted) GradesFiles() bool  { return w.anyPart(Scorer.GradesFiles) }
func (w weighted) NeedsSandbox() bool { return w.anyPart(Scorer.NeedsSandbox) }

func (w weighted) anyPart(is func(Scorer) bool) bool {
	return slices.ContainsFunc(w.Parts, func(part tasks.Score) bool {
		scorer, err := For(part)
		return err == nil && is(scorer)
	})
}

func (w weighted) Grade(ctx context.Context, r Request) (Grade, error) {
	grades := make([]Grade, len(w.Parts))
	// A solution need not earn every part, such as a bonus for style. One that earns none is the task's fault.
	var unsolved error
	earnable := false
	// The agent's own sandbox lasts only until the first fork.
	for _, same := range []bool{true, false} {
		for i, part := range w.Parts {
			if (part.Sandbox == tasks.SandboxSame) != same {
				continue
			}
			var err error
			grades[i], err = gradePart(ctx, r, part)
			switch fault, _ := errors.AsType[*TaskError](err); {
			case err == nil:
				earnable = earnable || part.Weight > 0
			case fault != nil && fault.unsolved:
				unsolved = cmp.Or(unsolved, err)
			default:
				return Grade{}, err
			}
		}
	}
	if unsolved != nil && !earnable {
		return Grade{}, unsolved
	}
	return w.combine(grades)
}

func partName(part tasks.Score) string { return cmp.Or(part.Name, part.Type) }

func gradePart(ctx context.Context, r Request, part tasks.Score) (grade Grade, err error) {
	task := *r.Task
	task.Score, r.Task = part, &task
	r.TrustSolution = r.TrustSolution || part.Weight == 0 // such a part only measures
	scorer, err := For(part)
	if err == nil {
		grade, err = scorer.Grade(ctx, r)
	}
	if fault := (*TaskError)(nil); errors.As(err, &fault) {
		err = &TaskError{Reason: partName(part) + ": " + fault.Reason, Output: fault.Output, unsolved: fault.unsolved}
	}
	return grade, err
}

func (w weighted) combine(grades []Grade) (Grade, error) {
	total, weight := Grade{Verdict: tasks.VerdictPassed}, 0.0
	for i, grade := range grades {
		name := partName(w.Parts[i])
		total.Reward, weight = total.Reward+w.Parts[i].Weight*grade.Reward, weight+w.Parts[i].Weight
		if total.Verdict == tasks.VerdictPassed && w.Parts[i].Weight > 0 {
			total.Verdict = grade.Verdict
		}
		total.Output = withNotes(total.Output, fmt.Sprintf("%s earns %g", name, grade.Reward)) + grade.Output
		total.Metrics = append(total.Metrics, tasks.Metric{Name: name, Value: grade.Reward})
		for _, metric := range grade.Metrics {
			total.Metrics = append(total.Metrics, tasks.Metric{Name: name + "/" + metric.Name, Value: metric.Value})
		}
		for _, test := range grade.Tests {
			test.Name = name + "/" + test.Name
			total.Tests = append(total.Tests, test)
		}
	}
	if weight <= 0 {
		return Grade{}, &TaskError{Reason: "no scorer of the list has a weight; give one a weight"}
	}
	// Neither rounding nor a reward above 1 in one part may decide whether all passed.
	if total.Reward /= weight; total.Verdict == tasks.VerdictPassed {
		total.Reward = min(max(total.Reward, 1), math.MaxFloat64)
	} else if !(total.Reward < 1) {
		total.Reward = math.Nextafter(1, 0)
	}
	total.Reward = max(total.Reward, -math.MaxFloat64)
	return total, nil
}
