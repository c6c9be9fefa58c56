package scoring

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const (
	// clause is the start of one, with the words that may lead into it. So "if I made a mistake" admits none.
	clause = `(?im)(?:^|[.!?,;:—])[\s*_$)\]\\]*` +
		`(?:(?:no|but|so|oh|wait|hmm+|oops|sorry|actually|however|i think)\b[\s,.!]*)*`
	isVerb = `(?:['’]s| is| was| seems| looks| must be)`
	isNot  = `(?:` + isVerb + ` not| (?:is|was)n['’]t| can(?:['’]|no)t be)`
	that   = `(?:that|this|it|(?:that|this|my|the)(?: \pL+)? (?:answer|result)|the above)`
	untrue = `(?:` + isVerb + ` (?:\pL+ly )?(?:wrong|incorrect|false|mistaken|an? (?:mistake|error))\b|` +
		isNot + `(?: (?:quite )?(?:right|correct|it|the answer)\b|[.!]))`
)

var (
	// denial takes back whatever was said last.
	denial = anyPattern(
		`^[\s*_$)\]\\]*?`+untrue,
		clause+that+untrue,
		clause+`i(?:(?: am|['’]m| was) (?:wrong|mistaken)|(?:['’]ve| have)? made an? (?:mistake|error))`,
		clause+`i (?:miscalculated|retract|withdraw|take (?:that|it|this) back)`,
		clause+`(?:(?:scratch|ignore|disregard|forget) (?:that|this|the above|my)|never ?mind|my mistake)`,
		clause+`(?:no,? wait|(?:wait|actually),? no[,.!])`,
	)
	// hesitation marks a change of mind. Without it, a denial may be about something else.
	hesitation = regexp.MustCompile(`(?i)\b(?:no|oh|wait|hmm+|oops|actually)\b`)
	// vagueDenial does not say what is wrong.
	vagueDenial = regexp.MustCompile(`(?i)\b(?:that|this|it)` + untrue)
	earlierTurn = regexp.MustCompile(`(?i)\b(?:previous(?:ly)?|earlier|last (?:reply|response|message))\b`)
	negativeKey = regexp.MustCompile(`^(?:no|false|incorrect|wrong)$`)
	// correction comes before what is to take an answer's place.
	correction = anyPattern(
		clause+`(?:no|wait|oops|sorry|actually|on second thoughts?)[\s,.!]+(?:it|the \pL+)(?:['’]s| is)\s`,
		clause+`(?:it(?:['’]s| is) actually|(?:it|that) should(?: actually)? be|i meant|make that|correction:|no,)\s`,
		clause+`the (?:correct|right|actual) (?:value|result|total|number) is\s`,
	)
	// negation comes before what the answer is said not to be.
	negation = regexp.MustCompile(`(?i)\b(?:answer|it)` + isNot + ` `)
	// nextQuestion is where a base model, with no stop string, goes on to a problem of its own.
	nextQuestion = regexp.MustCompile(`\n[ *#]*(?:Q|Question|Problem)(?: \d+)?\**:`)
	// finalWord marks a statement of the answer that is more than a remark, as "check our answer:" is.
	finalWord = regexp.MustCompile(`(?i)\b(?:final|correct|right|actual|real|true) answer|^answer\W*:|^A:`)
)

// retraction returns the words with which the text after an answer takes it back, or "".
func (k answerKey) retraction(rest string) string {
	if at := nextQuestion.FindStringIndex(rest); at != nil {
		rest = rest[:at[0]]
	}
	if strings.TrimSpace(rest) == "" {
		return ""
	}
	for _, s := range k.statements(rest) {
		if s.direct && !k.restates(s.text) && (finalWord.MatchString(s.lead) || k.numeric &&
			!strings.Contains(s.lead, ":")) {
			return s.lead + s.text
		}
	}
	for _, at := range negation.FindAllStringIndex(rest, maxAnswers) {
		if denied := firstSentence(rest[at[1]:]); k.accepts(denied) {
			return rest[at[0]:at[1]] + denied
		}
	}
	at := denial.FindStringIndex(rest)
	if at == nil || k.deniesAnother(rest[:at[0]], rest[at[0]:at[1]], rest[at[1]:]) {
		at = correction.FindStringIndex(rest)
		if at != nil && !k.isBare(firstSentence(rest[at[1]:])) {
			return "" // as in "It should be noted that 3 are red."
		}
	}
	if at == nil || k.endsWithKey(rest[at[1]:]) {
		return ""
	}
	return strings.TrimLeft(rest[at[0]:], blanks+".,;:!?")
}

// deniesAnother reports whether a denial is about something other than the answer, by the text around it.
func (k answerKey) deniesAnother(before, words, after string) bool {
	switch {
	case k.mentionsAnother(before): // "Could it be 13? No, that is wrong."
		return true
	case hesitation.MatchString(words), k.numeric && k.mentionsAnother(after):
		return false
	case earlierTurn.MatchString(words + firstSentence(after)): // "My previous answer was wrong."
		return true
	}
	// "You might add them, but that is wrong", or "Answer: False. It is false because…"
	return vagueDenial.MatchString(words) &&
		(strings.ContainsFunc(before, unicode.IsLetter) || negativeKey.MatchString(k.text))
}

// isBare reports whether a sentence starts with an answer, or for text is as short as one.
func (k answerKey) isBare(sentence string) bool {
	if k.numeric {
		return directLead.MatchString(sentence)
	}
	return len(strings.Fields(sentence)) <= len(strings.Fields(k.text))+1
}

// restates allows for a number that is rounded, and for text with a word or two around it.
func (k answerKey) restates(given string) bool {
	if !k.numeric {
		return k.accepts(given) || k.isIn(given)
	}
	_, decimals, rounded := strings.Cut(given, ".")
	return k.accepts(given) || rounded && given == k.number.value.FloatString(len(decimals))
}

// isIn reports whether text holds the key, and not as a part of a longer word.
func (k answerKey) isIn(text string) bool {
	words := func(text string) string { return " " + strings.Join(wordOrSymbol.FindAllString(text, -1), " ") + " " }
	return strings.Contains(words(normalText(text)), words(k.text))
}

var wordOrSymbol = regexp.MustCompile(`[\pL\pN]+|\S`)

func (k answerKey) mentionsAnother(text string) bool {
	if !k.numeric {
		return len(strings.Fields(text)) > 2 && !k.isIn(text)
	}
	plain, found := numbersIn(text[max(0, len(text)-numberWindow):])
	return len(found) > 0 && !k.accepts(plain[found[len(found)-1].start:found[len(found)-1].end])
}

// endsWithKey reports whether text comes back to the expected answer in the end.
func (k answerKey) endsWithKey(text string) bool {
	if !k.numeric {
		sentences := fullStop.Split(strings.TrimSpace(text), -1)
		return k.isIn(sentences[len(sentences)-1])
	}
	last := lastNumber(text)
	return last != nil && !slices.ContainsFunc(last, func(m marked) bool { return !k.accepts(m.text) })
}
