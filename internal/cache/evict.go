package cache

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what Evict did and left. Sizes are the bytes of disk really used.
type Usage struct {
	Removed int   `json:"removed"`
	Freed   int64 `json:"freed_bytes"`
	Kept    int   `json:"kept"`
	Size    int64 `json:"kept_bytes"`
	// Held counts the entries that were due to go, but are in use.
	Held int `json:"in_use"`
}

type measured struct {
	path  string
	inode uint64
	used  time.Time
	size  int64
}

// Evict clears what killed builds left, and then removes entries, least
// recently used first, until the rest fit in budget bytes. An entry that is
// held or being built always stays.
func (c *Cache) Evict(budget int64) (Usage, error) {
	c.evicting.Lock()
	defer c.evicting.Unlock()
	usage, err := c.clearLeftovers()
	entries, listErr := c.measure()
	err = errors.Join(err, listErr)
	for _, entry := range entries {
		usage.Kept++
		usage.Size += entry.size
	}
	for _, entry := range entries {
		if usage.Size <= budget && budget > 0 {
			break
		}
		switch failure := c.evict(entry.path); {
		case errors.Is(failure, unix.EWOULDBLOCK):
			usage.Held++
		case failure == nil:
			usage.Removed++
			usage.Freed += entry.size
			fallthrough
		case errors.Is(failure, fs.ErrNotExist): // another process was first
			usage.Kept--
			usage.Size -= entry.size
		default:
			err = errors.Join(err, failure)
		}
	}
	return usage, err
}

// evict renames the entry first, so that a kill leaves no half of it to be found.
func (c *Cache) evict(path string) error {
	unlock, err := tryLockBuild(path)
	if err != nil {
		return err
	}
	defer unlock()
	hold, err := openLocked(path, os.O_RDONLY, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return err
	}
	doomed := path + unfinishedSuffix
	if err = c.remove(doomed); err == nil {
		err = os.Rename(path, doomed)
	}
	if err = errors.Join(err, hold.Close()); err != nil {
		return err
	}
	return c.remove(doomed)
}

func (c *Cache) clearLeftovers() (usage Usage, err error) {
	listed, _ := os.ReadDir(c.Dir) // measure reports a failure
	for _, left := range listed {
		suffix := filepath.Ext(left.Name())
		if suffix != lockSuffix && suffix != unfinishedSuffix {
			continue
		}
		path := filepath.Join(c.Dir, strings.TrimSuffix(left.Name(), suffix))
		unlock, busy := tryLockBuild(path)
		if busy != nil {
			continue
		}
		if _, missing := os.Lstat(path + unfinishedSuffix); missing == nil {
			size := blocksUsed(path + unfinishedSuffix)
			if failure := c.remove(path + unfinishedSuffix); failure != nil {
				err = errors.Join(err, failure)
			} else {
				usage.Removed++
				usage.Freed += size
			}
		}
		unlock()
	}
	return usage, err
}

// measure lists the entries, least recently used first. Entries never change,
// so each tree is walked once.
func (c *Cache) measure() ([]measured, error) {
	listed, err := os.ReadDir(c.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var entries []measured
	known := c.measured
	c.measured = map[string]measured{}
	for _, found := range listed {
		info, gone := found.Info()
		if gone != nil || !info.IsDir() || strings.HasSuffix(found.Name(), unfinishedSuffix) {
			continue
		}
		entry := measured{path: filepath.Join(c.Dir, found.Name()), inode: info.Sys().(*syscall.Stat_t).Ino, used: info.ModTime()}
		if before, ok := known[entry.path]; ok && before.inode == entry.inode {
			entry.size = before.size
		} else {
			entry.size = blocksUsed(entry.path)
		}
		c.measured[entry.path] = entry
		entries = append(entries, entry)
	}
	slices.SortFunc(entries, func(a, b measured) int { return cmp.Or(a.used.Compare(b.used), cmp.Compare(a.path, b.path)) })
	return entries, err
}

// blocksUsed counts neither holes nor a second link to a file, nor what it may not read.
func blocksUsed(dir string) (size int64) {
	linked := map[uint64]bool{}
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err == nil && unix.Lstat(path, &stat) == nil && !linked[stat.Ino] {
			size += stat.Blocks * 512
			if stat.Nlink > 1 {
				linked[stat.Ino] = true
			}
		}
		return nil
	})
	return size
}
