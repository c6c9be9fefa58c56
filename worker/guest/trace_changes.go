package guest

import (
	"bytes"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

// comparison finds what differs between two surveys, with the image below both.
type comparison struct {
	*agent
	before, now  *survey
	changes      []process.Change
	seen         map[string]bool
	hashed, sent int64
	partial      bool
}

// changedFiles compares with what markFiles noted. For a completion it lists the files that nobody owns.
func (a *agent) changedFiles(completion bool) (_ []process.Change, partial bool) {
	c := comparison{agent: a, before: a.given.Swap(nil), now: a.survey(), seen: map[string]bool{}}
	if completion {
		c.before = &survey{}
	} else if c.before == nil {
		return nil, false
	}
	c.now.deadline = time.Now().Add(maxScanTime)
	for _, name := range slices.Sorted(maps.Keys(c.now.stamps)) {
		file := c.now.stamps[name]
		old, known := c.before.stamps[name]
		switch {
		case file == old || !known && c.before.partial || c.full():
		case completion:
			if file.uid == nobody && file.hasContent() {
				c.compare(name)
			}
		case !file.is(unix.S_IFDIR):
			c.compare(name)
			if !known || old.is(unix.S_IFDIR) {
				c.hiddenBelow(name)
			}
		default:
			c.compare(name) // it may have been a file
			if old.inode != file.inode {
				c.hiddenBelow(name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.before.stamps)) {
		if _, remains := c.now.stamps[name]; !remains && !c.now.partial && !c.full() {
			c.compare(name)
		}
	}
	slices.SortFunc(c.changes, func(a, b process.Change) int { return strings.Compare(a.Path, b.Path) })
	return c.changes, c.partial || c.before.partial || c.now.partial
}

func (c *comparison) full() bool {
	full := len(c.changes) >= maxChanges || time.Now().After(c.now.deadline)
	c.partial = c.partial || full
	return full
}

// hiddenBelow finds the image's files that went with a folder, even if another has taken its place.
func (c *comparison) hiddenBelow(dir string) {
	if info, err := c.lower.Lstat(dir); err != nil || !info.IsDir() {
		return
	}
	children, _ := listDir(c.lower, dir)
	for _, child := range children {
		name := path.Join(dir, child)
		_, covered := c.now.stamps[name]
		if old, known := c.before.stamps[name]; covered || known && !old.is(unix.S_IFDIR) {
			continue
		}
		if _, err := c.plain.root.Lstat(name); err == nil && c.now.stamps[dir].is(unix.S_IFDIR) || c.full() {
			return // the image shows through here
		}
		c.compare(name)
		c.hiddenBelow(name)
	}
}

func (c *comparison) compare(name string) {
	if c.seen[name] {
		return
	}
	c.seen[name] = true
	file := c.now.stamps[name]
	old, laid := c.before.stamps[name]
	before, oldDigest := c.before.contents[name], ""
	if !laid {
		if info, err := c.lower.Lstat(name); err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			old = stamp{size: stat.Size, mode: stat.Mode, uid: stat.Uid}
		}
		if old.hasContent() && (old.size <= maxText || old.size == file.size) {
			before, oldDigest = readContent(c.lower, name, old, c.budget(old))
		}
	}
	change := process.Change{Path: "/" + name, Existed: old.hasContent(), Exists: file.hasContent()}
	after := []byte{}
	if change.Exists {
		after, change.SHA256 = readContent(c.upper, name, file, c.budget(file))
		change.Size = file.size
	}
	if !change.Existed {
		before = []byte{}
	}
	same := before != nil && after != nil && bytes.Equal(before, after) || oldDigest != "" && oldDigest == change.SHA256
	if !change.Existed && !change.Exists || same && old.mode == file.mode && old.uid == file.uid {
		return
	}
	if size := int64(len(before) + len(after)); isText(before) && isText(after) && c.sent+size <= maxTextSent {
		change.Before, change.After, c.sent = string(before), string(after), c.sent+size
	}
	change.Path = strings.ToValidUTF8(change.Path, "\uFFFD")
	c.changes = append(c.changes, change)
}

// budget returns how much may be read of a file, and counts it as read.
func (c *comparison) budget(file stamp) int64 {
	if c.hashed+file.size > maxHashed || file.size > maxHashed {
		return 0
	}
	c.hashed += file.size
	return file.size
}

func isText(content []byte) bool {
	return content != nil && utf8.Valid(content) && bytes.IndexByte(content, 0) < 0
}
