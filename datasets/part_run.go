package datasets

import (
	"io"

	"github.com/rollfarm/rollfarm/tasks"
)

// steppedRow is a row of a trainer's run.
type steppedRow struct {
	row
	Step *int64 `parquet:"step,optional"`
}

// RunPartWriter is a PartWriter with one more column, step.
type RunPartWriter struct{ *groupWriter[steppedRow] }

// NewRunPartWriter is as NewPartWriter.
func NewRunPartWriter(w io.Writer, metadata map[string]string) RunPartWriter {
	return RunPartWriter{newGroupWriter[steppedRow](w, metadata, longColumns)}
}

// Write adds a row.
func (w RunPartWriter) Write(result tasks.Result, step *int64) error {
	r, size := toRow(result)
	return w.write(steppedRow{r, step}, size)
}
