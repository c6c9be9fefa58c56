package blob

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

const (
	maxCacheBytes = 8 << 30
	// leastCost is what the smallest file takes of a disk.
	leastCost = 4 << 10
	// abandonedAfter is when an unfinished file is taken to be a dead process's.
	abandonedAfter = time.Hour
)

// cache holds verified copies of the blobs that were used last.
type cache struct {
	dir   Dir
	limit int64

	fetches Fetches

	trimming sync.Mutex
	room     int64 // what may be added before the folder is counted again
}

// keep gives a spooled file its name, once there is room for it.
func (c *cache) keep(f *os.File, digest string, size int64) error {
	if err := f.Sync(); err != nil {
		return err
	}
	c.trimming.Lock()
	defer c.trimming.Unlock()
	cost := max(size, leastCost)
	if c.room < cost {
		// An eighth more is freed, so that a full cache is not counted for each blob.
		c.room = c.limit - c.trim(c.limit-c.limit/8-cost)
	}
	c.room -= cost
	return os.Rename(f.Name(), filepath.Join(string(c.dir), digest[len(prefix):]))
}

// trim removes the oldest blobs until at most target bytes are left, and returns what is.
func (c *cache) trim(target int64) (total int64) {
	entries, _ := os.ReadDir(string(c.dir)) // what cannot be listed cannot be trimmed
	var blobs []fs.FileInfo
	for _, entry := range entries {
		switch info, err := entry.Info(); {
		case err != nil:
		case Valid(prefix + entry.Name()):
			blobs, total = append(blobs, info), total+max(info.Size(), leastCost)
		case strings.HasPrefix(entry.Name(), atomicfile.TempPrefix) && time.Since(info.ModTime()) > abandonedAfter:
			_ = os.Remove(filepath.Join(string(c.dir), entry.Name()))
		}
	}
	slices.SortFunc(blobs, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range blobs {
		if total > target && os.Remove(filepath.Join(string(c.dir), info.Name())) == nil {
			total -= max(info.Size(), leastCost)
		}
	}
	return total
}
