package datasets

import (
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"
)

// Outline is what a chart or a grid needs of a row.
type Outline struct {
	RolloutID, TaskID, Status, Verdict string
	Sample                             int64
	Reward                             float64
	HasReward, Passed                  bool
	Flags                              []string
	// StartedAt is in microseconds since 1970, and 0 if the rollout never started.
	StartedAt int64
	// TookMS covers the fork, the agent and the grader.
	TookMS float64
}

// outlineColumns say where each column's values go. Nulls go nowhere.
var outlineColumns = []struct {
	path []string
	set  func(row, previous *Outline, v parquet.Value)
}{
	{[]string{"rollout_id"}, func(o, _ *Outline, v parquet.Value) { o.RolloutID = string(v.ByteArray()) }},
	{[]string{"task_id"}, func(o, p *Outline, v parquet.Value) { o.TaskID = sharedText(v, p.TaskID) }},
	{[]string{"status"}, func(o, p *Outline, v parquet.Value) { o.Status = sharedText(v, p.Status) }},
	{[]string{"verdict"}, func(o, p *Outline, v parquet.Value) { o.Verdict = sharedText(v, p.Verdict) }},
	{[]string{"sample"}, func(o, _ *Outline, v parquet.Value) { o.Sample = v.Int64() }},
	{[]string{"reward"}, func(o, _ *Outline, v parquet.Value) { o.Reward, o.HasReward = v.Double(), true }},
	{[]string{"passed"}, func(o, _ *Outline, v parquet.Value) { o.Passed = v.Boolean() }},
	{[]string{"flags", "list", "element"}, func(o, _ *Outline, v parquet.Value) { o.Flags = append(o.Flags, string(v.ByteArray())) }},
	{[]string{"started_at"}, func(o, _ *Outline, v parquet.Value) { o.StartedAt = v.Int64() }},
	{[]string{"fork_ms"}, addTook}, {[]string{"agent_ms"}, addTook}, {[]string{"score_ms"}, addTook},
}

func addTook(o, _ *Outline, v parquet.Value) { o.TookMS += v.Double() }

func sharedText(v parquet.Value, previous string) string {
	if string(v.ByteArray()) == previous {
		return previous
	}
	return string(v.ByteArray())
}

// Rows is the number of rows that the footer gives.
func (p Part) Rows() int64 { return p.file.NumRows() }

// Outlines passes on every row in order. It reads only small columns, each as a whole, which is quicker than row by row.
func (p Part) Outlines(visit func(*Outline)) error {
	if err := checkSchemaVersion(p.file); err != nil {
		return err
	}
	return guard(func() error {
		for _, group := range p.file.RowGroups() {
			if group.NumRows() > maxGroupRows {
				return fmt.Errorf("it has a group of %d rows, which rollfarm never writes", group.NumRows())
			}
			rows := make([]Outline, group.NumRows())
			for _, column := range outlineColumns {
				leaf, found := p.file.Schema().Lookup(column.path...)
				if !found { // in an older part
					continue
				}
				err := readColumn(group.ColumnChunks()[leaf.ColumnIndex], len(rows), func(i int, v parquet.Value) { column.set(&rows[i], &rows[max(0, i-1)], v) })
				if err != nil {
					return fmt.Errorf("column %s: %w", column.path[0], err)
				}
			}
			for i := range rows {
				visit(&rows[i])
			}
		}
		return nil
	})
}

// readColumn passes on each value that is not null, with the number of its row.
func readColumn(chunk parquet.ColumnChunk, rows int, visit func(row int, v parquet.Value)) error {
	reader := parquet.NewColumnChunkValueReader(chunk)
	defer func() { _ = reader.Close() }()
	values, row := make([]parquet.Value, 512), -1
	for {
		n, err := reader.ReadValues(values)
		for _, v := range values[:n] {
			if v.RepetitionLevel() == 0 {
				row++
			}
			if !v.IsNull() {
				visit(row, v)
			}
		}
		switch {
		case errors.Is(err, io.EOF) && row+1 == rows:
			return nil
		case errors.Is(err, io.EOF):
			return io.ErrUnexpectedEOF
		case err != nil:
			return err
		}
	}
}
