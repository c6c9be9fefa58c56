package orchestrator

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	draftPrefix  = "_draft-"
	draftVersion = 1
)

// draft settles what a part and its side files will hold, since no store can
// publish several files at once. Of two collectors only one creates it, so the
// other writes no side file; and if that one dies, any other can finish its work.
//
// It is removed only once its part exists. So whoever holds a draft, and then
// finds no part, holds the first that was ever made for that name.
type draft struct {
	Version int `json:"version"`
	Identity
	Generation int64                  `json:"generation"`
	Rows       map[int64]tasks.Result `json:"rows"`
}

// draftName does not end in .parquet, so that no reader's pattern takes it in.
func draftName(part string) string { return draftPrefix + strings.TrimSuffix(part, ".parquet") }

// publish fails with fs.ErrExist if another collector got to the part first.
func (d draft) publish(ctx context.Context, results store.Store, part string) error {
	err := results.Create(ctx, draftName(part), func(to io.Writer) error {
		packed, err := zstd.NewWriter(to, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(256<<10))
		if err != nil {
			return err
		}
		return errors.Join(json.NewEncoder(packed).Encode(d), packed.Close())
	})
	if err != nil {
		return err
	}
	return d.finish(ctx, results, part)
}

// finish writes the side files and then the part, and removes the draft. It fails with fs.ErrExist if the part was there.
func (d draft) finish(ctx context.Context, results store.Store, part string) error {
	tables := tablesOf(d.Rows)
	f, outcome := results.Open(ctx, part)
	if outcome == nil {
		_, outcome = f.Close(), fs.ErrExist
	} else if errors.Is(outcome, fs.ErrNotExist) {
		outcome = d.write(ctx, results, part, tables)
	}
	if errors.Is(outcome, fs.ErrExist) {
		// A part that needs no side file needs no draft, and may have taken the name.
		winner, err := readPart(ctx, results, part, nil)
		for _, folder := range tables {
			if err == nil && !slices.Contains(winner.Tables, folder) {
				err = results.Sub(folder).Remove(ctx, part)
			}
		}
		if err != nil {
			return err
		}
	} else if outcome != nil {
		return outcome
	}
	if err := results.Remove(ctx, draftName(part)); err != nil {
		return err
	}
	return outcome
}

func (d draft) write(ctx context.Context, results store.Store, part string, tables []string) error {
	for _, table := range tablesIn(tables) {
		err := results.Sub(table.Folder()).Create(ctx, part, sideOf(table, inOrder(d.Rows)))
		if err != nil && !errors.Is(err, fs.ErrExist) { // one that exists came from this draft
			return err
		}
	}
	return results.Create(ctx, part, partOf(d.Identity, d.Generation, tables, d.Rows))
}

func readDraft(ctx context.Context, results store.Store, name string) (d draft, err error) {
	packed, err := store.ReadAll(ctx, results, name)
	if err != nil {
		return d, fmt.Errorf("read %s: %w", pathOf(results, name), err)
	}
	data, err := zstd.DecodeTo(nil, packed)
	if err == nil {
		err = json.Unmarshal(data, &d)
	}
	if err != nil {
		return d, fmt.Errorf("%s is not readable (%w); move it away, and its rollouts will be run again", pathOf(results, name), err)
	} else if d.Version != draftVersion {
		return d, otherVersion(pathOf(results, name), d.Version, draftVersion)
	}
	return d, nil
}

// finishDrafts does what dead collectors left undone, for the parts whose names start with prefix.
func finishDrafts(ctx context.Context, results store.Store, prefix string) error {
	entries, err := results.List(ctx, draftPrefix+prefix)
	if err != nil {
		return fmt.Errorf("list the results in %s: %w", results, err)
	}
	for _, entry := range entries {
		d, err := readDraft(ctx, results, entry.Name)
		if errors.Is(err, fs.ErrNotExist) { // its collector lives, and has finished
			continue
		} else if err != nil {
			return err
		}
		part := strings.TrimPrefix(entry.Name, draftPrefix) + ".parquet"
		if err := d.finish(ctx, results, part); err != nil && !errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%w to %s: %w", ErrPublish, results, err)
		}
	}
	return nil
}

// identifyDraft says which job a folder without parts has begun one for, or nil.
func identifyDraft(ctx context.Context, results store.Store) (*Identity, error) {
	entries, err := results.List(ctx, draftPrefix+"part-")
	if err != nil || len(entries) == 0 {
		return nil, err
	}
	d, err := readDraft(ctx, results, entries[0].Name)
	if err != nil {
		return nil, err
	}
	return &d.Identity, nil
}
