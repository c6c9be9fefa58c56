package datasets

import (
	"bufio"
	"errors"
	"io"

	"github.com/rollfarm/rollfarm/tasks"
)

// jsonScanner walks the outer levels of a JSON text of any size, and knows its
// line, which encoding/json's Decoder does not. It stops at the first fault.
type jsonScanner struct {
	text   *bufio.Reader
	at     tasks.Position // of the next byte
	buffer []byte
	err    error
}

func newJSONScanner(path string, text *bufio.Reader) *jsonScanner {
	return &jsonScanner{text: text, at: tasks.Position{File: path, Line: 1, Column: 1}}
}

func (s *jsonScanner) fail(format string, args ...any) {
	if s.err == nil {
		s.err = s.at.Errorf(format, args...)
	}
}

func (s *jsonScanner) read() (b byte, ok bool) {
	b, err := s.text.ReadByte()
	if err != nil && !errors.Is(err, io.EOF) {
		s.fail("%v", explain(err))
	}
	return b, err == nil && s.err == nil
}

func (s *jsonScanner) count(b byte) {
	if b == '\n' {
		s.at.Line, s.at.Column = s.at.Line+1, 1
	} else if b&0xc0 != 0x80 {
		s.at.Column++
	}
}

// peek returns the next byte that is not a space, or 0 at the end.
func (s *jsonScanner) peek() byte {
	for {
		b, ok := s.read()
		if !ok {
			return 0
		} else if b != ' ' && b != '\t' && b != '\r' && b != '\n' {
			_ = s.text.UnreadByte() // it was just read
			return max(b, 1)
		}
		s.count(b)
	}
}

func (s *jsonScanner) expect(want byte) {
	if got := s.peek(); got == 0 {
		s.fail("not valid JSON: it ends too soon; get a whole copy")
	} else if got != want {
		s.fail("not valid JSON: found %q where %q belongs; check the quotes, commas and brackets", got, want)
	} else {
		s.read()
		s.count(want)
	}
}

// more moves to the next item of a list or an object, or past its end. It allows a last comma.
func (s *jsonScanner) more(end byte, first bool) bool {
	if !first && s.peek() != end {
		s.expect(',')
	}
	if s.peek() == end {
		s.expect(end)
		return false
	}
	return s.err == nil
}

// name reads a key and its colon.
func (s *jsonScanner) name() string {
	if s.peek() != '"' {
		s.expect('"')
	}
	quoted := s.value(true)
	if _, err := checkJSON(quoted); err != nil {
		s.fail("%v", err)
	}
	if s.expect(':'); s.err != nil {
		return ""
	}
	return unquote(quoted)
}

// value passes over a value. What it keeps is unchecked, and lasts until the next call.
func (s *jsonScanner) value(keep bool) []byte {
	s.peek()
	s.buffer = s.buffer[:0]
	depth, size, inString, escaped := 0, 0, false, false
	for {
		b, ok := s.read()
		switch {
		case !ok:
			s.fail("not valid JSON: it ends too soon; get a whole copy")
		case inString && b == '\n':
			s.fail(`not valid JSON: the line ends inside a string; close its quotes, or write \n`)
		case inString:
			inString, escaped = escaped || b != '"', !escaped && b == '\\'
		case b == '"':
			inString = true
		case b == '[' || b == '{':
			if depth++; depth > maxNesting {
				s.fail("%v", errNesting)
			}
		case depth == 0 && (b == ',' || b == ']' || b == '}' || b <= ' '):
			if _ = s.text.UnreadByte(); size == 0 {
				s.fail("not valid JSON: found %q where a value belongs; check the commas", b)
			}
			return s.buffer
		case b == ']' || b == '}':
			depth--
		}
		if size++; size > maxRow {
			s.fail("%v", errRowSize)
		}
		if s.err != nil {
			return nil
		}
		if s.count(b); keep {
			s.buffer = append(s.buffer, b)
		}
		if depth == 0 && !inString && (b == '"' || b == ']' || b == '}') {
			return s.buffer
		}
	}
}
