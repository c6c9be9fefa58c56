// Package cache keeps folders that are costly to build. Each is built once,
// appears whole or not at all, and is safe from eviction while it is held.
// Processes share a cache through file locks, which die with their holder.
package cache

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

const (
	lockSuffix       = ".lock"
	unfinishedSuffix = ".unfinished"
)

// Cache is a folder of entries.
type Cache struct {
	Dir string
	// Remove deletes a folder, which may hold other users' files. Nil means os.RemoveAll.
	Remove func(path string) error
	// Built, if set, is called after each new entry, while that entry is held.
	Built func()

	evicting sync.Mutex
	measured map[string]measured
}

// Entry is a held folder. Its content must not be changed.
type Entry struct {
	Path string
	hold *os.File

	folder   fs.FileInfo
	contents contents
	holdings *Holdings
}

// Close lets the entry be evicted.
func (e *Entry) Close() error {
	e.holdings.remove(e)
	now := time.Now()
	_ = os.Chtimes(e.Path, now, now) // it was in use until now
	return e.hold.Close()
}

// Digest identifies inputs by their JSON, as 64 hex digits.
func Digest(inputs ...any) string {
	text, err := json.Marshal(inputs)
	if err != nil {
		panic(err) // only a type that JSON cannot hold gets here
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// Get holds the entry called name. If there is none, or it has lost files, build fills a new folder that becomes it.
func (c *Cache) Get(ctx context.Context, name string, build func(dir string) error) (*Entry, error) {
	holdings := holdingsOf(ctx)
	entry, err := c.get(ctx, name, func(dir string) error {
		err := build(dir)
		return cmp.Or(holdings.Verify(), err) // what was made from a deleted entry is wrong, and so is its failure
	})
	if err == nil {
		holdings.add(entry)
	}
	return entry, err
}

func (c *Cache) get(ctx context.Context, name string, build func(dir string) error) (*Entry, error) {
	if entry, err := c.Find(name); !errors.Is(err, fs.ErrNotExist) {
		return entry, err
	}
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return nil, err
	}
	path := filepath.Join(c.Dir, name)
	unlock, err := lockBuild(ctx, path)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if entry, err := c.Find(name); !errors.Is(err, fs.ErrNotExist) {
		return entry, err // built while we waited
	}
	if err := c.build(path, build); err != nil {
		return nil, err
	}
	entry, err := c.Find(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: %s", ErrDeleted, path)
	} else if err == nil && c.Built != nil {
		c.Built()
	}
	return entry, err
}

// Find holds an entry that is whole, or fails with fs.ErrNotExist.
func (c *Cache) Find(name string) (*Entry, error) {
	path := filepath.Join(c.Dir, name)
	hold, err := openLocked(path, os.O_RDONLY, unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	entry := &Entry{Path: path, hold: hold}
	if err := entry.readContents(); err != nil {
		_ = hold.Close()
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	now := time.Now()
	_ = os.Chtimes(path, now, now) // eviction goes by this
	return entry, nil
}

func (c *Cache) build(path string, build func(dir string) error) error {
	dir := path + unfinishedSuffix
	err := c.remove(dir)
	if os.Rename(path, dir) == nil { // what is left of one that has lost files
		err = c.remove(dir)
	}
	if err = cmp.Or(err, os.Mkdir(dir, 0o755), beginList(dir)); err != nil {
		return err
	}
	err = build(dir)
	if _, gone := os.Stat(listPath(dir, 0)); gone != nil {
		err = fmt.Errorf("%w: %s", ErrDeleted, dir)
	}
	if err == nil {
		err = finishList(dir)
	}
	if err == nil {
		err = syncTree(dir)
	}
	if err == nil {
		err = os.Rename(dir, path)
	}
	if err != nil {
		_ = c.remove(dir)
		return err
	}
	return atomicfile.Sync(c.Dir)
}

func (c *Cache) remove(path string) error {
	if err := os.RemoveAll(path); err == nil || c.Remove == nil {
		return err
	}
	return c.Remove(path)
}

// syncTree flushes a few files one by one, and a whole tree with its filesystem.
func syncTree(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			f, err := os.Open(dir)
			if err != nil {
				return err
			}
			return errors.Join(syncFileSystem(f), f.Close())
		}
		err = errors.Join(err, atomicfile.Sync(filepath.Join(dir, entry.Name())))
	}
	return errors.Join(err, atomicfile.Sync(dir))
}

// lockBuild waits for the sole right to build or remove path.
func lockBuild(ctx context.Context, path string) (unlock func(), err error) {
	for {
		unlock, err := tryLockBuild(path)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return unlock, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(50 * time.Millisecond): // a blocking flock could not be cancelled
		}
	}
}

func tryLockBuild(path string) (unlock func(), err error) {
	lock, err := openLocked(path+lockSuffix, os.O_RDONLY|os.O_CREATE, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return nil, err
	}
	return func() {
		_ = os.Remove(lock.Name())
		_ = lock.Close()
	}, nil
}

// openLocked locks what is at path now, not what its last holder took away.
func openLocked(path string, flag, how int) (*os.File, error) {
	for {
		f, err := os.OpenFile(path, flag, 0o600)
		if err != nil {
			return nil, err
		}
		if err := unix.Flock(int(f.Fd()), how); err != nil && err != unix.EINTR {
			_ = f.Close()
			return nil, fmt.Errorf("lock %s: %w", path, err)
		} else if err == nil {
			held, _ := f.Stat()
			if current, err := os.Stat(path); err == nil && os.SameFile(held, current) {
				return f, nil
			}
		}
		_ = f.Close()
	}
}

// WriteJSON stores value in a file of an entry that is being built.
func WriteJSON(dir, name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), text, 0o644)
}

// ReadJSON reads what WriteJSON stored. On failure it lets go of the entry.
func (e *Entry) ReadJSON(name string, value any) error {
	text, err := os.ReadFile(filepath.Join(e.Path, name))
	if err == nil {
		err = json.Unmarshal(text, value)
	}
	if err != nil {
		_ = e.Close()
		return fmt.Errorf("the cache entry %s is damaged: %w; delete it and run again", e.Path, err)
	}
	return nil
}
