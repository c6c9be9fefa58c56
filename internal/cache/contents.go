package cache

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrDeleted says that someone has deleted an entry, or part of it, while it was in use. Get builds it again.
var ErrDeleted = errors.New("the cache was deleted while it was in use")

const (
	// listPrefix starts the name of the file in which an entry lists its contents.
	listPrefix = ".contents-"
	// listedMode marks the folder of an entry that was given a list. Those of 0.1.0 have none.
	listedMode = fs.ModeSticky
	// listNames is how many names are tried for a list.
	listNames = 1000
)

// contents has what lies directly in an entry: a file's size, or a folder's links, which count its subfolders.
type contents map[string]int64

func measureChild(dir *os.File, name string) (int64, error) {
	var stat unix.Stat_t
	err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return int64(stat.Nlink), err
	}
	return stat.Size, err
}

// survey returns the names in the order of the folder itself.
func survey(path string) (names []string, found contents, err error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = dir.Close() }()
	names, err = dir.Readdirnames(0)
	found = contents{}
	for _, name := range names {
		size, gone := measureChild(dir, name)
		found[name], err = size, errors.Join(err, gone)
	}
	return names, found, err
}

func listPath(dir string, n int) string { return filepath.Join(dir, fmt.Sprint(listPrefix, n)) }

// beginList comes before a build, so that finishList can tell if anyone has been deleting meanwhile.
func beginList(dir string) error { return os.WriteFile(listPath(dir, 0), nil, 0o644) }

// finishList writes the list, under a name that comes first in the folder. `rm -r` and its
// like then delete it first, so an entry that still has it has lost nothing to them.
func finishList(dir string) error {
	names, found, err := survey(dir)
	if err != nil {
		return err
	}
	delete(found, filepath.Base(listPath(dir, 0)))
	n := 0
	for ; err == nil && n < listNames && len(names) > 0 && !strings.HasPrefix(names[0], listPrefix); n++ {
		if err = os.Rename(listPath(dir, n), listPath(dir, n+1)); err == nil {
			names, _, err = survey(dir)
		}
	}
	if err != nil {
		return err
	}
	list, err := os.OpenFile(listPath(dir, n), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err == nil {
		err = os.Chmod(dir, info.Mode()|listedMode)
	}
	return errors.Join(err, json.NewEncoder(list).Encode(found), list.Close())
}

// readContents learns what the entry must hold.
func (e *Entry) readContents() (err error) {
	var names []string
	if e.folder, err = e.hold.Stat(); err != nil {
		return err
	} else if names, e.contents, err = survey(e.Path); err != nil || e.folder.Mode()&listedMode == 0 {
		return err
	}
	at := slices.IndexFunc(names, func(name string) bool { return strings.HasPrefix(name, listPrefix) })
	if at < 0 {
		return fs.ErrNotExist
	}
	text, err := os.ReadFile(filepath.Join(e.Path, names[at]))
	if err == nil && (json.Unmarshal(text, &e.contents) != nil || !e.intact()) {
		return fs.ErrNotExist
	}
	return err
}

func (e *Entry) intact() bool {
	if now, err := os.Stat(e.Path); err != nil || !os.SameFile(e.folder, now) {
		return false
	}
	for name, least := range e.contents {
		if size, err := measureChild(e.hold, name); err != nil || size < least {
			return false
		}
	}
	return true
}

// Check says why nothing can be built in the cache at present.
func (c *Cache) Check() error {
	err := os.MkdirAll(c.Dir, 0o700)
	if err == nil {
		var probe *os.File
		// Evict clears one that a kill leaves.
		if probe, err = os.CreateTemp(c.Dir, "*"+lockSuffix); err == nil {
			_, err = probe.WriteString("\n")
			_, _ = probe.Close(), os.Remove(probe.Name())
		}
	}
	if err != nil {
		return fmt.Errorf("the cache cannot be written: %w; make %s a folder with room in it", err, c.Dir)
	}
	return nil
}
