package plan

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"sort"
	"strconv"
	"sync/atomic"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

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

// Environments returns a plan's distinct environments, in order of first use.
func (r *Reader) Environments(ctx context.Context, digest string) ([]tasks.Environment, error) {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return nil, err
	}
	var environments []tasks.Environment
	if err := r.load(ctx, m.Environments, &environments); err != nil {
		return nil, err
	}
	return environments, nil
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
	chunk, err := r.chunk(ctx, m.Chunks[c])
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
		Sample: sample, Seed: rolloutSeed(m.Seed, task.ID, sample),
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
	for _, c := range m.Chunks {
		chunk, err := r.chunk(ctx, c)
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

// Extent returns the first index of a rollout's task, and the one after its last.
// It looks no further once they are more than most apart.
func (r *Reader) Extent(ctx context.Context, digest string, index, most int64) (first, end int64, err error) {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return 0, 0, err
	}
	from := max(0, sort.Search(len(m.Chunks), func(i int) bool { return m.Chunks[i].First > index })-1)
	for _, c := range m.Chunks[from:] {
		chunk, err := r.chunk(ctx, c)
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

// EachEnvironment visits each index, of count from first, at which the environment changes.
// Equal keys mean equal environments, in any plan.
func (r *Reader) EachEnvironment(ctx context.Context, digest string, first, count int64, visit func(index int64, key string)) error {
	m, err := r.Manifest(ctx, digest)
	if err != nil {
		return err
	}
	if only, err := r.onlyEnvironment(ctx, m); err != nil {
		return err
	} else if only != "" && first < m.Rollouts && count > 0 {
		visit(first, only)
		return nil
	}
	last := ""
	for i, c := range m.Chunks {
		if c.First >= first+count || i+1 < len(m.Chunks) && m.Chunks[i+1].First <= first {
			continue
		}
		chunk, err := r.chunk(ctx, c)
		if err != nil {
			return err
		}
		task := -1
		for _, row := range chunk.Rows {
			if row.Task == task || row.Task < 0 || row.Task >= len(chunk.Tasks) || row.First+row.Count <= first || row.First >= first+count {
				continue
			}
			task = row.Task
			key, err := environmentKey(chunk.Tasks[task].Environment)
			if err != nil {
				return err
			}
			if key != last {
				last = key
				visit(max(first, row.First), key)
			}
		}
	}
	return nil
}

// onlyEnvironment returns the key of a plan's environment, or "" if it has several. Most have one, which spares reading their chunks.
func (r *Reader) onlyEnvironment(ctx context.Context, m *Manifest) (string, error) {
	return r.onlyKeys.get(ctx, m.Environments, func() (string, error) {
		var all []tasks.Environment
		if err := r.load(ctx, m.Environments, &all); err != nil || len(all) != 1 {
			return "", err
		}
		return environmentKey(all[0])
	})
}

func environmentKey(environment tasks.Environment) (string, error) {
	text, err := json.Marshal(environment)
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8]), err
}

func (r *Reader) chunk(ctx context.Context, c Chunk) (*chunkBody, error) {
	return r.chunks.get(ctx, c.Blob, func() (*chunkBody, error) {
		body := new(chunkBody)
		err := r.load(ctx, c.Blob, body)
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
	data, err := io.ReadAll(f)
	if err != nil {
		return fmt.Errorf("read the plan: %w", err)
	}
	if blob.Digest(data) != digest {
		return fmt.Errorf("read the plan: %s is damaged; remove it and run the job again", f.Name())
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
