// Package home locates rollfarm's caches and state.
package home

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/cache"
)

// Dir is the folder that holds everything rollfarm keeps between runs.
type Dir string

// Open returns $ROLLFARM_HOME, or else rollfarm's folder in the user's cache,
// and makes it if it is missing.
func Open() (Dir, error) {
	dir := os.Getenv("ROLLFARM_HOME")
	if dir == "" {
		caches, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("find a folder for caches: %w; set ROLLFARM_HOME", err)
		}
		dir = filepath.Join(caches, "rollfarm")
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("make the folder for caches: %w; set ROLLFARM_HOME to a writable one", err)
	}
	return Dir(dir), nil
}

// Path joins names onto the folder.
func (d Dir) Path(names ...string) string {
	return filepath.Join(append([]string{string(d)}, names...)...)
}

// Cache holds what can be made again, such as images and snapshots.
func (d Dir) Cache() *cache.Cache { return &cache.Cache{Dir: d.Path("cache")} }

// Blobs is the store of plans and the files that they name.
func (d Dir) Blobs() blob.Dir { return blob.Dir(d.Path("blobs")) }
