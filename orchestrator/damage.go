package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// ErrDamaged marks a file whose content is to blame, so that reading it again will not help.
var ErrDamaged = errors.New("it is damaged")

// asDamage marks a failure to parse a file, but not one to read it, nor a format of another version.
func asDamage(err error) error {
	if err == nil || errors.As(err, new(*fs.PathError)) || errors.Is(err, datasets.ErrOtherSchema) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrDamaged, err)
}

// Damage is a file of results that cannot be read to its end.
type Damage struct {
	// Name is relative to the job's folder.
	Name string
	// Part is the name of the part that it is, or whose side file it is.
	Part string
}

// FindDamage reads every part and side file whole, since a sound footer says nothing of the pages before it.
func FindDamage(ctx context.Context, results store.Store) (found []Damage, _ error) {
	entries, err := results.List(ctx, "part-")
	if err != nil {
		return nil, fmt.Errorf("list the results in %s: %w", results, err)
	}
	for _, entry := range entries {
		if _, _, isPart := parsePartName(entry.Name); !isPart {
			continue
		}
		var counts tasks.Counts
		l, err := readPart(ctx, results, entry.Name, func(_ int64, row tasks.Result) { counts.Add(row) })
		if errors.Is(err, ErrDamaged) || err == nil && counts != l.Tally.Counts {
			found = append(found, Damage{entry.Name, entry.Name})
			continue
		} else if err != nil {
			return nil, err
		}
		for _, table := range tablesIn(l.Tables) {
			name := path.Join(table.Folder(), entry.Name)
			if err := readSideFile(ctx, results, table, name); errors.Is(err, ErrDamaged) {
				found = append(found, Damage{name, entry.Name})
			} else if err != nil && !errors.Is(err, fs.ErrNotExist) { // its owner may delete it
				return nil, fmt.Errorf("read %s: %w", pathOf(results, name), err)
			}
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	return found, nil
}

func readSideFile(ctx context.Context, results store.Store, table datasets.Table, name string) error {
	f, err := results.Open(ctx, name)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	side, err := datasets.OpenPart(f, f.Size())
	if err == nil {
		err = table.Attach(side, nil)
	}
	return asDamage(err)
}
