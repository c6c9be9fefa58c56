package scoring

import (
	"math/big"
	"regexp"
	"slices"
	"strings"
)

// statement is an answer that follows "the answer is" or the like.
type statement struct {
	marked
	// lead is the sentence up to the answer.
	lead string
	// direct says that no other words come between the two.
	direct bool
}

var (
	answerWord = regexp.MustCompile(`(?m)(?:(?i:\b(?:\pL+ )?answer)[*_]*` +
		`(?: (?:is|should be|must be)\b[*_]*:?|[ \t]*:)|^A:)[ \t*_]*(?:\s*\n\s*- )?[\s*_]*`)
	// remark is what is said about an answer without giving it: "the answer is consistent with the 3 checks".
	remark = regexp.MustCompile(`^(?:\pL+ly |also |the )?` +
		`(?:(?:not|correct|right|wrong|incorrect|valid|reasonable|verified|confirmed)\b` +
		`|\pL{4,} (?:with|by|on|from|in|as|for|because|since|if|when|across|after)\b)`)
	directLead = regexp.MustCompile(`^(?:[^\pL\d]|\\[a-z]+|\b(?:\pL|actually|really|about|approximately|therefore` +
		`|thus|then|negative|minus)\b)*\d`)
	// conclusion comes between the working and its result.
	conclusion = regexp.MustCompile(`(?i)[,;] (?:and )?so\b|\b(?:therefore|thus|hence)\b`)
	// justification comes between a result and its working.
	justification = regexp.MustCompile(`^[,;]? *(?:because|since|then|as)\b`)
	// numberless is an answer that has no digit, and so is none of the numbers before it.
	numberless = regexp.MustCompile(`^\W*?(?:[π∞√]|\\(?:pi|infty|sqrt|frac|emptyset)\b|(?:pi|infinite|infinity` +
		`|undefined|unknown|impossible)\b)`)
	// fullStop spares a factorial, and LaTeX's \!.
	fullStop = regexp.MustCompile(`[.?]\s|([^\d\\])!\s|\n`)
	// listGap is what stands between the numbers of a list or a range.
	listGap   = regexp.MustCompile(`^[\s,;/|&?()-]*(?:and|to)?[\s(]*$`)
	unitPower = regexp.MustCompile(`(\b|\d)([a-z]{0,2}m|ft|in|s|units?)(?:\^\{?[23]\}?|[²³])`)
)

func firstSentence(text string) string {
	text = text[:min(len(text), 1000)]
	if at := fullStop.FindStringSubmatchIndex(text); at != nil {
		return text[:max(at[0], at[3])]
	}
	return text
}

// statements finds what follows each "the answer is", "Answer:" and "A:".
func (k answerKey) statements(text string) (found []statement) {
	text = withoutExclamations(text)
	for _, at := range answerWord.FindAllStringIndex(text, maxAnswers+1) {
		lead, rest := text[at[0]:at[1]], text[at[1]:]
		line, _, _ := strings.Cut(rest[:min(len(rest), 1000)], "\n")
		sentence := firstSentence(rest)
		given := []marked{{text: sentence}}
		switch {
		case !k.numeric && k.accepts(line): // St. Louis
			sentence, given = line, []marked{{text: line}}
		case k.isPlaceholder(sentence), remark.MatchString(sentence) && !k.accepts(sentence) &&
			!strings.Contains(lead, ":"):
			continue
		case !k.numeric:
		case lead[0] == 'A' && lead[1] == ':' && fullStop.MatchString(strings.TrimSpace(line)):
			continue // it opens the whole working
		case !numberless.MatchString(sentence) || strings.Contains(sentence, "="):
			given = statedNumber(sentence)
		}
		direct := !k.numeric || directLead.MatchString(sentence) || numberless.MatchString(sentence)
		for _, one := range given {
			found = append(found, statement{marked{one.text, one.rest + rest[len(sentence):]}, lead, direct})
		}
	}
	return found
}

func numbersIn(text string) (string, []mention) {
	text = unitPower.ReplaceAllString(plainText(text), "$1$2")
	return text, mentionsIn(text)
}

// statedNumber returns the number that a sentence starts with or works out, and any offered beside it.
func statedNumber(sentence string) []marked {
	text, found := numbersIn(sentence)
	if len(found) == 0 {
		return nil
	}
	result, direct := strings.LastIndexByte(text, '='), directLead.MatchString(sentence)
	if direct && justification.MatchString(text[found[0].end:]) {
		result = -1
	} else if all := conclusion.FindAllStringIndex(text, -1); all != nil && !direct {
		result = max(result, all[len(all)-1][0])
	}
	return withRivals(text, found, max(0, slices.IndexFunc(found, func(m mention) bool { return m.start > result })))
}

func lastNumber(text string) []marked {
	text, found := numbersIn(withoutExclamations(text[max(0, len(text)-numberWindow):]))
	if len(found) == 0 {
		return nil
	}
	return withRivals(text, found, len(found)-1)
}

// withRivals returns one number, and the nearest different ones if they are offered as alternatives to it.
func withRivals(text string, found []mention, chosen int) []marked {
	m := found[chosen]
	if inFormula(text, m) {
		around := text[max(0, m.start-16):min(len(text), m.end+16)]
		return []marked{{text: "…" + strings.ToValidUTF8(around, "") + "…"}}
	}
	given := []marked{{text[m.start:m.end], text[m.end:]}}
	for _, step := range []int{-1, 1} {
		for i := chosen + step; i >= 0 && i < len(found); i += step {
			gap := text[found[min(i, i-step)].end:found[max(i, i-step)].start]
			if !listGap.MatchString(gap) && (len(gap) > 40 || !doubt.MatchString(gap)) {
				break
			}
			if other := found[i]; m.value == nil || other.value == nil || !m.equals(other.quantity, new(big.Rat)) {
				given = append(given, marked{text: text[other.start:other.end]})
				break
			}
		}
	}
	return given
}
