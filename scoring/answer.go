package scoring

import (
	"context"
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// Answers are sought in the end of a reply, and an unmarked number in less of it.
const (
	answerWindow = 128 << 10
	numberWindow = 16 << 10
	maxAnswers   = 256
)

// answer compares what a completion gives as its answer with the expected one.
type answer struct{ tasks.Score }

func (answer) GradesFiles() bool  { return false }
func (answer) NeedsSandbox() bool { return false }

func (a answer) Grade(_ context.Context, r Request) (Grade, error) {
	key := newAnswerKey(a.Expected, a.Tolerance)
	if key.text == "" {
		return Grade{}, &TaskError{Reason: "the task's expected answer is empty; give it one"}
	}
	text := reply(r.Work.Completion)
	given, err := key.extract(a.Extract, text[max(0, len(text)-answerWindow):])
	if err != nil {
		return Grade{}, err
	}
	grade := Grade{Reward: 1}
	switch {
	case len(given) == 0:
		grade = Grade{Output: "no answer was found"}
	case len(given) > maxAnswers:
		grade = Grade{Output: "too many answers were given"}
	default:
		grade.Output = fmt.Sprintf("the answer given is %.200q", given[0])
		if len(given) > 1 {
			grade.Output = fmt.Sprintf("the answers given are %.80q", given[:min(len(given), 8)])
		}
		// Every answer that was given must be right, so hedging gains nothing.
		for _, one := range given {
			if !key.accepts(one) {
				grade.Reward = 0
				break
			}
		}
	}
	grade.Verdict = verdictOf(grade.Reward)
	grade.Tests = []tasks.Test{{Name: "answer", Status: grade.Verdict, Message: grade.Output}}
	return grade, nil
}

// answerKey is an expected answer.
type answerKey struct {
	text      string
	number    quantity
	numeric   bool
	tolerance *big.Rat
}

func newAnswerKey(expected string, tolerance float64) answerKey {
	// A dataset's column may hold the whole worked solution.
	if at := strings.LastIndex(expected, "####"); at >= 0 {
		expected = expected[at+len("####"):]
	} else if boxes := boxed(expected); len(boxes) > 0 {
		expected = boxes[len(boxes)-1].text
	}
	key := answerKey{text: normalText(expected), tolerance: exactly(tolerance)}
	key.number, key.numeric = parseQuantity(expected, false)
	return key
}

func (k answerKey) accepts(given string) bool {
	if k.numeric {
		q, ok := parseQuantity(given, true)
		return ok && q.equals(k.number, k.tolerance)
	}
	return normalText(given) == k.text
}

var (
	spaceAtSymbol = regexp.MustCompile(` ?([^\pL\pN ]) ?`)
	choiceLetter  = regexp.MustCompile(`^\(?(\pL)\)$`)
)

// normalText forgives case, spacing, markup, quotes and a full stop.
func normalText(text string) string {
	plain := strings.Join(strings.Fields(strings.ToLower(plainText(text))), " ")
	plain = strings.TrimLeft(strings.TrimRight(plain, ` ."'“”*`), ` "'“”*`)
	if plain == "" { // the answer is itself a symbol
		return strings.TrimSpace(text)
	}
	return choiceLetter.ReplaceAllString(spaceAtSymbol.ReplaceAllString(plain, "$1"), "$1")
}
