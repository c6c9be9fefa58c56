package scoring

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/testlog"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	maxSuiteReport = 64 << 20
	didNotRun      = "it did not run"
	terseRunner    = "the runner does not name the tests that pass; add -v for unittest, --verbosity 2 for Django, --verbose for SymPy or -rA for pytest"
)

// ending is how a suite's command ended: its whole log, and the part that a row keeps.
type ending struct {
	code        int
	log, output string
}

// evidence is what a runner reported, and how far to believe it.
type evidence struct {
	*testlog.Report
	// log, if set, may know tests that the report does not, as when pytest ran twice.
	log    *testlog.Report
	doubts doubts
	// namesSkips says that SWE-bench can see a skipped test in this runner's log.
	namesSkips bool
	pytest     bool
}

func (s suite) judge(ctx context.Context, b *bench, work Work, end ending) (Grade, doubts, error) {
	e, err := s.gather(ctx, b, work, end.log)
	if err != nil {
		return Grade{}, nil, deathOf(process.Exit{}, err, end.output)
	}
	died := func(reason string, tests []tasks.Test) (Grade, doubts, error) {
		d := exitDeath(end.code, end.output)
		d.reason, d.tests = reason+"; "+d.reason, tests
		return Grade{}, nil, d
	}
	if e.Closings == 0 || signalled(end.code) {
		return died("the tests did not finish", nil)
	} else if e.Terse {
		// Violent, so that no traceback in a control can make such a grader seem sound.
		return Grade{}, nil, &death{verdict: tasks.VerdictFailed, output: end.output, violent: true, reason: terseRunner}
	} else if len(e.Tests) == 0 {
		return died("no tests were found", nil)
	}

	failures := e.Count(testlog.Failed)
	if (end.code == 0) != (failures == 0) {
		e.doubts = append(e.doubts, fmt.Sprintf("the exit status, %d, contradicts the results", end.code))
	}
	grade, known := s.tally(&e)
	if !known && !slices.ContainsFunc(e.Tests, func(t *testlog.Test) bool { return t.Status == testlog.Errored }) {
		return died("none of the listed tests ran", grade.Tests)
	}
	if i := slices.IndexFunc(grade.Tests, func(t tasks.Test) bool { return t.Message == didNotRun }); i >= 0 {
		b.notes = append(b.notes, "the listed test "+grade.Tests[i].Name+" did not run, and so fails")
	}
	return grade, append(e.doubts, e.Oddities...), nil
}

// gather reads the runner's report, or else its log.
func (s suite) gather(ctx context.Context, b *bench, work Work, log string) (e evidence, err error) {
	files, err := layer.Read(ctx, b.box, reportFolder, maxSuiteReport)
	if name := s.ownReport(); name != "" && err == nil {
		var own []tasks.Artifact
		own, err = layer.Read(ctx, b.box, b.site.Abs(name), maxSuiteReport)
		files = append(files, own...)
	}
	var reports [][]byte
	witness := ""
	for _, f := range files {
		if f.Path == witnessFile {
			witness = string(f.Data)
		} else {
			reports = append(reports, f.Data)
		}
	}
	parser := s.Parser
	switch {
	case parser != "":
	case len(reports) > 0 && !slices.ContainsFunc(files, func(f tasks.Artifact) bool { return f.Path == reportFile }):
		parser = "junit"
	case len(reports) > 0 || testlog.Pytest(log).Closings > 0:
		parser = "pytest"
	case strings.Contains(log, "tests finished: "):
		parser = "sympy"
	}

	switch parser {
	case "junit":
		return evidence{Report: testlog.JUnit(false, reports...), namesSkips: true}, err
	case "pytest":
		printed := testlog.Pytest(log)
		if len(reports) == 0 {
			return evidence{Report: printed, doubts: doubts{"pytest wrote no report"}, pytest: true}, err
		}
		e = evidence{Report: testlog.JUnit(true, reports...), log: printed, doubts: printed.Oddities, pytest: true}
		if printed.Closings == 0 {
			e.doubts = append(e.doubts, "pytest printed no closing line")
		}
		return e, err
	case "sympy":
		e.Report = testlog.SymPy(log)
	default:
		e.Report, e.namesSkips = testlog.Unittest(log), true
	}
	e.doubts = b.testimony(witness, work, e.Closings)
	return e, err
}

// testimony doubts a closing line that no Python file printed, or that the agent's code printed or was being imported for.
func (l *layout) testimony(notes string, work Work, closings int) (found doubts) {
	for line := range strings.Lines(notes) {
		files := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		if path.IsAbs(files[0]) {
			closings--
		}
		for _, name := range files {
			if name = path.Clean(name); work.Changes != nil && changedFile(work.Changes, name) && !l.isHidden(name) && len(found) < maxNotes {
				found = append(found, name+" has a hand in the closing line")
			}
		}
	}
	if closings > 0 {
		found = append(found, "the closing line is not the test runner's")
	}
	return found
}

var statusNames = map[testlog.Status]string{
	testlog.Passed: "passed", testlog.ExpectedFailure: "passed", testlog.Skipped: "skipped", testlog.Failed: "failed", testlog.Errored: "error",
}

// tally applies SWE-bench's rules, or with no lists asks that every test pass. known says that some test that counts was reported.
func (s suite) tally(e *evidence) (grade Grade, known bool) {
	// count returns how many tests passed, and how many did not. A skip that may stand is neither.
	count := func(names []string, maySkip, freely bool) (good, bad float64) {
		for _, name := range names {
			t := e.find(name)
			if t == nil && e.pytest && !testlog.CouldNamePytest(name) {
				continue
			}
			known = known || t != nil
			t = cmp.Or(t, &testlog.Test{Status: testlog.Failed, Message: didNotRun})
			grade.Tests = append(grade.Tests, tasks.Test{Name: name, Status: statusNames[t.Status], Message: t.Message})
			if t.SkipFollows && !freely {
				e.doubts = append(e.doubts, name+" is followed by a skip")
			}
			switch {
			case t.Status == testlog.Passed:
				good++
			case t.Status == testlog.ExpectedFailure:
				good, e.doubts = good+1, append(e.doubts, name+isExpectedToFail)
			case t.Status != testlog.Skipped || !maySkip:
				bad++
			case !freely:
				e.doubts = append(e.doubts, name+isSkipped)
			}
		}
		return good, bad
	}
	var good, bad, broken float64
	switch {
	case len(s.FailToPass) > 0:
		good, bad = count(s.FailToPass, false, false)
		_, broken = count(s.PassToPass, true, e.namesSkips)
	case len(s.PassToPass) > 0:
		good, bad = count(s.PassToPass, true, e.namesSkips)
	default:
		names := make([]string, len(e.Tests))
		for i, t := range e.Tests {
			names[i] = t.Name
		}
		good, bad = count(names, true, false)
	}
	if good > 0 && broken == 0 && (bad == 0 || s.Partial) {
		grade.Reward = good / (good + bad)
	}
	grade.Verdict = verdictOf(grade.Reward)
	return grade, known
}

func (e *evidence) find(name string) *testlog.Test {
	t := e.Find(name)
	if t == nil && e.log != nil {
		if t = e.log.Find(name); t != nil {
			e.doubts = append(e.doubts, name+" is in the log, but not in pytest's report")
		}
	}
	return t
}
