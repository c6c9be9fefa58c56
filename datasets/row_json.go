package datasets

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
)

// RowEncoder writes rows as JSON objects, with the values that ExportJSONL gives.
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

// Encode adds one more key to the row's.
func (e RowEncoder) Encode(row tasks.Result, key string, value any) (json.RawMessage, error) {
	object, names := []byte{'{'}, append(slices.Clip(resultColumns), key)
	for i, value := range append(exportValues(row), value) {
		if name := names[i]; len(e.columns) == 0 || name == key || slices.Contains(e.columns, name) {
			text, err := json.Marshal(value)
			if err != nil {
				return nil, fmt.Errorf("encode %s of rollout %s: %w", name, row.RolloutID, err)
			}
			object = fmt.Appendf(object, "%q:%s,", name, text)
		}
	}
	return append(object[:len(object)-1], '}'), nil
}
