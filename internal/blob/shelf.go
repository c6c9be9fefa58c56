package blob

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/store"
)

// Shelf is a Source and Sink in a store, which several servers may share.
type Shelf struct {
	store store.Store
	// local is the store's own folder, if it is one. The cache is then not used.
	local Dir
	cache *cache
}

// NewShelf keeps blobs in s, and copies of a remote store's in cacheDir.
// Each folder must be for the shelf alone: s is closed to other users, and cacheDir is trimmed.
func NewShelf(s store.Store, cacheDir Dir) *Shelf {
	local, _ := s.(store.Dir)
	return &Shelf{store: s, local: Dir(local), cache: &cache{dir: cacheDir, limit: maxCacheBytes}}
}

// Put implements Sink. The content is durable in the store when it returns.
func (s *Shelf) Put(ctx context.Context, r io.Reader) (string, int64, error) {
	if s.local != "" {
		return s.putLocal(ctx, r)
	}
	f, digest, size, err := s.cache.dir.spool(r)
	if err != nil {
		return "", 0, err
	}
	defer atomicfile.Discard(f)
	has, err := s.Has(ctx, digest)
	if err == nil && !has {
		err = s.store.Create(ctx, digest[len(prefix):], func(w io.Writer) error {
			_, err := io.Copy(w, io.NewSectionReader(f, 0, size))
			return err
		})
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return "", 0, err
	}
	_ = s.cache.keep(f, digest, size) // it can be fetched again
	return digest, size, nil
}

func (s *Shelf) putLocal(ctx context.Context, r io.Reader) (string, int64, error) {
	dir := string(s.local)
	// Blobs hold hidden tests, so their folder is closed. Those above it hold results, and are not.
	if info, err := os.Stat(dir); err != nil || info.Mode().Perm() != 0o700 {
		if err := store.Dir(dir).Make(); err != nil {
			return "", 0, err
		}
		if err := os.Chmod(dir, 0o700); err != nil {
			return "", 0, err
		}
	}
	digest, size, err := s.local.Put(ctx, r)
	if err != nil {
		return "", 0, err
	}
	// Another writer of the same bytes may have named them, and not yet synced the name.
	return digest, size, atomicfile.Sync(dir)
}

// Size returns a blob's size without fetching it. The error wraps fs.ErrNotExist for an unknown digest.
func (s *Shelf) Size(ctx context.Context, digest string) (int64, error) {
	name, err := fileName(digest)
	if err != nil {
		return 0, err
	}
	if s.local != "" {
		info, err := os.Stat(filepath.Join(string(s.local), name))
		if err != nil {
			return 0, err
		}
		return info.Size(), nil
	}
	entries, err := s.store.List(ctx, name)
	if err != nil {
		return 0, err
	}
	if len(entries) == 0 || entries[0].Name != name {
		return 0, fmt.Errorf("blob %s: %w", digest, fs.ErrNotExist)
	}
	return entries[0].Size, nil
}

// Has reports whether the store, and so every server, has a blob.
func (s *Shelf) Has(ctx context.Context, digest string) (bool, error) {
	_, err := s.Size(ctx, digest)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// Open implements Source.
func (s *Shelf) Open(ctx context.Context, digest string) (*os.File, error) {
	name, err := fileName(digest)
	if err != nil {
		return nil, err
	}
	if s.local != "" {
		return s.local.Open(ctx, digest)
	}
	f, _, err := s.cache.fetches.Open(ctx, s.cache.dir, digest, func() (*os.File, error) { return s.fetch(ctx, name) })
	return f, err
}

func (s *Shelf) fetch(ctx context.Context, name string) (*os.File, error) {
	remote, err := s.store.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = remote.Close() }()
	f, digest, size, err := s.cache.dir.spool(inLargeReads(remote))
	if err != nil {
		return nil, fmt.Errorf("fetch blob %s: %w", name, err)
	}
	defer atomicfile.Discard(f)
	if digest != prefix+name {
		return nil, fmt.Errorf("%s/%s is damaged; remove it and submit the job again", s.store, name)
	}
	// Opened first, since the cache may drop it at any time.
	opened, err := os.Open(f.Name())
	if err != nil {
		return nil, err
	}
	if err := s.cache.keep(f, digest, size); err != nil {
		return nil, errors.Join(err, opened.Close())
	}
	return opened, nil
}

// inLargeReads is for a file whose every read is a request.
func inLargeReads(f store.File) io.Reader {
	// The bare struct hides WriteTo, which would pass the buffer by.
	return struct{ io.Reader }{bufio.NewReaderSize(io.NewSectionReader(f, 0, f.Size()), int(min(f.Size(), 8<<20)))}
}
