package datasets

import (
	"bufio"
	"hash/maphash"
	"io"
	"slices"
	"strings"
)

type jsonShape int

const (
	shapeLines    jsonShape = iota // an object to a line
	shapeSequence                  // objects one after another, over several lines each
	shapeList                      // [row, ...]
	shapeWrapped                   // {"data": [row, ...]}
	shapeKeyed                     // {"id": row, ...}
)

// jsonRows reads every shape but shapeLines.
type jsonRows struct {
	*jsonScanner
	shape   jsonShape
	member  string // that holds the rows of shapeWrapped
	started bool

	// repeats has the hashes of shapeKeyed's keys that come twice, and the line of the first once it is read.
	repeats map[uint64]int
	seed    maphash.Seed
}

var (
	// rowLists are what a list of rows is called when other lists lie beside it.
	rowLists = []string{"data", "rows", "records", "items", "tasks", "problems", "instances", "examples", "samples", "predictions"}
	// looseColumns may describe a whole dataset as well as one row.
	looseColumns = []string{"id", "name", "description", "metadata", "version"}
)

// openJSON finds the shape of a text, which rewind gives from its start.
func openJSON(path string, rewind func() (*bufio.Reader, error), known columnSet) (recordReader, error) {
	text, err := rewind()
	if err != nil {
		return nil, err
	}
	j := &jsonRows{jsonScanner: newJSONScanner(path, text), shape: shapeList, seed: maphash.MakeSeed()}
	if j.peek() == '{' {
		j.probe(known)
	}
	if j.err != nil {
		return nil, j.err
	}
	if text, err = rewind(); err != nil {
		return nil, err
	}
	if j.shape == shapeLines {
		return newJSONLines(path, text), nil
	}
	j.jsonScanner = newJSONScanner(path, text)
	switch j.shape {
	case shapeKeyed:
		j.expect('{')
	case shapeWrapped:
		j.expect('{')
		for first := true; j.more('}', first) && j.name() != j.member; first = false {
			j.skipMember()
		}
		fallthrough
	case shapeList:
		j.expect('[')
	}
	return j, j.err
}

// probe tells, from the first object, whether it is a row or holds the rows.
func (j *jsonRows) probe(known columnSet) {
	var lists []string
	var hashes []uint64
	start, isRow, allObjects := j.at, false, true
	j.expect('{')
	for first := true; j.more('}', first); first = false {
		name, kind := j.name(), j.peek()
		isRows := j.skipMember()
		if isRows && len(lists) < maxColumns {
			lists = append(lists, name)
		}
		if allObjects = allObjects && kind == '{'; allObjects {
			hashes = append(hashes, maphash.String(j.seed, name))
		}
		if len(hashes) > maxRows {
			j.fail("%v", errRows)
		}
		isSplit := isRows && name == "test"
		if column := fold(name); kind != '{' && !isSplit && known[column] && !slices.Contains(looseColumns, column) {
			isRow = true
		}
	}
	if j.shape = shapeLines; j.at.Line > start.Line {
		j.shape = shapeSequence
	}
	if j.peek() != 0 || j.err != nil || isRow {
		return
	}
	named := slices.DeleteFunc(slices.Clone(lists), func(name string) bool { return !slices.Contains(rowLists, fold(name)) })
	if len(named) > 0 {
		lists = named
	}
	switch {
	case len(lists) > 1:
		j.at = start
		j.fail("it holds several lists of rows (%.200s); save the one that you want as a file of its own", strings.Join(lists, ", "))
	case len(lists) == 1:
		j.shape, j.member = shapeWrapped, lists[0]
	case allObjects:
		j.shape, j.repeats = shapeKeyed, map[uint64]int{}
		slices.Sort(hashes)
		for i := 1; i < len(hashes); i++ {
			if hashes[i] == hashes[i-1] {
				j.repeats[hashes[i]] = 0
			}
		}
	}
}

// skipMember passes over a value, and reports whether it is a list of objects.
func (j *jsonRows) skipMember() (isRows bool) {
	if j.peek() != '[' {
		j.value(false)
		return false
	}
	j.expect('[')
	for first := true; j.more(']', first); first = false {
		isRows = isRows || j.peek() == '{'
		j.value(false)
	}
	return isRows
}

func (j *jsonRows) next() (*record, error) {
	first := !j.started
	j.started = true
	var key string
	switch {
	case j.shape == shapeSequence && j.peek() != 0:
	case j.shape == shapeKeyed && j.more('}', first):
		key = j.name()
	case (j.shape == shapeList || j.shape == shapeWrapped) && j.more(']', first):
	default:
		if j.shape == shapeList && j.peek() != 0 {
			j.fail("more follows the list of rows; write one list, or one JSON object to a line")
		}
		if j.err != nil {
			return nil, j.err
		}
		return nil, io.EOF
	}
	j.peek()
	at := j.at
	text := j.value(true)
	if j.err != nil {
		return nil, j.err
	}
	hash := maphash.String(j.seed, key)
	if line, repeated := j.repeats[hash]; line > 0 {
		return nil, &badRecord{at.Errorf("duplicate key %.80q, first used on line %d; remove one of the two", key, line)}
	} else if repeated {
		j.repeats[hash] = at.Line
	}
	r, err := parseRow(at, text)
	if err != nil {
		return nil, &badRecord{err}
	}
	r.key = trim(key)
	return r, nil
}
