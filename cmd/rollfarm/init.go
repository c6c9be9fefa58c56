package main

import (
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
)

//go:embed init_job.yaml
var firstJob []byte

func newInitCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "init [DIR|FILE.yaml]",
		Short: "Write a working job to start from, by default job.yaml",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := filepath.Join(args...)
			if kind := filepath.Ext(path); kind != ".yaml" && kind != ".yml" {
				path = filepath.Join(path, "job.yaml")
			}
			if err := writeNew(path, firstJob); errors.Is(err, fs.ErrExist) {
				return usagef("%s exists already; name another file or folder", path)
			} else if err != nil {
				return usagef("cannot write the job: %w", err)
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "Wrote %s. Run it with:\n  rollfarm run %[1]s --out results\n", path)
			return err
		},
	}
}

// writeNew replaces no file, and leaves none cut short.
func writeNew(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Close()); err != nil {
		_ = os.Remove(path)
	}
	return err
}
