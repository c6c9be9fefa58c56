package scoring

import (
	"strings"

	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

// newExcerpt keeps about limit bytes of what a grader prints, and enough for its verdict however low that is.
func newExcerpt(limit int64) *excerpt.Writer {
	if limit <= 0 {
		limit = 1 << 20
	}
	return excerpt.New(2 * int(max(limit/2, 1024)))
}

func lastLine(output string) string {
	output = strings.TrimSpace(output)
	return output[strings.LastIndexByte(output, '\n')+1:]
}

// withNotes adds lines of our own to a grader's output.
func withNotes(output string, notes ...string) string {
	for _, note := range notes {
		if output != "" && !strings.HasSuffix(output, "\n") {
			output += "\n"
		}
		output += "rollfarm: " + note + "\n"
	}
	return output
}
