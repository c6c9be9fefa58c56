package browse

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// servedBytes is about the most of one column, or of one list of a side table, that a server gives.
const servedBytes = 1 << 20

var shownTables = []string{"_transcripts", "_traces"}

// Detail is one rollout, cut to what a page can show.
type Detail struct {
	Row map[string]any `json:"row" doc:"The columns, transcript and trace, without patch, artifacts and logprobs. The seed is a string."`
	// Attachments are the sizes of what Row leaves out.
	Attachments []Attachment `json:"attachments" nullable:"false"`
	Shortened   []string     `json:"shortened" nullable:"false" doc:"The keys of row that were too long to give whole."`
}

// Attachment is a row's patch, or one of its artifacts.
type Attachment struct {
	Name  string `json:"name"`
	Bytes int    `json:"bytes"`
}

// partOf names the part that has a rollout, if one does.
func (x *Index) partOf(id string) string {
	stem, number, ok := splitID(id)
	for name, p := range x.parts {
		for i := range p.cells {
			if c := &p.cells[i]; ok && c.number == number && x.kinds.values[c.kind].stem == stem {
				return name
			}
		}
	}
	return ""
}

func readDetails(ctx context.Context, results store.Store, name string, ids []string, room int) ([]Detail, error) {
	var rows []tasks.Result
	err := withPart(ctx, results, name, func(file datasets.Part) (err error) { rows, err = file.Find(ids); return err })
	if err != nil || len(rows) == 0 {
		return nil, err
	}
	for _, table := range datasets.Tables {
		if !slices.Contains(shownTables, table.Folder()) {
			continue
		}
		err := withPart(ctx, results, table.Folder()+"/"+name, func(file datasets.Part) error { return table.AttachFew(file, rows) })
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	details := make([]Detail, len(rows))
	for i, row := range rows {
		if details[i], err = describe(row, room); err != nil {
			return nil, fmt.Errorf("show rollout %s: %w", row.RolloutID, err)
		}
	}
	return details, nil
}

func describe(row tasks.Result, room int) (Detail, error) {
	d := Detail{Attachments: []Attachment{}, Shortened: []string{}}
	if len(row.Patch) > 0 {
		d.Attachments = append(d.Attachments, Attachment{"patch", len(row.Patch)})
	}
	for _, artifact := range row.Artifacts {
		d.Attachments = append(d.Attachments, Attachment{artifact.Path, len(artifact.Data)})
	}
	row.Patch, row.Artifacts = nil, nil
	row.Metrics = slices.DeleteFunc(row.Metrics, func(m tasks.Metric) bool { return math.IsNaN(m.Value) || math.IsInf(m.Value, 0) })
	if row.Transcript != nil {
		for i := range row.Transcript.Messages {
			row.Transcript.Messages[i].Logprobs = nil
		}
	}
	// These skip the way through JSON, where they may be six times as large.
	texts := map[string]string{
		"completion": row.Completion, "stdout": row.Stdout, "stderr": row.Stderr, "grader_output": row.GraderOutput,
	}
	row.Completion, row.Stdout, row.Stderr, row.GraderOutput = "", "", "", ""
	text, err := jsonio.Marshal(&row)
	if err != nil {
		return d, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&d.Row); err != nil {
		return d, err
	}
	for key, text := range texts {
		d.Row[key] = text
	}
	delete(d.Row, "patch")
	delete(d.Row, "artifacts")
	d.Row["seed"] = strconv.FormatInt(row.Seed, 10) // JavaScript would round it
	for _, key := range slices.Sorted(maps.Keys(d.Row)) {
		var c clipper
		if table, ok := d.Row[key].(map[string]any); ok {
			// Each list has its own room, so that many processes do not crowd out the files.
			for list := range table {
				c.room, c.longest = room, room/4
				table[list] = c.clip(table[list])
			}
		} else {
			c.room, c.longest = room, room
			d.Row[key] = c.clip(d.Row[key])
		}
		if c.cut {
			d.Shortened = append(d.Shortened, key)
		}
	}
	return d, nil
}

// clipper takes the middle out of long texts, and ends lists once room is spent.
type clipper struct {
	room, longest int
	cut           bool
}

func (c *clipper) clip(value any) any {
	c.room -= 16
	switch v := value.(type) {
	case string:
		if half := c.longest / 2; len(v) > c.longest {
			c.cut = true
			v = strings.ToValidUTF8(fmt.Sprintf("%s\n[%d bytes left out]\n%s", v[:half], len(v)-2*half, v[len(v)-half:]), "")
		}
		c.room -= len(v)
		return v
	case []any:
		for i := range v {
			if c.room <= 0 {
				c.cut = true
				return v[:i]
			}
			v[i] = c.clip(v[i])
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(v)) {
			v[key] = c.clip(v[key])
		}
	}
	return value
}
