package plan

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"

	"github.com/rollfarm/rollfarm/tasks"
)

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
		chunk, err := r.chunk(ctx, m, i)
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
