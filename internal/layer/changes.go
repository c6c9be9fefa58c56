package layer

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

// These bound the host memory and time that an index of hostile names takes.
const (
	maxEntries   = 500_000
	maxNameBytes = 64 << 20
	maxPath      = 4095
	maxDepth     = 128
)

// Kind is what an Entry leaves at its path.
type Kind int

// The kinds that are carried. Devices, pipes and sockets are not.
const (
	File Kind = iota
	Dir
	Link
	Deleted
)

// Entry is one changed path.
type Entry struct {
	Path   string // clean and absolute
	Kind   Kind
	Target string // of a Link
	// Fresh says that a Dir replaces what was at its path, rather than merging with it.
	Fresh bool
	// Elided says that a File's content was not kept; see Survey.
	Elided bool

	mode         int64
	uid, gid     int
	modTime      time.Time
	offset, size int64 // in the spool; hard links share them
}

// Changes is a set of changed paths in which nothing lies below a file, a link
// or a deletion. The zero value is empty.
type Changes struct {
	spool   *os.File
	entries map[string]Entry
}

// Spool keeps the hostile tar that fetch writes in a nameless file in dir, and
// indexes what of it is safe and within the roots. A tar that is malformed or
// past the limit gives process.ErrBroken or process.ErrTooLarge.
func Spool(dir string, roots []string, limit int64, fetch func(io.Writer) error) (*Changes, error) {
	f, err := scratch.File(dir)
	if err != nil {
		return nil, fmt.Errorf("spool the agent's changes: %w", err)
	}
	c := &Changes{spool: f, entries: map[string]Entry{}}
	if err = receive(f, limit, fetch); err == nil {
		err = c.index(roots)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close frees the spool, which clones share.
func (c *Changes) Close() {
	if c != nil && c.spool != nil {
		_ = c.spool.Close()
	}
}

func (c *Changes) index(roots []string) error {
	if _, err := c.spool.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var opaque []string
	r := tar.NewReader(c.spool)
	for count, nameBytes := 0, 0; ; count++ {
		h, err := r.Next()
		if err == io.EOF {
			break
		}
		if hostErr := (*fs.PathError)(nil); errors.As(err, &hostErr) {
			return err
		} else if err != nil {
			return malformed(err)
		}
		nameBytes += len(h.Name) + len(h.Linkname)
		if count >= maxEntries || nameBytes > maxNameBytes || strings.Count(h.Name, "/") > maxDepth {
			return fmt.Errorf("too many or too deep paths: %w", process.ErrTooLarge)
		}
		offset, err := c.spool.Seek(0, io.SeekCurrent)
		if err != nil {
			return err
		}
		name, ok := clean(h.Name)
		if ok && path.Base(name) == opaqueMarker {
			opaque = append(opaque, path.Dir(name))
		} else if e, valid := c.entry(h, name, offset); ok && valid && Within(e.Path, roots...) {
			old, seen := c.entries[e.Path]
			if seen && e.Kind == Deleted {
				continue // or a file with a whiteout's name could hide a change from screening
			}
			// A deletion and then a directory is how Part writes a Fresh one.
			e.Fresh = e.Kind == Dir && seen && (old.Kind != Dir || old.Fresh)
			c.entries[e.Path] = e
		}
	}
	for _, name := range opaque {
		if Within(name, roots...) {
			c.Refresh(name)
		}
	}
	for name := range c.entries {
		if c.above(name, func(e Entry) bool { return e.Kind != Dir }) {
			delete(c.entries, name)
		}
	}
	return nil
}

// entry keeps of a header only what is safe to carry.
func (c *Changes) entry(h *tar.Header, name string, offset int64) (Entry, bool) {
	e := Entry{Path: name, mode: h.Mode & 0o1777, uid: validID(h.Uid), gid: validID(h.Gid), modTime: h.ModTime}
	dir, base := path.Split(name)
	if gone, ok := strings.CutPrefix(base, whiteoutPrefix); ok {
		valid := gone != "" && gone != "." && gone != ".." && !strings.HasPrefix(gone, whiteoutPrefix)
		return Entry{Path: dir + gone, Kind: Deleted}, valid
	}
	switch h.Typeflag {
	case tar.TypeDir:
		e.Kind = Dir
		return e, true
	case tar.TypeSymlink:
		e.Kind, e.Target = Link, h.Linkname
		return e, e.Target != "" && len(e.Target) <= maxPath
	case tar.TypeLink:
		// Only to content that came in this tar, never to a file of the next sandbox.
		target, _ := clean(h.Linkname)
		e, ok := c.entries[target]
		e.Path = name
		return e, ok && (e.Kind == File || e.Kind == Link)
	case tar.TypeReg:
		for key := range h.PAXRecords {
			if strings.HasPrefix(key, "GNU.sparse.") {
				return e, false
			}
		}
		e.offset, e.size, e.Elided = offset, h.Size, h.PAXRecords[elidedRecord] != ""
		return e, true
	}
	return e, false
}

func validID(id int) int {
	if id < 0 || id >= 1<<31-1 {
		return 0
	}
	return id
}

// clean makes a tar's name absolute, and refuses one that climbs or hides below a whiteout.
func clean(name string) (string, bool) {
	abs := path.Clean("/" + name)
	ok := abs != "/" && len(abs) <= maxPath && !strings.Contains("/"+name+"/", "/../") &&
		!strings.Contains(path.Dir(abs), "/"+whiteoutPrefix)
	return abs, ok
}

func (c *Changes) above(name string, match func(Entry) bool) bool {
	for _, parent := range Parents(name) {
		if e, ok := c.entries[parent]; ok && match(e) {
			return true
		}
	}
	return false
}

// Entries returns the changes, parents first.
func (c *Changes) Entries() []Entry {
	entries := slices.Collect(maps.Values(c.entries))
	slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(a.Path, b.Path) })
	return entries
}

// Lookup returns the change at a path.
func (c *Changes) Lookup(name string) (Entry, bool) {
	e, ok := c.entries[name]
	return e, ok
}

// HoldsWork reports whether there is more than folders, empty files and Python's caches. It accepts nil.
func (c *Changes) HoldsWork() bool {
	if c == nil {
		return false
	}
	for _, e := range c.entries {
		empty := e.Kind == Dir || e.Kind == File && e.size == 0 && !e.Elided
		if !empty && !strings.Contains(e.Path, "/__pycache__/") {
			return true
		}
	}
	return false
}

// Content reads a File.
func (c *Changes) Content(e Entry) io.Reader { return io.NewSectionReader(c.spool, e.offset, e.size) }

// Clone returns a copy to edit, which is valid until c is closed.
func (c *Changes) Clone() *Changes { return &Changes{spool: c.spool, entries: maps.Clone(c.entries)} }

// Drop forgets the change at a path, but not those below it.
func (c *Changes) Drop(name string) { delete(c.entries, name) }

// Delete records that a path with no changes below it is gone.
func (c *Changes) Delete(name string) { c.set(Entry{Path: name, Kind: Deleted}) }

// Refresh makes a directory Fresh, so that nothing is written through a link that it replaces.
func (c *Changes) Refresh(name string) {
	e, ok := c.entries[name]
	if !ok || e.Kind == Deleted {
		e = Entry{Path: name, Kind: Dir, mode: 0o755}
	}
	if e.Kind == Dir && name != "/" {
		e.Fresh = true
		c.set(e)
	}
}

func (c *Changes) set(e Entry) {
	if c.entries == nil {
		c.entries = map[string]Entry{}
	}
	c.entries[e.Path] = e
}

// Part writes the changes, with OCI whiteouts for deletions.
func (c *Changes) Part(_ context.Context, w *tar.Writer) error {
	firstName := map[int64]string{}
	for _, e := range c.Entries() {
		if e.Kind == Deleted || e.Fresh {
			if err := writeWhiteout(w, e.Path); err != nil {
				return err
			}
		}
		// PAX holds any name and time, so no header of the agent's can fail here.
		h := &tar.Header{Name: e.Path[1:], Mode: e.mode, Uid: e.uid, Gid: e.gid, ModTime: e.modTime, Format: tar.FormatPAX}
		switch {
		case e.Kind == Deleted:
			continue
		case e.Kind == Dir:
			h.Typeflag, h.Name = tar.TypeDir, h.Name+"/"
		case e.Kind == Link:
			h.Typeflag, h.Linkname = tar.TypeSymlink, e.Target
		case firstName[e.offset] != "":
			h.Typeflag, h.Linkname = tar.TypeLink, firstName[e.offset]
		default:
			h.Typeflag, h.Size = tar.TypeReg, e.size
			firstName[e.offset] = h.Name
		}
		if err := w.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.CopyN(w, c.Content(e), h.Size); err != nil {
			return err
		}
	}
	return nil
}
