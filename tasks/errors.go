package tasks

import (
	"fmt"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Position is a place in the user's input. Parts that are unknown are zero.
type Position struct {
	File   string `json:"file"`
	Line   int    `json:"line,omitempty"`
	Column int    `json:"column,omitempty"`
	// Key is a path such as tasks[0].score.run.
	Key string `json:"key,omitempty"`
}

// String reads "file:line:col: key".
func (p Position) String() string {
	s := p.File
	if p.Line > 0 {
		s += fmt.Sprintf(":%d:%d", p.Line, max(p.Column, 1))
	}
	if p.Key != "" {
		s += ": " + p.Key
	}
	return s
}

// Errorf returns an *InputError at p. Word it "what is wrong; what to do".
func (p Position) Errorf(format string, args ...any) error {
	return &InputError{Position: p, Message: fmt.Sprintf(format, args...)}
}

// InputError is a fault in a job file, or in a file that it names, which the
// user can mend. Several come joined with errors.Join, one to a line.
type InputError struct {
	Position
	Message string `json:"message"`
}

func (e *InputError) Error() string { return e.String() + ": " + e.Message }

// Nearest returns the choice that word is most likely a slip for, or "".
func Nearest(word string, choices []string) string {
	if len(word) > 256 {
		return ""
	}
	word = strings.ToLower(word)
	best, bestDistance := "", max(2, len(word)/3)+1
	for _, choice := range choices {
		lower := strings.ToLower(choice)
		distance := levenshtein.ComputeDistance(word, lower)
		if min(len(word), len(lower)) >= 3 && (strings.HasPrefix(lower, word) || strings.HasPrefix(word, lower)) {
			distance = min(distance, 2)
		}
		if distance < bestDistance && distance < len(word) {
			best, bestDistance = choice, distance
		}
	}
	return best
}

// Advise says what to write in place of word, which is none of the choices.
func Advise(word string, choices []string) string {
	if nearest := Nearest(word, choices); nearest != "" {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "use one of: " + strings.Join(choices, ", ")
}
