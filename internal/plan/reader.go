package plan

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"sort"
	"strconv"
	"sync/atomic"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

// chunksBehind is how many chunks of one plan stay in memory while it is read in order.
const chunksBehind = 4

// Reader reads stored plans. It is safe for concurrent use. What it returns is
// shared between callers, who must not change it.
type Reader struct {
	source    blob.Source
	manifests cache[*Manifest]
	chunks    cache[*chunkBody]
	onlyKeys  cache[string]
}

// NewReader returns a Reader of the plans in source.
func NewReader(source blob.Source) *Reader {
	return &Reader{source: source, manifests: cache[*Manifest]{size: 32}, chunks: cache[*chunkBody]{size: 16}, onlyKeys: cache[string]{size: 32}}
}

// Manifest returns the root of a plan.
func (r *Reader) Manifest(ctx context.Context, digest string) (*Manifest, error) {
	return r.manifests.get(ctx, digest, func() (*Manifest, error) {
		m := new(Manifest)
		if err := r.load(ctx, digest, m); err != nil {
			return nil, err
		}
		if m.Version != version {
			return nil, fmt.Errorf("plan %s has version %d and this rollfarm reads %d; use the rollfarm that wrote it", digest, m.Version, version)
		}
		return m, nil
	})
}

// Rollout returns the rollout at index. Attempt is left for the caller.
func (r *Reader) Rollout(ctx context.Context, digest, jobID string, index int64) (tasks.Rollout, error) {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return tasks.Rollout{}, err
	}
	c := sort.Search(len(m.Chunks), func(i int) bool { return m.Chunks[i].First > index }) - 1
	if c < 0 || index >= m.Rollouts {
		return tasks.Rollout{}, fmt.Errorf("plan %s has %d rollouts, so none at index %d", digest, m.Rollouts, index)
	}
	chunk, err := r.chunk(ctx, m, c)
	if err != nil {
		return tasks.Rollout{}, err
	}
	i := sort.Search(len(chunk.Rows), func(i int) bool { return chunk.Rows[i].First > index }) - 1
	if i < 0 || chunk.Rows[i].Task < 0 || chunk.Rows[i].Task >= len(chunk.Tasks) {
		return tasks.Rollout{}, fmt.Errorf("plan %s does not describe rollout %d", digest, index)
	}
	row := chunk.Rows[i]
	task := chunk.Tasks[row.Task]
	if task.Metadata, err = mergeObjects(task.Metadata, row.Metadata); err != nil {
		return tasks.Rollout{}, fmt.Errorf("metadata of task %q: %w", task.ID, err)
	}
	sample := row.Sample + index - row.First
	rollout := tasks.Rollout{
		JobID: jobID, Index: index, ID: jobID + "-" + strconv.FormatInt(index, 10),
		Sample: sample, Seed: RolloutSeed(m.Seed, task.ID, sample),
		Task: &task, Agent: &m.Agent, Completion: row.Completion,
	}
	rollout.GraderSeed, err = chunk.graderSeed(m.Seed, row.Task)
	return rollout, err
}

// FirstRollouts maps each task's id to the index of its first rollout.
func (r *Reader) FirstRollouts(ctx context.Context, digest string) (map[string]int64, error) {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return nil, err
	}
	first := map[string]int64{}
	for c := range m.Chunks {
		chunk, err := r.chunk(ctx, m, c)
		if err != nil {
			return nil, err
		}
		for _, row := range chunk.Rows {
			if row.Sample == 0 && row.Task >= 0 && row.Task < len(chunk.Tasks) {
				first[chunk.Tasks[row.Task].ID] = row.First
			}
		}
	}
	return first, nil
}

// Tasks yields the tasks in order, and one that spans chunks once for each. An error ends the sequence.
func (r *Reader) Tasks(ctx context.Context, digest string) iter.Seq2[*tasks.Task, error] {
	return func(yield func(*tasks.Task, error) bool) {
		m, err := r.Manifest(ctx, digest)
		for c := 0; err == nil && c < len(m.Chunks); c++ {
			var chunk *chunkBody
			chunk, err = r.chunk(ctx, m, c)
			for i := 0; err == nil && i < len(chunk.Tasks); i++ {
				if !yield(&chunk.Tasks[i], nil) {
					return
				}
			}
		}
		if err != nil {
			yield(nil, err)
		}
	}
}

// Extent returns the first index of a rollout's task, and the one after its last.
// It looks no further once they are more than most apart.
func (r *Reader) Extent(ctx context.Context, digest string, index, most int64) (first, end int64, err error) {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return 0, 0, err
	}
	from := max(0, sort.Search(len(m.Chunks), func(i int) bool { return m.Chunks[i].First > index })-1)
	for c := from; c < len(m.Chunks); c++ {
		chunk, err := r.chunk(ctx, m, c)
		if err != nil {
			return 0, 0, err
		}
		at := max(0, sort.Search(len(chunk.Rows), func(i int) bool { return chunk.Rows[i].First > index })-1)
		for _, row := range chunk.Rows[at:] {
			if row.First > index && row.Sample == 0 || end-first > most {
				return first, end, nil
			}
			first, end = row.First-row.Sample, row.First+row.Count
		}
	}
	return first, end, nil
}

func (r *Reader) chunk(ctx context.Context, m *Manifest, i int) (*chunkBody, error) {
	return r.chunks.get(ctx, m.Chunks[i].Blob, func() (*chunkBody, error) {
		if i >= chunksBehind { // plans are mostly read in order, so a long one need hold no more than a short one
			r.chunks.drop(m.Chunks[i-chunksBehind].Blob)
		}
		body := new(chunkBody)
		err := r.load(ctx, m.Chunks[i].Blob, body)
		body.seeds = make([]atomic.Pointer[seedPair], len(body.Tasks))
		return body, err
	})
}

func (r *Reader) load(ctx context.Context, digest string, into any) error {
	f, err := r.source.Open(ctx, digest)
	if err != nil {
		return fmt.Errorf("read the plan: %w", err)
	}
	defer func() { _ = f.Close() }()
	data, err := readJSON(f, digest)
	if errors.Is(err, errDamaged) {
		return fmt.Errorf("read the plan: %s is damaged; remove it and run the job again", f.Name())
	} else if err != nil {
		return fmt.Errorf("read the plan: %w", err)
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("read the plan: blob %s: %w", digest, err)
	}
	return nil
}

// mergeObjects joins two JSON objects, either of which may be absent. Keys of over win.
func mergeObjects(base, over string) (string, error) {
	if base == "" || over == "" {
		return base + over, nil
	}
	merged := map[string]json.RawMessage{}
	for _, object := range []string{base, over} {
		if err := json.Unmarshal([]byte(object), &merged); err != nil {
			return "", err
		}
	}
	data, err := json.Marshal(merged)
	return string(data), err
}
