package datasets

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

// jsonLines reads one JSON object to a line.
type jsonLines struct {
	at    tasks.Position
	lines *bufio.Scanner
}

func newJSONLines(path string, text io.Reader) *jsonLines {
	lines := bufio.NewScanner(text)
	lines.Buffer(make([]byte, 64<<10), maxRow)
	lines.Split(splitLines())
	return &jsonLines{at: tasks.Position{File: path}, lines: lines}
}

// splitLines ends a line at LF, CRLF or CR, and looks at each byte once.
func splitLines() bufio.SplitFunc {
	searched := 0
	return func(data []byte, atEOF bool) (int, []byte, error) {
		i := bytes.IndexAny(data[searched:], "\r\n")
		end := searched + i
		switch {
		case i < 0 && atEOF && len(data) > 0:
			searched = 0
			return len(data), data, nil
		case i < 0:
			searched = len(data)
			return 0, nil, nil
		case data[end] == '\r' && end+1 == len(data) && !atEOF:
			searched = end
			return 0, nil, nil
		}
		searched = 0
		if bytes.HasPrefix(data[end:], []byte("\r\n")) {
			return end + 2, data[:end], nil
		}
		return end + 1, data[:end], nil
	}
}

func (j *jsonLines) next() (*record, error) {
	for j.at.Line++; j.lines.Scan(); j.at.Line++ {
		// Files that were joined keep their byte order marks.
		line := bytes.TrimRightFunc(bytes.TrimPrefix(j.lines.Bytes(), []byte("\uFEFF")), isBlank)
		if len(line) == 0 {
			continue
		}
		r, err := parseRow(j.at, line)
		switch {
		case err == nil:
			return r, nil
		case j.lines.Err() != nil: // which is why the line is cut
			return nil, j.at.Errorf("%v", explain(j.lines.Err()))
		}
		return nil, &badRecord{err}
	}
	if err := j.lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, j.at.Errorf("%v", errRowSize)
	} else if err != nil {
		return nil, j.at.Errorf("%v", explain(err))
	}
	return nil, io.EOF
}

// parseRow reads a JSON object that starts at a position. The record shares text's memory.
func parseRow(at tasks.Position, text []byte) (*record, error) {
	if offset, err := checkJSON(text); err != nil {
		return nil, advance(at, text[:offset]).Errorf("%v", err)
	}
	if text = bytes.TrimSpace(text); text[0] != '{' {
		return nil, at.Errorf(`%.40s is not a JSON object; write each row like {"task_id": ...}`, text)
	}
	r := &record{at: at, cells: make([]cell, 0, 4)}
	r.addMembers(text)
	return r, r.err
}

// advance returns the position after text.
func advance(at tasks.Position, text []byte) tasks.Position {
	if last := bytes.LastIndexByte(text, '\n'); last >= 0 {
		at.Line, at.Column = at.Line+bytes.Count(text, []byte("\n")), 1
		text = text[last+1:]
	}
	at.Column = max(at.Column, 1) + utf8.RuneCount(text)
	return at
}
