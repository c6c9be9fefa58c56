package scoring

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// marked is an answer that a reply gives, and the rest of the reply after it.
type marked struct{ text, rest string }

var (
	hashesMark   = regexp.MustCompile(`####+[ \t]*(?:\r?\n)?([^\n#]*)`)
	answerTag    = regexp.MustCompile(`(?s)<answer>(.*?)(</answer>|$)`)
	boxOpener    = regexp.MustCompile(`\\(?:boxed|fbox)\s*\{`)
	heading      = regexp.MustCompile(`^\**\d+[.):] +\**\pL`)
	afterthought = regexp.MustCompile(`^[^\pL\pN]*(?i:or|maybe|perhaps|possibly|alternatively)\b`)
	// placeholder is what a prompt puts where the answer is to go.
	placeholder = regexp.MustCompile(`(?i)^(?:[\s.…?_*<>\[\](){}"']|\\(?:[lc]?dots|square|phantom)|your|the|my` +
		`|final|answer|ans\b` +
		`|here|goes|insert|put|number|numeric|integer|value|result|solution|letter|option|choice|expression)*$`)
	variable = regexp.MustCompile(`^\s*[xXnN]\s*$`)
)

// extract returns every answer that text gives by a method, or by a pattern.
func (k answerKey) extract(method, text string) ([]marked, error) {
	switch method {
	case "hashes":
		return k.withAfterthoughts(k.hashed(text)), nil
	case "boxed":
		return k.withAfterthoughts(k.boxed(text)), nil
	case "last_number":
		return lastNumber(text), nil
	case "", "auto":
		return k.automatic(text), nil
	}
	pattern, err := regexp.Compile(method)
	if err != nil {
		return nil, &TaskError{Reason: fmt.Sprintf("extract is no regular expression: %v", err)}
	}
	var given []marked
	for _, m := range pattern.FindAllStringSubmatch(text, maxAnswers+1) {
		if first := slices.IndexFunc(m[1:], func(group string) bool { return group != "" }); first >= 0 {
			given = append(given, marked{text: m[1+first]})
		} else if len(m) == 1 && m[0] != "" {
			given = append(given, marked{text: m[0]})
		}
	}
	return given, nil
}

func (k answerKey) automatic(text string) []marked {
	if value, ok := answerField(text); ok && !k.accepts(text) {
		text = value
	}
	if given := append(k.withAfterthoughts(append(k.hashed(text), k.boxed(text)...)), k.tagged(text)...); given != nil {
		return given
	}
	return k.unmarked(text)
}

// answerField returns the answer of a reply that is a JSON object.
func answerField(text string) (string, bool) {
	var object struct {
		Answer json.RawMessage
		Final  json.RawMessage `json:"final_answer"`
	}
	_ = json.Unmarshal([]byte(text), &object) // or it has none
	field := object.Final
	if field == nil {
		field = object.Answer
	}
	value := string(field)
	_ = json.Unmarshal(field, &value) // or it is no string
	return value, field != nil
}

// isPlaceholder reports whether text only repeats the prompt's instruction, as \boxed{answer} does.
func (k answerKey) isPlaceholder(text string) bool {
	plain := plainText(text)
	return (placeholder.MatchString(plain) || k.numeric && variable.MatchString(plain)) && !k.accepts(text)
}

// tagged finds the answers in <answer> tags. The last may lack its closing tag, which is often a stop string.
func (k answerKey) tagged(text string) (found []marked) {
	for _, at := range answerTag.FindAllStringSubmatchIndex(text, maxAnswers+1) {
		content, closed := text[at[2]:at[3]], at[5] > at[4]
		if _, inner, again := strings.Cut(content, "<answer>"); again { // the first tag was only spoken of
			content = inner
		}
		isMarkedTwice := strings.Contains(content, "####") || boxOpener.MatchString(content)
		if isMarkedTwice || k.isPlaceholder(content) || !closed && len(strings.Fields(content)) > 2 {
			continue
		}
		for _, m := range k.unmarked(content) {
			found = append(found, marked{m.text, m.rest + text[at[1]:]})
		}
	}
	return found
}

// unmarked finds what follows "the answer is", or else the last number or line.
func (k answerKey) unmarked(text string) (given []marked) {
	if k.accepts(text) {
		return []marked{{text: strings.TrimSpace(text)}}
	}
	for _, s := range k.statements(text) {
		given = append(given, s.marked)
	}
	switch {
	case given != nil || strings.TrimSpace(text) == "":
		return k.withAfterthoughts(given)
	case k.numeric:
		return lastNumber(text)
	}
	// Lines of a word or two are a list of guesses.
	lines := strings.Split(strings.TrimSpace(text), "\n")
	given = []marked{{text: lines[len(lines)-1]}}
	for _, line := range slices.Backward(lines[:len(lines)-1]) {
		if line = strings.TrimSpace(line); line != "" {
			if len(strings.Fields(line)) <= 2 && !strings.HasSuffix(line, ":") {
				given = append(given, marked{text: line})
			}
			break
		}
	}
	return given
}

// hashed finds the answers after ####, which also starts a Markdown heading.
func (k answerKey) hashed(text string) (found []marked) {
	for _, at := range hashesMark.FindAllStringSubmatchIndex(text, maxAnswers+1) {
		line, _, _ := strings.Cut(strings.TrimSpace(text[at[2]:at[3]]), "</answer>")
		isAnswer := len(line) <= len(k.text)+2 || k.accepts(line) || strings.TrimSpace(text[at[1]:]) == ""
		if k.numeric {
			plain := plainText(line)
			numbers := mentionsIn(plain)
			isAnswer = numbers != nil && beforeNumber.MatchString(plain[:numbers[0].start]) &&
				!heading.MatchString(line)
		}
		if isAnswer && !k.isPlaceholder(line) && !boxOpener.MatchString(line) {
			found = append(found, marked{line, text[at[1]:]})
		}
	}
	return found
}

func (k answerKey) boxed(text string) []marked {
	found, unclosed := boxes(text)
	found = slices.DeleteFunc(found, func(m marked) bool { return k.isPlaceholder(m.text) })
	if unclosed != "" { // the reply was cut off in what would have been its last answer
		found = append(found, marked{text: unclosed})
	}
	return found
}

// boxes finds the content of each \boxed{}, up to one that is never closed, which it returns whole.
func boxes(text string) (found []marked, unclosed string) {
	for at := 0; ; {
		opener := boxOpener.FindStringIndex(text[at:])
		if opener == nil {
			return found, ""
		}
		box, start, depth := text[at+opener[0]:], at+opener[1], 1
		for at = start; at < len(text) && depth > 0; at++ {
			switch text[at] {
			case '\\':
				at++
			case '{':
				depth++
			case '}':
				depth--
			}
		}
		if depth > 0 {
			return found, box
		}
		if content := strings.TrimSpace(text[start : at-1]); content != "" {
			found = append(found, marked{content, text[at:]})
		}
	}
}

// withAfterthoughts adds the second guess that follows an answer: "or maybe 19".
func (k answerKey) withAfterthoughts(found []marked) (given []marked) {
	for _, m := range found {
		given = append(given, m)
		rest := m.rest[:min(len(m.rest), 100)]
		at := afterthought.FindStringIndex(rest)
		if at == nil {
			continue
		}
		guess := firstSentence(rest[at[1]:])
		guesses := []marked{{text: guess}}
		if boxOpener.MatchString(guess) {
			continue // it is counted by itself
		} else if k.numeric {
			guesses = statedNumber(guess)
		}
		for _, one := range guesses {
			given = append(given, marked{one.text, m.rest})
		}
	}
	return given
}
