package store

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

// Dir is a Store on a file system.
type Dir string

func (d Dir) String() string { return string(d) }

// Sub implements Store.
func (d Dir) Sub(name string) Store { return Dir(d.path(name)) }

func (d Dir) path(name string) string { return filepath.Join(string(d), filepath.FromSlash(name)) }

// Make creates the folder ahead of its first file.
func (d Dir) Make() error { return atomicfile.MkdirAll(string(d), 0o777) }

// Create implements Store.
func (d Dir) Create(_ context.Context, name string, fill func(io.Writer) error) error {
	return publish(d.path(name), fill, renameNew)
}

// Replace implements Store.
func (d Dir) Replace(_ context.Context, name string, fill func(io.Writer) error) error {
	return publish(d.path(name), fill, os.Rename)
}

func publish(path string, fill func(io.Writer) error, rename func(from, to string) error) error {
	dir := filepath.Dir(path)
	if err := atomicfile.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, atomicfile.TempPrefix)
	if err != nil {
		return err
	}
	defer atomicfile.Discard(f)
	buffer := bufio.NewWriterSize(f, 256<<10)
	for _, step := range []func() error{
		func() error { return fill(buffer) }, buffer.Flush, func() error { return f.Chmod(0o644) }, f.Sync,
		func() error { return rename(f.Name(), path) },
	} {
		if err := step(); errors.Is(err, fs.ErrExist) {
			// The caller may rely on the other writer's file, whose name may not be synced yet.
			return cmp.Or(atomicfile.Sync(dir), err)
		} else if err != nil {
			return err
		}
	}
	return atomicfile.Sync(dir)
}

// renameNew gives a file a name that must be free, in the best way that the file system has.
func renameNew(from, to string) error {
	err := renameExclusive(from, to)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		err = os.Link(from, to)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		if _, statErr := os.Lstat(to); errors.Is(statErr, fs.ErrNotExist) {
			err = os.Rename(from, to)
		}
	}
	return err
}

type localFile struct {
	*os.File
	size int64
}

func (f localFile) Size() int64 { return f.size }

// Open implements Store.
func (d Dir) Open(_ context.Context, name string) (File, error) {
	f, err := os.Open(d.path(name))
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return localFile{f, info.Size()}, nil
}

// List implements Store.
func (d Dir) List(_ context.Context, prefix string) ([]Entry, error) {
	all, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var entries []Entry
	for _, entry := range all {
		if name := entry.Name(); strings.HasPrefix(name, prefix) && !entry.IsDir() && !strings.HasPrefix(name, atomicfile.TempPrefix) {
			if info, err := entry.Info(); err == nil {
				entries = append(entries, Entry{Name: name, Size: info.Size(), Modified: info.ModTime()})
			} else if !errors.Is(err, fs.ErrNotExist) {
				return nil, err
			}
		}
	}
	return entries, err
}

// Remove implements Store.
func (d Dir) Remove(_ context.Context, name string) error {
	if err := os.Remove(d.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
