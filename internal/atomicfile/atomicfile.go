// Package atomicfile publishes files so that a crash leaves the old state or
// the new one, never a part.
package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// TempPrefix starts the name of every unfinished file. Readers of Parquet
// directories skip names that start with an underscore.
const TempPrefix = "_tmp-"

// Write calls fill with a temporary file, then publishes it as path.
func Write(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	f, err := os.CreateTemp(filepath.Dir(path), TempPrefix)
	if err != nil {
		return err
	}
	if err := errors.Join(fill(f), f.Chmod(mode)); err != nil {
		Discard(f)
		return err
	}
	return Publish(f, path)
}

// WriteBytes publishes data as path.
func WriteBytes(path string, mode fs.FileMode, data []byte) error {
	return Write(path, mode, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// Publish syncs and closes f, renames it to path and syncs the directory.
// On failure f is removed.
func Publish(f *os.File, path string) error {
	err := errors.Join(f.Sync(), f.Close())
	if err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		Discard(f)
		return err
	}
	return Sync(filepath.Dir(path))
}

// Discard closes and removes an unfinished file.
func Discard(f *os.File) {
	_ = f.Close()
	_ = os.Remove(f.Name())
}

// MkdirAll syncs each folder that gains one, or a loss of power could take the files along.
func MkdirAll(dir string, mode fs.FileMode) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || filepath.Dir(dir) == dir {
		return err
	}
	if err := MkdirAll(filepath.Dir(dir), mode); err != nil {
		return err
	}
	if err := os.Mkdir(dir, mode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return Sync(filepath.Dir(dir))
}

// Sync flushes a file or a directory to disk.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
