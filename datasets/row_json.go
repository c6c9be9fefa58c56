package datasets

import (
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// RowEncoder gives rows as JSON objects, with the values that ExportJSONL gives.
type RowEncoder struct{ columns []string }

// NewRowEncoder keeps to the named columns, unless there are none.
func NewRowEncoder(columns []string) (RowEncoder, error) {
	for _, name := range columns {
		if !slices.Contains(resultColumns, name) {
			return RowEncoder{}, fmt.Errorf("there is no column %.100q; %s", name, tasks.Advise(name, resultColumns))
		}
	}
	return RowEncoder{columns}, nil
}

// Object is for jsonio.Encode.
func (e RowEncoder) Object(row tasks.Result) jsonio.Object {
	object := make(jsonio.Object, 0, len(resultColumns)+1)
	for i, value := range exportValues(row) {
		if name := resultColumns[i]; len(e.columns) == 0 || slices.Contains(e.columns, name) {
			object = append(object, jsonio.Member{Key: name, Value: value})
		}
	}
	return object
}
