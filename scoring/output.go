package scoring

import (
	"fmt"
	"strings"
)

// excerpt keeps the start and the end of a stream, so that a talkative grader
// costs neither memory nor its verdict.
type excerpt struct {
	half       int
	head, tail []byte
	total      int64
}

func newExcerpt(limit int64) *excerpt {
	if limit <= 0 {
		limit = 1 << 20
	}
	return &excerpt{half: int(max(limit/2, 1024))}
}

func (e *excerpt) Write(p []byte) (int, error) {
	e.total += int64(len(p))
	n := min(len(p), e.half-len(e.head))
	e.head, e.tail = append(e.head, p[:n]...), append(e.tail, p[n:]...)
	if len(e.tail) > 2*e.half {
		e.tail = append(e.tail[:0], e.tail[len(e.tail)-e.half:]...)
	}
	return len(p), nil
}

func (e *excerpt) String() string {
	tail := e.tail[max(0, len(e.tail)-e.half):]
	if cut := e.total - int64(len(e.head)+len(tail)); cut > 0 {
		return fmt.Sprintf("%s\n[%d bytes left out]\n%s", e.head, cut, tail)
	}
	return string(e.head) + string(tail)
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
