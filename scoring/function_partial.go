package scoring

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const maxListedTests = 1000

// withPartialCredit gives the share of tests that had passed when the harness's log ended.
func withPartialCredit(grade Grade, log []byte) Grade {
	var tests []tasks.Test
	position := map[string]int{}
	for line := range bytes.Lines(log) {
		var test tasks.Test
		if json.Unmarshal(line, &test) != nil || test.Name == "" {
			continue
		}
		if at, seen := position[test.Name]; seen {
			tests[at] = test
		} else {
			position[test.Name], tests = len(tests), append(tests, test)
		}
	}
	tests = slices.DeleteFunc(tests, func(test tasks.Test) bool { return test.Status == "" })
	passed := 0
	for _, test := range tests {
		if test.Status == tasks.VerdictPassed {
			passed++
		}
	}
	if grade.Verdict != tasks.VerdictPassed {
		if passed == len(tests) {
			tests = append(tests, tasks.Test{Name: "the rest of the tests", Status: tasks.VerdictFailed, Message: lastLine(grade.Output)})
		}
		if grade.Verdict != Blame(process.ErrBroken) {
			grade.Reward = float64(passed) / float64(len(tests))
		}
	}
	grade.Tests = tests[:min(len(tests), maxListedTests)]
	return grade
}
