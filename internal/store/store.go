// Package store keeps files in a directory or a bucket. No reader ever sees half of one.
package store

import (
	"context"
	"io"
	"time"
)

// Store is one folder. Names are relative to it, with slashes. It is safe for concurrent use.
type Store interface {
	// Create publishes what fill writes, durably. If the name is taken, the error wraps fs.ErrExist.
	Create(ctx context.Context, name string, fill func(io.Writer) error) error
	// Replace is Create for a name that may be taken.
	Replace(ctx context.Context, name string, fill func(io.Writer) error) error
	// Open gives a file whose reads ctx bounds. If it is missing, the error wraps fs.ErrNotExist.
	// If it is replaced meanwhile, reads give the old bytes or fail.
	Open(ctx context.Context, name string) (File, error)
	// List returns the files directly in the folder whose names start with prefix, in order.
	// A folder that was never written to is empty.
	List(ctx context.Context, prefix string) ([]Entry, error)
	// Remove succeeds for a missing file too.
	Remove(ctx context.Context, name string) error
	// Sub returns a folder inside this one, which is made on first use.
	Sub(name string) Store
	// String is the folder's path or URL, without credentials.
	String() string
}

// File is an open file.
type File interface {
	io.ReaderAt
	io.Closer
	Size() int64
}

// Entry describes a file.
type Entry struct {
	Name     string    `json:"name"`
	Size     int64     `json:"size"`
	Modified time.Time `json:"modified"`
}

// Bytes returns a fill function that writes data.
func Bytes(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// ReadAll returns a small file.
func ReadAll(ctx context.Context, s Store, name string) ([]byte, error) {
	f, err := s.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	data := make([]byte, f.Size())
	if n, err := f.ReadAt(data, 0); n < len(data) {
		return nil, err
	}
	return data, nil
}
