package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/orchestrator"
)

// damagedName is the folder that keeps damaged files, for whoever wants to salvage them.
const damagedName = "_damaged"

// setDamageAside takes away the files that cannot be read, so that their rollouts are missing again.
func (o *outDir) setDamageAside(ctx context.Context) error {
	found, err := orchestrator.FindDamage(ctx, o.results())
	if err != nil {
		return err
	}
	for _, damage := range found {
		names := []string{damage.Name}
		outcome := "Its rollouts keep their rewards without it; to run them again, delete " + damage.Part
		if damage.Name == damage.Part {
			outcome = "Its rollouts will run again"
			for _, table := range datasets.Tables {
				names = append(names, filepath.Join(table.Folder(), damage.Part))
			}
		}
		for _, name := range names {
			if err := o.setAside(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s is damaged, and cannot be moved away (%w); move it, and run again",
					filepath.Join(o.path, damage.Name), err)
			}
		}
		o.warnings = append(o.warnings, fmt.Sprintf("%s is damaged, and was moved to %s. %s",
			damage.Name, filepath.Join(o.path, damagedName), outcome))
	}
	return nil
}

// setAside gives a file a name that is new, and that no search for *.parquet finds.
func (o *outDir) setAside(name string) error {
	folder := filepath.Join(o.path, damagedName)
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return err
	}
	for n := 1; ; n++ {
		if to := filepath.Join(folder, fmt.Sprint(strings.ReplaceAll(name, "/", "-"), ".", n)); isMissing(to) {
			return os.Rename(filepath.Join(o.path, name), to)
		}
	}
}
