package scoring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	testSkipped = "skipped"
	// maxUnchecked is how much output may wait for a checker, whose fork ends the program's.
	maxUnchecked = 32 << 20
)

// stdio runs a completion as a program, case by case. What is expected stays on the host.
type stdio struct{ tasks.Score }

func (stdio) GradesFiles() bool  { return false }
func (stdio) NeedsSandbox() bool { return true }

// stdioRun is the grading of one completion.
type stdioRun struct {
	stdio
	r Request
	// outcomes has an entry for each case: its verdict, or "" if it has none yet.
	outcomes []outcome
	failed   bool
}

type outcome struct{ verdict, reason, output string }

func (s stdio) Grade(ctx context.Context, r Request) (Grade, error) {
	same, err := s.judge()
	if err != nil {
		return Grade{}, err
	}
	code, language := programCode(r.Work.Completion, s.Language)
	if s.EntryPoint != "" {
		code, language = functionCode(r.Work.Completion, s.EntryPoint), "python"
	}
	chain, known := toolchains[language]
	if !known {
		return Grade{}, &TaskError{Reason: fmt.Sprintf("this worker knows no language %q: upgrade it", language)}
	}
	run := &stdioRun{stdio: s, r: r, outcomes: make([]outcome, len(s.Cases))}
	p, err := buildProgram(ctx, r, s.Score, chain, code)
	p.traced = r.Traced
	suspect := true
	if d := (*death)(nil); errors.As(err, &d) {
		run.record(0, outcome{d.verdict, d.reason, d.output})
	} else if err != nil {
		return Grade{}, err
	} else if suspect, err = run.cases(ctx, p, same); err != nil {
		return Grade{}, err
	}
	// A language that the completion chose is its own risk, or it could earn a null.
	if suspect && language == cmp.Or(s.Language, "python") {
		if err := s.control(ctx, r, language); err != nil {
			return Grade{}, err
		}
	}
	return run.grade(), nil
}

// judge returns what compares a case's output, once it has checked the cases.
func (s stdio) judge() (func(expected, actual string) bool, error) {
	c, err := comparisonOf(s.Score)
	if len(s.Cases) == 0 {
		err = &TaskError{Reason: "the task has no cases, so any program would pass; add some"}
	}
	if err != nil || s.EntryPoint == "" {
		return c.sameText, err
	}
	wrapped := true // only if every result is
	for i, one := range s.Cases {
		_, isJSON := parseJSON(strings.NewReplacer("NaN", "0", "Infinity", "0").Replace(one.Input))
		output, ok := parseJSON(strings.NewReplacer("NaN", "0", "Infinity", "0").Replace(one.Output))
		if !isJSON || !strings.HasPrefix(strings.TrimSpace(one.Input), "[") || !ok && s.Checker == "" {
			return nil, &TaskError{Reason: fmt.Sprintf("case %d: with entry_point, input must be a JSON array of arguments and output a JSON value", i+1)}
		}
		list, _ := output.([]any)
		wrapped = wrapped && len(list) == 1
	}
	return func(expected, actual string) bool { return c.sameResult(expected, actual, wrapped) }, nil
}

// cases also reports whether the toolchain is suspect, because the program never ran to a clean end.
func (s *stdioRun) cases(ctx context.Context, p *program, same func(expected, actual string) bool) (suspect bool, _ error) {
	suspect = true
	var unchecked []caseOutput
	held := 0
	for i, c := range s.Cases {
		actual, err := p.runCase(ctx, c)
		suspect = suspect && err != nil
		var d *death
		switch {
		case errors.As(err, &d):
			s.record(i, outcome{d.verdict, d.reason, d.output})
		case err != nil:
			return false, err
		case s.Checker != "":
			unchecked, held = append(unchecked, caseOutput{i, actual}), held+len(actual)
		case same(c.Output, actual):
			s.record(i, outcome{verdict: tasks.VerdictPassed})
		default:
			// The expected output is left out, since what a grader prints is often shown to the model.
			s.record(i, outcome{tasks.VerdictFailed, "wrong answer", fmt.Sprintf("it printed %.500q", actual)})
		}
		if len(unchecked) > 0 && (held > maxUnchecked || s.stopped() || i == len(s.Cases)-1) {
			if err := s.check(ctx, unchecked); err != nil {
				return false, err
			}
			unchecked, held, p.box = nil, 0, nil
		}
		if s.stopped() {
			break
		}
	}
	return suspect, nil
}

func (s *stdioRun) record(i int, o outcome) {
	s.outcomes[i], s.failed = o, s.failed || o.verdict != tasks.VerdictPassed
}

func (s *stdioRun) stopped() bool { return s.failed && !s.Partial }

// control fails if even a trivial program does, in which the agent has no hand.
func (s stdio) control(ctx context.Context, r Request, language string) error {
	score, chain := s.Score, toolchains[language]
	score.EntryPoint, score.CPUTime = "", max(score.CPUTime, compileCPUTime)
	p, err := buildProgram(ctx, r, score, chain, chain.trivial)
	if err == nil {
		_, err = p.runCase(ctx, s.Cases[0])
	}
	if d := (*death)(nil); errors.As(err, &d) {
		return &TaskError{Output: d.output, Reason: fmt.Sprintf(
			"even a trivial %s program fails here: %s (%.300s); give the image a toolchain that every user can read", language, d.reason, lastLine(d.output))}
	}
	return err
}

// grade takes its verdict from the first case that failed.
func (s *stdioRun) grade() Grade {
	grade, passed := Grade{Verdict: tasks.VerdictPassed}, 0
	for i, o := range s.outcomes {
		test := tasks.Test{Name: fmt.Sprint("case ", i+1), Status: tasks.VerdictFailed, Message: o.reason}
		switch {
		case o.verdict == "":
			test.Status = testSkipped
		case o.verdict == tasks.VerdictPassed:
			test.Status = o.verdict
			passed++
		case grade.Verdict == tasks.VerdictPassed:
			grade.Verdict, grade.Output = o.verdict, withNotes(o.output, test.Name+": "+o.reason)
		}
		grade.Tests = append(grade.Tests, test)
	}
	if s.Partial || !s.failed {
		grade.Reward = float64(passed) / float64(len(s.outcomes))
	}
	return grade
}
