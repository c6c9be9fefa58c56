package datasets

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// The header is looked for in this many lines at the top.
const headerLines = 50

// csvRows reads CSV and its kin. encoding/csv will not do: it has no bound on a
// row, and either refuses print("x") in a bare cell or lets an open quote swallow the file.
type csvRows struct {
	text      *bufio.Reader
	at        tasks.Position // of the next line
	delimiter byte
	// padded is true when a space follows each delimiter, as people type.
	padded bool
	header []string
	folded []string
}

var (
	separatorHint = regexp.MustCompile(`^(?i)"?sep=([^"\r\n])`)
	// pandas writes its index with no name, and calls it this when it reads the file again.
	unnamedColumn = regexp.MustCompile(`^(Unnamed: \d+)?$`)
)

func openCSV(path string, text *bufio.Reader, known columnSet) (recordReader, error) {
	c := &csvRows{text: text, at: tasks.Position{File: path, Line: 1}}
	head, _ := text.Peek(text.Size()) // reading on reports any error
	offset, line := c.findHeader(head, known)
	_, _ = text.Discard(offset) // it is buffered
	c.at.Line += line
	at := c.at
	header, err := c.readCells()
	if err != nil {
		return nil, err
	}
	c.padded = len(header) > 1 && !slices.ContainsFunc(header[1:], func(s string) bool { return !strings.HasPrefix(s, " ") })
	for _, name := range header {
		if name = strings.Trim(trim(name), `"`); unnamedColumn.MatchString(name) {
			name = ""
		} else if slices.Contains(c.header, name) {
			return nil, at.Errorf("duplicate column %.80q; remove or rename one of the two", name)
		}
		c.header, c.folded = append(c.header, name), append(c.folded, fold(name))
	}
	return c, nil
}

// findHeader chooses the line and the delimiter that give the most known columns or, without any, the most cells.
func (c *csvRows) findHeader(head []byte, known columnSet) (bestOffset, bestLine int) {
	delimiters := []byte(",\t;|")
	if hint := separatorHint.FindSubmatch(head); hint != nil {
		delimiters = hint[1][:1]
	}
	c.delimiter = delimiters[0]
	best, offset := 0, 0
	for line := 0; line < headerLines && offset < len(head); line++ {
		for _, delimiter := range delimiters {
			trial := csvRows{text: bufio.NewReader(bytes.NewReader(head[offset:])), delimiter: delimiter}
			cells, _ := trial.readCells() // a line that cannot be read is no header
			hits, filled := map[string]bool{}, 0
			for _, cell := range cells {
				name := fold(strings.Trim(trim(cell), `"`))
				if filled += min(1, len(name)); known[name] {
					hits[name] = true
				}
			}
			score := filled
			if len(hits) > 0 {
				score = maxColumns + len(hits)
			}
			if score > best {
				best, bestOffset, bestLine, c.delimiter = score, offset, line, delimiter
			}
		}
		length, _, _ := splitLines()(head[offset:], true)
		offset += length
	}
	return bestOffset, bestLine
}

// read returns a byte, with every line ending as LF.
func (c *csvRows) read() (byte, error) {
	b, err := c.text.ReadByte()
	if b == '\r' {
		if b = '\n'; c.follows("\n") {
			_, _ = c.text.Discard(1) // it is buffered
		}
	}
	if b == '\n' {
		c.at.Line++
	}
	return b, err
}

func (c *csvRows) follows(s string) bool {
	next, _ := c.text.Peek(len(s))
	return string(next) == s
}

// readCells reads one row. A quote is special only at the start of a cell.
func (c *csvRows) readCells() (cells []string, err error) {
	const starting, bare, quoted, closed = 0, 1, 2, 3
	at, state := c.at, starting
	var cell []byte
	for size := 0; size <= maxRow; size++ {
		b, err := c.read()
		switch {
		case err != nil && !errors.Is(err, io.EOF):
			return nil, c.at.Errorf("%v", explain(err))
		case err != nil && size == 0:
			return nil, io.EOF
		case err != nil && state == quoted:
			return nil, at.Errorf(`a quote in this row is never closed; close it, and write "" for a quote inside quotes`)
		case state == quoted && b == '"' && c.follows(`"`):
			_, _ = c.text.Discard(1) // it is buffered
			cell = append(cell, b)
		case state == quoted && b == '"':
			state = closed
		case state == quoted:
			cell = append(cell, b)
		case err != nil || b == '\n' || b == c.delimiter:
			if offset := invalidUTF8(cell); offset >= 0 {
				return nil, at.Errorf(`byte 0x%02x is not UTF-8; save the file as UTF-8 ("CSV UTF-8" in Excel)`, cell[offset])
			}
			if cells = append(cells, string(cell)); len(cells) > maxColumns {
				return nil, at.Errorf("the row has more than %d cells; put one task or sample on a line", maxColumns)
			}
			if err != nil || b == '\n' {
				return cells, nil
			}
			if cell, state = cell[:0], starting; c.padded && c.follows(" ") && !c.follows("  ") {
				_, _ = c.text.Discard(1) // it is buffered
			}
		case state == starting && b == '"':
			state = quoted
		case state == closed && b == ' ':
		case state == closed:
			return nil, c.at.Errorf(`text follows a closing quote; put the whole cell in quotes, and write "" for each quote inside`)
		default:
			cell, state = append(cell, b), bare
		}
	}
	return nil, at.Errorf("%v", errRowSize)
}

func (c *csvRows) next() (*record, error) {
	for {
		at := c.at
		cells, err := c.readCells()
		if err != nil {
			return nil, err
		}
		// Files that were joined repeat the header.
		isHeader := slices.EqualFunc(cells, c.header, func(cell, name string) bool { return trim(cell) == name })
		if isHeader || !slices.ContainsFunc(cells, func(s string) bool { return trim(s) != "" }) {
			continue
		}
		r, err := c.record(cells)
		if err != nil {
			return nil, &badRecord{at.Errorf("%v", err)}
		}
		r.at = at
		return r, nil
	}
}

func (c *csvRows) record(cells []string) (*record, error) {
	r := &record{untyped: true, cells: make([]cell, 0, len(c.header))}
	for i := range max(len(cells), len(c.header)) {
		switch named := i < len(c.header) && c.header[i] != ""; {
		case named && i < len(cells):
			r.cells = append(r.cells, cell{name: c.header[i], folded: c.folded[i], value: appendQuoted(nil, cells[i])})
		case named:
			return nil, fmt.Errorf("the row has %d cells, and none for %.80q; give it one for each column of the header", len(cells), c.header[i])
		case i < len(cells) && trim(cells[i]) != "" && len(r.cells) > 0:
			return nil, fmt.Errorf("cell %d (%.40q) is under no column of the header; name the column, or quote text that contains %q", i+1, cells[i], c.delimiter)
		}
	}
	return r, nil
}
