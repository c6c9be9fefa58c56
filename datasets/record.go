package datasets

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/tasks"
)

// record is a row of any container. Its readers take columns out of it, and keep the first fault in err.
type record struct {
	at    tasks.Position
	cells []cell
	// key is the row's name in an object that is keyed by id.
	key string
	// untyped is true in CSV, where every cell is text and an empty one stands for null.
	untyped bool
	err     error
	// sentSize is the size of a row that came from elsewhere, which bounds its lists. It is 0 for a file's.
	sentSize int

	parent *record // of a record that is a cell's value
}

type cell struct {
	name, folded string
	value        json.RawMessage
	taken        bool
}

// fold gives the spelling by which columns are found: "Task ID" is task_id.
func fold(name string) string {
	if !strings.ContainsFunc(name, func(r rune) bool { return (r < 'a' || r > 'z') && r != '_' }) {
		return name
	}
	words := strings.FieldsFunc(name, func(r rune) bool { return isBlank(r) || r == '-' })
	return strings.ToLower(strings.Join(words, "_"))
}

// isBlank includes what is invisible in a spreadsheet.
func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' || r == '\u200B' }

func trim(s string) string { return strings.TrimFunc(s, isBlank) }

func (r *record) add(name string, value json.RawMessage) {
	r.cells = append(r.cells, cell{name: trim(name), folded: fold(name), value: value})
}

// addMembers adds those of a JSON object.
func (r *record) addMembers(object json.RawMessage) {
	seen := map[string]bool{}
	for name, value := range members(object) {
		if seen[trim(name)] {
			r.fail(name, "duplicate key; remove one of the two")
		}
		if seen[trim(name)] = true; len(seen) > maxColumns {
			r.fail("", "the row has more than %d columns; put one task or sample in a row", maxColumns)
			return
		}
		r.add(name, value)
	}
}

func (r *record) fail(column, format string, args ...any) {
	if r.parent != nil {
		r.parent.fail(r.key+"."+column, format, args...)
	} else if r.err == nil {
		at := r.at
		at.Key = fmt.Sprintf("%.80s", column)
		r.err = at.Errorf(format, args...)
	}
}

func (r *record) names() (names []string) {
	for _, c := range r.cells {
		names = append(names, c.name)
	}
	return names
}

func (r *record) find(column string) (found *cell) {
	folded := fold(column)
	for i := range r.cells {
		if c := &r.cells[i]; c.folded == folded && found == nil {
			found = c
		} else if c.folded == folded {
			r.fail(column, "both %q and %q could be this column; remove or rename one", found.name, c.name)
		}
	}
	return found
}

// first returns the first of the columns that the row has, null or not, or else "".
func (r *record) first(columns ...string) string {
	for _, column := range columns {
		if r.find(column) != nil {
			return column
		}
	}
	return ""
}

// has reports whether the column is there and not null.
func (r *record) has(column string) bool {
	c := r.find(column)
	return c != nil && c.value[0] != 'n' && (!r.untyped || len(c.value) > len(`""`))
}

// take returns a column's value, or nil if it is absent or null, and keeps it out of the metadata.
func (r *record) take(column string) json.RawMessage {
	c := r.find(column)
	if c == nil {
		return nil
	}
	if c.taken = true; !r.has(column) {
		return nil
	}
	return c.value
}

func (r *record) drop(columns ...string) {
	for _, column := range columns {
		r.take(column)
	}
}

func (r *record) missing(column string) {
	advice := "add it (the row has " + strings.Join(r.names(), ", ") + ")"
	if nearest := tasks.Nearest(column, r.names()); nearest != "" {
		advice = fmt.Sprintf("is it the one called %q?", nearest)
	}
	r.fail(column, "the row has no such column; %.300s", advice)
}

// text takes a column that the row must have.
func (r *record) text(column string) string {
	if r.find(column) == nil {
		r.missing(column)
	} else if !r.untyped && !r.has(column) {
		r.fail(column, "expected text, found null; write it as a string")
	}
	return r.optional(column)
}

// optional takes a column of text, which is "" if it is absent or null.
func (r *record) optional(column string) string { return r.asText(column, r.take(column)) }

// asText accepts a number too, as it is written.
func (r *record) asText(column string, value json.RawMessage) string {
	switch {
	case value == nil:
		return ""
	case value[0] == '"':
		return unquote(value)
	case !isNumber(value):
		r.fail(column, "expected text, found %.40s; write it as a string", value)
	}
	return string(value)
}

// id takes a column of text or numbers. The number 1.0 is the id 1.
func (r *record) id(column string) string {
	value := r.take(column)
	id := trim(r.asText(column, value))
	if id == "" {
		r.fail(column, "it is empty; give the task's id")
	} else if r.untyped || value[0] != '"' {
		return wholeNumber(id)
	}
	return id
}

// structured takes a list or an object, which may be written out in a string. It returns nil for none.
func (r *record) structured(column string) json.RawMessage {
	value := r.take(column)
	if value == nil || value[0] != '"' {
		return value
	}
	text := trim(unquote(value))
	if text == "" {
		return nil
	}
	parsed := parseStructure(text)
	if parsed == nil {
		r.fail(column, "expected a JSON list or object, found %.40q; write it as JSON", text)
	}
	return parsed
}

func (r *record) list(column string) []json.RawMessage {
	value := r.structured(column)
	if value == nil {
		return nil
	} else if value[0] != '[' {
		r.fail(column, "expected a list, found %.40s; write it like [...]", value)
		return nil
	}
	return r.items(column, value)
}

func (r *record) items(column string, list json.RawMessage) (items []json.RawMessage) {
	for item := range elements(list) {
		if items = append(items, item); r.sentSize == 0 {
			continue
		} else if err := budget.CheckValues(int64(len(items)), int64(r.sentSize)); err != nil {
			r.fail(column, "%v; send it in a set with `rollfarm taskset`", err)
			return nil
		}
	}
	return items
}

func (r *record) texts(column string) (texts []string) {
	for _, item := range r.list(column) {
		texts = append(texts, r.asText(column, item))
	}
	return texts
}

// object makes a record of a column's value, which may be nil. Its faults are r's.
func (r *record) object(column string, value json.RawMessage) *record {
	inner := &record{parent: r, key: column, sentSize: r.sentSize}
	if value != nil && value[0] != '{' {
		r.fail(column, "expected an object, found %.40s; write it like {...}", value)
	} else if value != nil {
		inner.addMembers(value)
	}
	return inner
}

// pairs takes two fields of a list of objects, or of an object of lists, which is how Hugging Face stores one.
func (r *record) pairs(column, left, right string) (pairs [][2]string) {
	value := r.structured(column)
	if value != nil && value[0] == '[' {
		for _, item := range r.items(column, value) {
			inner := r.object(column, item)
			pairs = append(pairs, [2]string{inner.text(left), inner.text(right)})
		}
		return pairs
	}
	inner := r.object(column, value)
	if len(inner.cells) > 0 && inner.find(left) == nil {
		inner.missing(left)
	}
	lefts, rights := inner.texts(left), inner.texts(right)
	if len(lefts) != len(rights) {
		r.fail(column, "it has %d of %s and %d of %s; give as many of each", len(lefts), left, len(rights), right)
		return nil
	}
	for i := range lefts {
		pairs = append(pairs, [2]string{lefts[i], rights[i]})
	}
	return pairs
}

// rest returns the columns that were not taken as a JSON object, or "" if there are none.
func (r *record) rest() string {
	var left []cell
	for _, c := range r.cells {
		if !c.taken {
			left = append(left, c)
		}
	}
	if len(left) == 0 {
		return ""
	}
	slices.SortFunc(left, func(a, b cell) int { return strings.Compare(a.name, b.name) })
	var out []byte
	for _, c := range left {
		if r.untyped {
			c.value = inferType(c.value)
		}
		out = append(appendQuoted(append(out, ','), c.name), ':')
		out = r.canonical(out, c.name, c.value)
	}
	out[0] = '{'
	return string(append(out, '}'))
}

func (r *record) canonical(out []byte, column string, value json.RawMessage) []byte {
	write := appendCanonical
	if r.sentSize > 0 {
		write = appendSent
	}
	out, err := write(out, value)
	if err != nil {
		r.fail(column, "%v", err)
	}
	return out
}

// inferType gives a CSV cell the type that it would have in another container.
func inferType(quoted json.RawMessage) json.RawMessage {
	switch text := trim(unquote(quoted)); {
	case text == "":
		return json.RawMessage("null")
	case strings.EqualFold(text, "true"), strings.EqualFold(text, "false"):
		return bytes.ToLower([]byte(text))
	case isNumber([]byte(text)) && json.Valid([]byte(text)):
		return json.RawMessage(text)
	case parseStructure(text) != nil:
		return parseStructure(text)
	}
	return quoted
}
