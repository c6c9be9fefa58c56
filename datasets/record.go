package datasets

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// recordReader yields the rows of a file, whatever its encoding.
type recordReader interface {
	// next returns io.EOF after the last row. After a *badRecord error it may
	// be called again; any other error is final.
	next() (*record, error)
}

// badRecord is a fault that spoils one row only.
type badRecord struct{ error }

func (b *badRecord) Unwrap() error { return b.error }

// eachRecord calls use for the rows of a file until it returns false. Faults of the input go to faults.
func eachRecord(path string, namedAt tasks.Position, faults *faultList, use func(*record) bool) {
	f, err := os.Open(path)
	if err != nil {
		faults.add(namedAt.Errorf("%v", explain(err)))
		return
	}
	defer func() { _ = f.Close() }()
	var records recordReader
	if records, err = newJSONLines(path, f); err != nil {
		faults.add(namedAt.Errorf("%v", explain(err)))
		return
	}
	for !faults.full() {
		r, err := records.next()
		if errors.Is(err, io.EOF) {
			return
		} else if err == nil && !use(r) {
			return
		} else if err != nil {
			faults.add(err)
			if !errors.As(err, new(*badRecord)) {
				return
			}
		}
	}
}

// record is a row. Its readers take columns out of it, and keep the first fault in err.
type record struct {
	at      tasks.Position
	columns map[string]json.RawMessage
	err     error
}

func (r *record) fail(column, format string, args ...any) {
	if r.err == nil {
		at := r.at
		at.Key = column
		r.err = at.Errorf(format, args...)
	}
}

func (r *record) names() []string { return slices.Sorted(maps.Keys(r.columns)) }

func (r *record) has(column string) bool {
	raw, ok := r.columns[column]
	return ok && string(raw) != "null"
}

// text takes a column that the row must have.
func (r *record) text(column string) (s string) {
	raw, ok := r.columns[column]
	if !ok {
		advice := "add it (the row has " + strings.Join(r.names(), ", ") + ")"
		if nearest := tasks.Nearest(column, r.names()); nearest != "" {
			advice = fmt.Sprintf("is it the one called %q?", nearest)
		}
		r.fail(column, "the row has no such column; %.300s", advice)
	} else if !r.has(column) || json.Unmarshal(raw, &s) != nil {
		r.fail(column, "expected text, found %.40s; write it as a string", raw)
	}
	delete(r.columns, column)
	return s
}

// id takes a column of text or numbers, which stay as they were written.
func (r *record) id(column string) string {
	if raw := r.columns[column]; len(raw) > 0 && (raw[0] == '-' || '0' <= raw[0] && raw[0] <= '9') {
		delete(r.columns, column)
		return string(raw)
	}
	id := r.text(column)
	if strings.TrimSpace(id) == "" {
		r.fail(column, "it is empty; give the task's id")
	}
	return id
}

// rest returns the columns that were not taken as a JSON object, or "" if there are none.
func (r *record) rest() string {
	if len(r.columns) == 0 {
		return ""
	}
	data, err := json.Marshal(r.columns)
	if err != nil {
		r.fail("", "its other columns are not JSON (%v); mend or remove them", err)
	}
	return string(data)
}

// faultList gathers faults of the input, as many as are worth reading.
type faultList []error

func (f *faultList) full() bool { return len(*f) >= 10 }

// add reports whether err is a fault. One that is already listed is not listed again.
func (f *faultList) add(err error) bool {
	if err != nil && !f.full() && !slices.ContainsFunc(*f, func(old error) bool { return old.Error() == err.Error() }) {
		*f = append(*f, err)
	}
	return err != nil
}
