package datasets

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// contestHeadroom is added to a problem's memory limit, since a sandbox's also covers the compiler and the grader.
const contestHeadroom = 512 << 20

func codeContests(r *record) tasks.Draft {
	draft := tasks.Draft{Task: tasks.Task{
		Prompt: r.text("description"), Solution: contestSolution(r),
		Score: tasks.Score{Type: tasks.ScoreStdio, Compare: "lenient"},
	}}
	for _, column := range []string{"public_tests", "private_tests", "generated_tests"} {
		for _, test := range r.pairs(column, "input", "output") {
			draft.Score.Cases = append(draft.Score.Cases, tasks.Case{Input: test[0], Output: test[1]})
		}
	}
	limit := r.object("time_limit", r.structured("time_limit"))
	draft.CPUTime = time.Duration(limit.amount("seconds", 1e6)*1e9 + limit.amount("nanos", 1e9))
	if memory := r.amount("memory_limit_bytes", 1<<40); memory > 0 {
		draft.Defaults.Environment.Limits.Memory = int64(memory) + contestHeadroom
	}
	r.drop("incorrect_solutions")
	return draft
}

// amount takes a number, which is 0 if it is absent.
func (r *record) amount(column string, most float64) float64 {
	text := trim(r.optional(column))
	n, err := strconv.ParseFloat(text, 64)
	if text == "" || err == nil && n >= 0 && n <= most {
		return n
	}
	r.fail(column, "%.40q is not allowed here; write a number from 0 to %.0f", text, most)
	return 0
}

// contestSolution prefers Python 3, which every image can run. A fence names another language.
func contestSolution(r *record) string {
	solutions := r.pairs("solutions", "language", "solution")
	for _, language := range []struct{ number, name, fence string }{{"3", "PYTHON3", ""}, {"2", "CPP", "cpp"}, {"4", "JAVA", "java"}} {
		i := slices.IndexFunc(solutions, func(s [2]string) bool { return s[0] == language.number || strings.EqualFold(s[0], language.name) })
		if i >= 0 && language.fence == "" {
			return solutions[i][1]
		} else if i >= 0 {
			return "```" + language.fence + "\n" + solutions[i][1] + "\n```\n"
		}
	}
	return ""
}
