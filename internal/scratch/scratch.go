// Package scratch makes files that cannot outlive the process.
package scratch

import (
	"errors"
	"os"
)

// File returns an empty file that has no name, on the disk of dir. An empty dir means os.TempDir.
func File(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "rollfarm-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}
