package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strconv"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// partRowsKey, in a side file's footer, counts the rows of its part. They differ once a retry has stripped the part.
const partRowsKey = "rollfarm.part_rows"

// tablesOf returns the folders of the side tables that hold something of the rows.
func tablesOf(rows map[int64]tasks.Result) (folders []string) {
	var row tasks.Result // one for all, as it goes on the heap
	for _, table := range datasets.Tables {
		for _, row = range rows {
			if table.Has(&row) {
				folders = append(folders, table.Folder())
				break
			}
		}
	}
	return folders
}

func tablesIn(folders []string) []datasets.Table {
	return slices.DeleteFunc(slices.Clone(datasets.Tables), func(t datasets.Table) bool { return !slices.Contains(folders, t.Folder()) })
}

func inOrder(rows map[int64]tasks.Result) (ordered []tasks.Result) {
	for _, index := range slices.Sorted(maps.Keys(rows)) {
		ordered = append(ordered, rows[index])
	}
	return ordered
}

// sideOf returns what writes a table's file for a part's rows.
func sideOf(table datasets.Table, rows []tasks.Result) func(io.Writer) error {
	return func(to io.Writer) error {
		return table.Write(to, map[string]string{partRowsKey: strconv.Itoa(len(rows))}, rows)
	}
}

// stripTables takes out of a part's side files what stripPart took out of the part, now or before a crash.
func stripTables(ctx context.Context, results store.Store, name string, l label) error {
	for _, table := range tablesIn(l.Tables) {
		folder := results.Sub(table.Folder())
		if err := stripTable(ctx, results, table, name, l); err != nil {
			return fmt.Errorf("%w: take the rows that run again out of %s: %w", ErrPublish, pathOf(folder, name), err)
		}
	}
	return nil
}

func stripTable(ctx context.Context, results store.Store, table datasets.Table, name string, l label) error {
	folder := results.Sub(table.Folder())
	f, err := folder.Open(ctx, name)
	if errors.Is(err, fs.ErrNotExist) { // its owner has deleted it
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	side, err := datasets.OpenPart(f, f.Size())
	if err != nil || side.Metadata(partRowsKey) == strconv.FormatInt(l.Tally.Rows, 10) {
		return err
	}
	var rows []tasks.Result
	if _, err := readPart(ctx, results, name, func(_ int64, row tasks.Result) { rows = append(rows, row) }); err != nil {
		return err
	}
	if err := table.Attach(side, rows); err != nil {
		return err
	}
	return folder.Replace(ctx, name, sideOf(table, rows))
}

// settleTables finishes the drafts of the parts whose names start with prefix,
// and removes the side files of parts that were deleted.
func settleTables(ctx context.Context, results store.Store, prefix string) error {
	// In this order: a side file's draft comes before it, and goes only after its part has come.
	sides := map[string][]store.Entry{}
	for _, table := range datasets.Tables {
		entries, err := results.Sub(table.Folder()).List(ctx, prefix)
		if err != nil {
			return fmt.Errorf("list the results in %s: %w", results, err)
		} else if len(entries) > 0 {
			sides[table.Folder()] = entries
		}
	}
	if err := finishDrafts(ctx, results, prefix); err != nil || len(sides) == 0 {
		return err
	}
	parts, err := results.List(ctx, prefix)
	if err != nil {
		return fmt.Errorf("list the results in %s: %w", results, err)
	}
	present := map[string]bool{}
	for _, part := range parts {
		present[part.Name] = true
	}
	for folder, entries := range sides {
		for _, entry := range entries {
			if !present[entry.Name] {
				err = errors.Join(err, results.Sub(folder).Remove(ctx, entry.Name))
			}
		}
	}
	return err
}
