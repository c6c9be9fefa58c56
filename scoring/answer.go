package scoring

import (
	"context"
	"fmt"
	"math/big"
	"regexp"
	"slices"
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
	if !key.numeric && key.accepts(r.Work.Completion) { // the answer may itself look like a chat
		text = r.Work.Completion
	}
	given, err := key.extract(a.Extract, text[max(0, len(text)-answerWindow):])
	if err != nil {
		return Grade{}, err
	}
	grade := key.grade(given)
	grade.Verdict = verdictOf(grade.Reward)
	grade.Tests = []tasks.Test{{Name: "answer", Status: grade.Verdict, Message: grade.Output}}
	return grade, nil
}

// grade wants every answer that was given to be right, so that hedging gains nothing, and the last to stand.
func (k answerKey) grade(given []marked) Grade {
	if len(given) == 0 {
		return Grade{Output: "no answer was found"}
	} else if len(given) > maxAnswers {
		return Grade{Output: "too many answers were given"}
	}
	var texts []string
	for _, m := range given {
		texts = append(texts, m.text)
	}
	output := fmt.Sprintf("the answer given is %.200q", texts[0])
	if len(texts) > 1 {
		output = fmt.Sprintf("the answers given are %.80q", texts[:min(len(texts), 8)])
	}
	if slices.ContainsFunc(texts, func(text string) bool { return !k.accepts(text) }) {
		return Grade{Output: output}
	}
	last := slices.MinFunc(given, func(a, b marked) int { return len(a.rest) - len(b.rest) })
	if words := k.retraction(last.rest); words != "" {
		return Grade{Output: fmt.Sprintf("%s, but it is taken back: %.200q", output, words)}
	}
	return Grade{Reward: 1, Output: output}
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
	} else if found, _ := boxes(expected); len(found) > 0 {
		expected = found[len(found)-1].text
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
	// A whole reply is offered too, and no markup makes an answer so much longer.
	return len(strings.TrimSpace(given)) <= 8*len(k.text)+4096 && normalText(given) == k.text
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
