package sandbox

import (
	"archive/tar"
	"context"
	"io"
)

// EmptyRoot is a Root with no files.
type EmptyRoot struct{}

// Digest implements Root.
func (EmptyRoot) Digest() string { return "empty" }

// WriteTar implements Root.
func (EmptyRoot) WriteTar(_ context.Context, w io.Writer) error { return tar.NewWriter(w).Close() }
