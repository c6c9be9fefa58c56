// Package blob stores immutable content under its digest, "sha256:" and 64 hex digits.
package blob

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

const prefix = "sha256:"

// Source opens stored content. The error wraps fs.ErrNotExist for an unknown digest.
type Source interface {
	Open(ctx context.Context, digest string) (*os.File, error)
}

// Sink stores content. Storing the same bytes twice, even at once, is harmless.
type Sink interface {
	Put(ctx context.Context, r io.Reader) (digest string, size int64, err error)
}

// Dir is a Source and Sink on a local directory, which is made on first use.
type Dir string

// Digest returns the digest of data.
func Digest(data []byte) string {
	sum := sha256.Sum256(data)
	return prefix + hex.EncodeToString(sum[:])
}

// Valid reports whether digest is spelled as Digest spells one.
func Valid(digest string) bool {
	name, ok := strings.CutPrefix(digest, prefix)
	return ok && len(name) == 2*sha256.Size && strings.Trim(name, "0123456789abcdef") == ""
}

func fileName(digest string) (string, error) {
	if !Valid(digest) {
		return "", fmt.Errorf("%.80q is not a digest", digest)
	}
	return digest[len(prefix):], nil
}

// Put implements Sink. The content is on disk when it returns.
func (d Dir) Put(_ context.Context, r io.Reader) (string, int64, error) {
	f, digest, size, err := d.spool(r)
	if err != nil {
		return "", 0, err
	}
	path := filepath.Join(string(d), digest[len(prefix):])
	if info, err := os.Stat(path); err == nil && info.Size() == size {
		atomicfile.Discard(f)
		return digest, size, nil
	}
	return digest, size, atomicfile.Publish(f, path)
}

// spool copies r to an unfinished file, which the caller discards.
func (d Dir) spool(r io.Reader) (f *os.File, digest string, size int64, err error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, "", 0, err
	}
	if f, err = os.CreateTemp(string(d), atomicfile.TempPrefix); err != nil {
		return nil, "", 0, err
	}
	hash := sha256.New()
	if size, err = io.Copy(io.MultiWriter(f, hash), r); err != nil {
		atomicfile.Discard(f)
		return nil, "", 0, err
	}
	return f, prefix + hex.EncodeToString(hash.Sum(nil)), size, nil
}

// Open implements Source.
func (d Dir) Open(_ context.Context, digest string) (*os.File, error) {
	name, err := fileName(digest)
	if err != nil {
		return nil, err
	}
	return os.Open(filepath.Join(string(d), name))
}
