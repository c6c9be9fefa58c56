// Package scratch makes files that cannot outlive the process.
package scratch

import (
	"errors"
	"io/fs"
	"os"
)

// File returns an empty file that has no name, on the disk of dir. An empty dir means os.TempDir.
// It makes dir again if that has gone, as a worker's does when someone clears the user's caches.
func File(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "rollfarm-")
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(dir, 0o700) == nil {
		f, err = os.CreateTemp(dir, "rollfarm-")
	}
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}
