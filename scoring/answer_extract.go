package scoring

import (
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strings"
)

// marked is an answer that a reply points out, and where it ends.
type marked struct {
	text string
	end  int
}

var (
	hashesMark = regexp.MustCompile(`####+[ \t]*(?:\r?\n)?([^\n#]*)`)
	answerTag  = regexp.MustCompile(`(?s)<answer>(.*?)</answer>`)
	answerWord = regexp.MustCompile(`(?m)(?:(?i:\banswer)[*_]*(?: is\b[*_]*:?|[ \t]*:)|^A:)[\s*_]*`)
	boxOpener  = regexp.MustCompile(`\\(?:boxed|fbox)\s*\{`)
	heading    = regexp.MustCompile(`^\**\d+[.):] +\**\pL`)
	fullStop   = regexp.MustCompile(`[.!?]\s|\n`)
	// listGap is what stands between the numbers of a list or a range.
	listGap      = regexp.MustCompile(`^[\s,;/|&?()-]*(?:and|to)?[\s(]*$`)
	afterthought = regexp.MustCompile(`^[^\pL\pN]*(?i:or|maybe|perhaps|possibly|alternatively)\b`)
	// inFormula is what makes a number part of something else, such as 2^{10} or \sqrt{2}.
	inFormula = regexp.MustCompile(`(?:\^[{(]?|sqrt[{(]|√|\bnot )$`)
	unitPower = regexp.MustCompile(`\b([a-z]{0,2}m|ft|in|s|units?)\^\{?[23]\}?`)
)

// extract returns every answer that text gives by a method, or by a pattern.
func (k answerKey) extract(method, text string) ([]string, error) {
	switch method {
	case "hashes":
		return k.withAfterthoughts(text, k.hashed(text)), nil
	case "boxed":
		return k.withAfterthoughts(text, boxed(text)), nil
	case "last_number":
		return lastNumber(text), nil
	case "", "auto":
		return k.automatic(text), nil
	}
	pattern, err := regexp.Compile(method)
	if err != nil {
		return nil, &TaskError{Reason: fmt.Sprintf("extract is no regular expression: %v", err)}
	}
	var given []string
	for _, m := range pattern.FindAllStringSubmatch(text, maxAnswers+1) {
		if first := slices.IndexFunc(m[1:], func(group string) bool { return group != "" }); first >= 0 {
			given = append(given, m[1+first])
		} else if len(m) == 1 && m[0] != "" {
			given = append(given, m[0])
		}
	}
	return given, nil
}

func (k answerKey) automatic(text string) []string {
	given := k.withAfterthoughts(text, append(k.hashed(text), boxed(text)...))
	for _, m := range answerTag.FindAllStringSubmatch(text, maxAnswers+1) {
		if !strings.Contains(m[1], "####") && !boxOpener.MatchString(m[1]) {
			given = append(given, k.unmarked(m[1])...)
		}
	}
	if given == nil {
		return k.unmarked(text)
	}
	return given
}

// unmarked finds what follows "the answer is", or else the last number or line.
func (k answerKey) unmarked(text string) (given []string) {
	if k.accepts(text) {
		return []string{strings.TrimSpace(text)}
	}
	for _, at := range answerWord.FindAllStringIndex(text, maxAnswers+1) {
		rest := text[at[1]:min(len(text), at[1]+1000)]
		line, _, _ := strings.Cut(rest, "\n")
		sentence := fullStop.Split(rest, 2)[0]
		switch {
		case k.numeric && fullStop.MatchString(strings.TrimSpace(line)) && strings.HasPrefix(text[at[0]:], "A:"):
			continue // it opens the whole working
		case k.numeric:
			given = append(given, statedNumber(sentence)...)
		case k.accepts(line): // St. Louis
			sentence = line
			fallthrough
		default:
			given = append(given, sentence)
		}
		given = append(given, k.afterthought(rest[len(sentence):])...)
	}
	switch {
	case given != nil || strings.TrimSpace(text) == "":
		return given
	case k.numeric:
		return lastNumber(text)
	}
	// Lines of a word or two are a list of guesses.
	lines := strings.Split(strings.TrimSpace(text), "\n")
	given = lines[len(lines)-1:]
	for _, line := range slices.Backward(lines[:len(lines)-1]) {
		if line = strings.TrimSpace(line); line != "" {
			if len(strings.Fields(line)) <= 2 && !strings.HasSuffix(line, ":") {
				given = append(given, line)
			}
			break
		}
	}
	return given
}

// hashed finds the answers after ####, which also starts a Markdown heading.
func (k answerKey) hashed(text string) (found []marked) {
	for _, at := range hashesMark.FindAllStringSubmatchIndex(text, maxAnswers+1) {
		rest := strings.TrimSpace(text[at[2]:at[3]])
		rest, _, _ = strings.Cut(rest, "</answer>")
		isAnswer := len(rest) <= len(k.text)+2 || k.accepts(rest) || strings.TrimSpace(text[at[1]:]) == ""
		if k.numeric {
			plain := plainText(rest)
			first := numberForm.FindStringIndex(plain)
			isAnswer = first != nil && beforeNumber.MatchString(plain[:first[0]]) && !heading.MatchString(rest)
		}
		if isAnswer && rest != "" && !boxOpener.MatchString(rest) {
			found = append(found, marked{rest, at[1]})
		}
	}
	return found
}

// boxed finds the content of each \boxed{}. One that is never closed is no answer, nor is what follows it.
func boxed(text string) (found []marked) {
	for at := 0; len(found) <= maxAnswers; {
		opener := boxOpener.FindStringIndex(text[at:])
		if opener == nil {
			break
		}
		start, depth := at+opener[1], 1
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
			break
		}
		// An empty one repeats the prompt's instruction.
		if content := strings.TrimSpace(text[start : at-1]); content != "" {
			found = append(found, marked{content, at})
		}
	}
	return found
}

func (k answerKey) withAfterthoughts(text string, found []marked) (given []string) {
	for _, m := range found {
		given = append(append(given, m.text), k.afterthought(text[m.end:])...)
	}
	return given
}

// afterthought returns the second guess in what follows an answer: "or maybe 19".
func (k answerKey) afterthought(rest string) []string {
	rest = rest[:min(len(rest), 100)]
	at := afterthought.FindStringIndex(rest)
	if at == nil {
		return nil
	}
	rest = fullStop.Split(rest[at[1]:], 2)[0]
	switch {
	case boxOpener.MatchString(rest):
		return nil // it is counted by itself
	case k.numeric:
		return statedNumber(rest)
	}
	return []string{rest}
}

func numbersIn(text string) (string, []mention) {
	text = unitPower.ReplaceAllString(plainText(text), "$1")
	return text, mentionsIn(text)
}

// statedNumber returns the number that a sentence starts with or works out, and any offered beside it.
func statedNumber(sentence string) []string {
	text, found := numbersIn(sentence)
	if len(found) == 0 {
		return nil
	}
	chosen := 0
	if equals := strings.LastIndexByte(text, '='); equals >= 0 {
		chosen = max(0, slices.IndexFunc(found, func(m mention) bool { return m.start > equals }))
	}
	return withRivals(text, found, chosen)
}

func lastNumber(text string) []string {
	text, found := numbersIn(text[max(0, len(text)-numberWindow):])
	if len(found) == 0 {
		return nil
	}
	return withRivals(text, found, len(found)-1)
}

// withRivals returns one number, and the nearest different ones if they are offered as alternatives to it.
func withRivals(text string, found []mention, chosen int) []string {
	m := found[chosen]
	given := []string{text[m.start:m.end]}
	if before, after := text[max(0, m.start-8):m.start], text[m.end:]; inFormula.MatchString(before) {
		given[0] = before + given[0]
	} else if strings.HasPrefix(after, "^") || strings.HasPrefix(after, `\sqrt`) || strings.HasPrefix(after, `\pi`) || strings.HasPrefix(after, "π") {
		given[0] += `\…`
	}
	for _, step := range []int{-1, 1} {
		for i := chosen + step; i >= 0 && i < len(found); i += step {
			gap := text[found[min(i, i-step)].end:found[max(i, i-step)].start]
			if !listGap.MatchString(gap) && (len(gap) > 40 || !doubt.MatchString(gap)) {
				break
			}
			if other := found[i]; m.value == nil || other.value == nil || !m.equals(other.quantity, new(big.Rat)) {
				given = append(given, text[other.start:other.end])
				break
			}
		}
	}
	return given
}
