package apierror

import (
	"bytes"
	"cmp"
	"regexp"
)

// maxLine bounds what is held of a stream. A longer line is the model's output, and no error.
const maxLine = 1 << 20

// Stream watches server-sent events, or lines of JSON, as they are written to it. The zero value is ready.
type Stream struct {
	// Error is the first that the stream has reported.
	Error *Error
	// Begun says that an event has come which is more than a greeting.
	Begun bool

	line  []byte
	event string
}

// greeting is an event that Anthropic or OpenAI sends before the model has written anything.
var greeting = regexp.MustCompile(`^(message_start|ping|response\.(created|in_progress|queued))$`)

// Write never fails.
func (s *Stream) Write(piece []byte) (int, error) {
	for part := range bytes.Lines(piece) {
		s.line = append(s.line, part[:min(len(part), maxLine-len(s.line))]...)
		if part[len(part)-1] == '\n' {
			s.read(bytes.TrimSpace(s.line))
			s.line = s.line[:0]
		}
	}
	return len(piece), nil
}

func (s *Stream) read(line []byte) {
	field, value, _ := bytes.Cut(line, []byte(":"))
	value = bytes.TrimSpace(value)
	switch name := string(field); {
	case s.Error != nil:
	case len(line) == 0:
		s.event = ""
	case name == "event":
		s.event = string(value)
	case name == "error", name == "data" && s.event == "error": // the first is llama.cpp's
		s.Begun, s.Error = true, cmp.Or(fromJSON(value), describe(value), &Error{Message: "an error event"})
	case name == "data":
		s.readData(value)
	case line[0] == '{':
		s.readData(line)
	}
}

func (s *Stream) readData(data []byte) {
	s.Begun = s.Begun || !greeting.MatchString(s.event)
	// Nearly every event is a token, which is not worth parsing.
	for _, hint := range []string{"error", "abort", "failed", "insufficient"} {
		if bytes.Contains(data, []byte(hint)) {
			s.Error = fromJSON(data)
			return
		}
	}
}
