package plan

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// Index finds a plan's tasks by id, and reads each without the rest of its chunk.
type Index struct {
	Seed   int64
	source blob.Source
	chunks []Chunk
	places map[string]place
}

type place struct{ chunk, offset, size int32 }

// NewIndex reads through a plan that has passed Check.
func NewIndex(ctx context.Context, source blob.Source, digest string) (*Index, error) {
	m, err := NewReader(source).Manifest(ctx, digest)
	if err != nil {
		return nil, err
	}
	x := &Index{Seed: m.Seed, source: source, chunks: m.Chunks, places: map[string]place{}}
	for i, c := range m.Chunks {
		if err := x.add(ctx, int32(i)); err != nil {
			return nil, fmt.Errorf("read the plan: blob %s: %w", c.Blob, err)
		}
	}
	return x, nil
}

// add notes where each task of a chunk lies.
func (x *Index) add(ctx context.Context, chunk int32) error {
	f, err := x.source.Open(ctx, x.chunks[chunk].Blob)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	data, err := readJSON(f, x.chunks[chunk].Blob)
	if errors.Is(err, errDamaged) {
		return fmt.Errorf("%s is damaged; remove it and send the tasks again", f.Name())
	} else if err != nil {
		return err
	}
	var body struct{ Tasks []json.RawMessage }
	if err := json.Unmarshal(data, &body); err != nil {
		return err
	}
	// stored keeps pace with data, and so tells where each task lies in the file.
	stored := jsonio.NewUnescaper(f)
	pass := func(n int) int32 {
		_, failed := io.CopyN(io.Discard, stored, int64(n))
		data, err = data[n:], cmp.Or(err, failed)
		return int32(stored.Offset)
	}
	for _, text := range body.Tasks {
		var task struct{ ID string }
		if err := json.Unmarshal(text, &task); err != nil {
			return err
		}
		start := pass(bytes.Index(data, text))
		x.places[task.ID] = place{chunk, start, pass(len(text)) - start}
	}
	return err
}

// Len counts the tasks.
func (x *Index) Len() int { return len(x.places) }

// Has reports whether a task has the id.
func (x *Index) Has(id string) bool { return x.places[id].size > 0 }

// SomeIDs returns up to n ids, in no order.
func (x *Index) SomeIDs(n int) (ids []string) {
	for id := range x.places {
		if ids = append(ids, id); len(ids) == n {
			break
		}
	}
	return ids
}

// Task reads a task that the plan has.
func (x *Index) Task(ctx context.Context, id string) (*tasks.Task, error) {
	at, task := x.places[id], new(tasks.Task)
	f, err := x.source.Open(ctx, x.chunks[at.chunk].Blob)
	if err == nil {
		defer func() { _ = f.Close() }()
		var text []byte
		if text, err = jsonio.ReadUnescaped(io.NewSectionReader(f, int64(at.offset), int64(at.size))); err == nil {
			err = json.Unmarshal(text, task)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read task %.100q of the plan: %w", id, err)
	}
	return task, nil
}

// Size is the length of a task's JSON.
func (x *Index) Size(id string) int64 { return int64(x.places[id].size) }
