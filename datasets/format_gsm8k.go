package datasets

import (
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

var groupedNumber = regexp.MustCompile(`^-?\d{1,3}(,\d{3})+(\.\d+)?$`)

func gsm8k(r *record) tasks.Draft {
	question, answer := r.text("question"), r.text("answer")
	marker := strings.LastIndex(answer, "####")
	var expected string
	if marker >= 0 {
		expected = trim(answer[marker+len("####"):])
	}
	if expected == "" {
		r.fail("answer", `it does not end in "#### NUMBER", as GSM8K's do; if the whole cell is the answer, add columns: {prompt: question, expected: answer}`)
	} else if groupedNumber.MatchString(expected) {
		expected = strings.ReplaceAll(expected, ",", "")
	}
	r.drop("solution")
	return tasks.Draft{Task: tasks.Task{Prompt: question, Solution: answer, Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: expected}}}
}
