package datasets

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

const maxLine = 64 << 20

// jsonLines reads one JSON object to a line.
type jsonLines struct {
	at      tasks.Position
	lines   *bufio.Scanner
	started bool // a row has been read
}

func newJSONLines(path string, r io.Reader) (*jsonLines, error) {
	unpacked, err := inflate(r)
	if err != nil {
		return nil, err
	}
	if _, err := unpacked.Peek(1); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	lines := bufio.NewScanner(toUTF8(unpacked))
	lines.Buffer(make([]byte, 64<<10), maxLine)
	lines.Split(splitLines())
	return &jsonLines{at: tasks.Position{File: path}, lines: lines}, nil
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
		line := bytes.TrimPrefix(j.lines.Bytes(), []byte("\uFEFF"))
		trimmed := bytes.TrimSpace(line)
		if len(trimmed) == 0 {
			continue
		}
		r, err := j.parse(line)
		switch {
		case err == nil:
			j.started = true
			return r, nil
		case j.lines.Err() != nil: // which is why the line is cut
			return nil, j.at.Errorf("%v", explain(j.lines.Err()))
		case !j.started && (trimmed[0] != '{' || len(trimmed) == 1):
			return nil, j.at.Errorf("this is not JSON Lines; write one JSON object to a line, compressed with gzip or not at all")
		}
		return nil, &badRecord{err}
	}
	if err := j.lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, j.at.Errorf("the line is longer than %d MiB; write one JSON object to a line, and shorten this one", maxLine>>20)
	} else if err != nil {
		return nil, j.at.Errorf("%v", explain(err))
	}
	return nil, io.EOF
}

// stringOrNonNumber finds NaN and the infinities, which Python writes, outside strings.
var stringOrNonNumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`)

func (j *jsonLines) parse(line []byte) (*record, error) {
	at := j.at
	if !utf8.Valid(line) {
		for len(line) > 0 {
			at.Column++
			r, size := utf8.DecodeRune(line)
			if r == utf8.RuneError && size == 1 {
				break
			}
			line = line[size:]
		}
		return nil, at.Errorf("byte 0x%02x is not UTF-8; save the file as UTF-8", line[0])
	}
	if !json.Valid(line) {
		line = stringOrNonNumber.ReplaceAllFunc(line, func(match []byte) []byte {
			if match[0] == '"' {
				return match
			}
			return []byte("null")
		})
		var syntax *json.SyntaxError
		if errors.As(json.Unmarshal(line, new(json.RawMessage)), &syntax) {
			at.Column = utf8.RuneCount(line[:min(int(syntax.Offset), len(line))])
			return nil, at.Errorf("not valid JSON: %v; write one whole JSON object to a line", syntax)
		}
	}
	r := &record{at: at, columns: map[string]json.RawMessage{}}
	tokens := json.NewDecoder(bytes.NewReader(line))
	if open, _ := tokens.Token(); open != json.Delim('{') {
		return nil, at.Errorf(`the line is not a JSON object; write each row like {"task_id": ...}`)
	}
	for tokens.More() {
		var raw json.RawMessage
		key, err := tokens.Token()
		if err = errors.Join(err, tokens.Decode(&raw)); err != nil {
			return nil, at.Errorf("not valid JSON: %v; write one whole JSON object to a line", err)
		}
		name, _ := key.(string)
		if _, repeated := r.columns[name]; repeated {
			r.fail(name, "duplicate key; remove one of the two")
		}
		r.columns[name] = raw
	}
	return r, r.err
}
