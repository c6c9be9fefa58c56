package orchestrator

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// A part's name has its range's first index, and then its number in that range.
	rangePattern = "part-%010d-"
	partPattern  = rangePattern + "%04d.parquet"
	labelKey     = "rollfarm.part"
	labelVersion = 1
)

// ErrPublish marks a failure to write a part. The rows are still in the log.
var ErrPublish = errors.New("write results")

// label is kept in a part's footer, so that resuming and sealing read no rows.
type label struct {
	Version int `json:"version"`
	Identity
	// Generation is the one in which the rows were made.
	Generation int64 `json:"generation,omitempty"`
	// Indexes are the part's rollouts, in the order of its rows, as runs from a first to a last.
	Indexes [][2]int64 `json:"indexes"`
	Tally   Tally      `json:"tally"`
	// Tables are the folders in which the part has a side file.
	Tables []string `json:"tables,omitempty"`
}

func (l label) indexes() iter.Seq[int64] {
	return func(yield func(int64) bool) {
		for _, run := range l.Indexes {
			for index := run[0]; index <= run[1]; index++ {
				if !yield(index) {
					return
				}
			}
		}
	}
}

// listParts returns the numbers of the parts whose names start with prefix, by range.
func listParts(ctx context.Context, results store.Store, prefix string) (map[int64][]int, error) {
	entries, err := results.List(ctx, prefix)
	if err != nil {
		return nil, fmt.Errorf("list the results in %s: %w", results, err)
	}
	parts := map[int64][]int{}
	for _, entry := range entries {
		if first, n, ok := parsePartName(entry.Name); ok {
			parts[first] = append(parts[first], n)
		}
	}
	return parts, nil
}

func partName(first int64, n int) string { return fmt.Sprintf(partPattern, first, n) }

func parsePartName(name string) (first int64, n int, ok bool) {
	_, err := fmt.Sscanf(name, "part-%d-%d.parquet", &first, &n)
	return first, n, err == nil && name == partName(first, n)
}

func pathOf(results store.Store, name string) string { return results.Sub(name).String() }

// Identify says which job the parts in results belong to, or nil if there are none.
// It fails with ErrDamaged only if all of them are.
func Identify(ctx context.Context, results store.Store) (*Identity, error) {
	parts, err := listParts(ctx, results, "part-")
	for first, numbers := range parts {
		for _, n := range numbers {
			var l label
			if l, err = readPart(ctx, results, partName(first, n), nil); err == nil {
				return &l.Identity, nil
			} else if !errors.Is(err, ErrDamaged) {
				return nil, err
			}
		}
	}
	if err != nil {
		return nil, err
	}
	return identifyDraft(ctx, results)
}

// readPart returns a part's label, and passes its rows to visit unless that is nil.
func readPart(ctx context.Context, results store.Store, name string, visit func(index int64, row tasks.Result)) (l label, err error) {
	path := pathOf(results, name)
	f, err := results.Open(ctx, name)
	if err != nil {
		return l, fmt.Errorf("open %s: %w", path, err)
	}
	defer func() { _ = f.Close() }()
	part, err := datasets.OpenPart(f, f.Size())
	if err == nil {
		err = json.Unmarshal([]byte(part.Metadata(labelKey)), &l)
	}
	if err == nil && l.Version != labelVersion {
		return l, otherVersion(path, l.Version, labelVersion)
	}
	if err == nil && visit != nil {
		next, stop := iter.Pull(l.indexes())
		defer stop()
		err = part.Each(func(row tasks.Result) bool {
			index, labelled := next()
			if labelled {
				visit(index, row)
			}
			return labelled
		})
	}
	if err != nil {
		return l, fmt.Errorf("%s is not a readable part (%w); if that lasts, move it away, and its rollouts run again",
			path, asDamage(err))
	}
	return l, nil
}

// partOf returns what writes a part of the rows, which are by index.
func partOf(identity Identity, generation int64, tables []string, rows map[int64]tasks.Result) func(io.Writer) error {
	return func(to io.Writer) error {
		l := label{Version: labelVersion, Identity: identity, Generation: generation, Tables: tables}
		for _, index := range slices.Sorted(maps.Keys(rows)) {
			if last := len(l.Indexes) - 1; last >= 0 && l.Indexes[last][1] == index-1 {
				l.Indexes[last][1] = index
			} else {
				l.Indexes = append(l.Indexes, [2]int64{index, index})
			}
			l.Tally.add(rows[index])
		}
		text, err := json.Marshal(l)
		if err != nil {
			return err
		}
		w := datasets.NewPartWriter(to, map[string]string{labelKey: string(text)})
		for index := range l.indexes() {
			if err := w.Write(rows[index]); err != nil {
				return err
			}
		}
		return w.Close()
	}
}

// writePart publishes the range's nth part, unless there is one. That fences
// off a collector which was given up for dead: of two that write, one fails.
func writePart(ctx context.Context, results store.Store, job Job, first int64, n int, rows map[int64]tasks.Result) error {
	var err error
	if name := partName(first, n); len(tablesOf(rows)) > 0 {
		err = draft{draftVersion, job.Identity, job.Generation, rows}.publish(ctx, results, name)
	} else {
		err = results.Create(ctx, name, partOf(job.Identity, job.Generation, nil, rows))
	}
	if err != nil {
		return fmt.Errorf("%w to %s: %w", ErrPublish, results, err)
	}
	return nil
}

// stripPart leaves only the scored rows in a part, so that the others' rollouts are missing again.
// A part that is left empty stays, as its name must never be free for a late writer.
func stripPart(ctx context.Context, results store.Store, name string) (label, error) {
	scored := map[int64]tasks.Result{}
	l, err := readPart(ctx, results, name, func(index int64, row tasks.Result) {
		if row.Status == tasks.StatusScored && row.Reward != nil {
			scored[index] = row
		}
	})
	if err != nil {
		return l, err
	}
	if int64(len(scored)) != l.Tally.Scored {
		return l, fmt.Errorf("%s has %d scored rows where its footer says %d; move it away", pathOf(results, name), len(scored), l.Tally.Scored)
	}
	if err := results.Replace(ctx, name, partOf(l.Identity, l.Generation, l.Tables, scored)); err != nil {
		return l, fmt.Errorf("%w to %s: %w", ErrPublish, results, err)
	}
	return readPart(ctx, results, name, nil)
}

// otherVersion is the error for something stored in a format that this program does not read.
func otherVersion(what string, found, known int) error {
	return fmt.Errorf("%s has format version %d and this rollfarm reads %d; use the rollfarm that wrote it", what, found, known)
}
