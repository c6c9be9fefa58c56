package image

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

const (
	maxLinks = 40
	maxName  = 255
	maxPath  = 4095
)

// fixedTime dates what has no time of its own. Zip files and wheels cannot hold 1970.
var fixedTime = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// node is an inode of a root filesystem whose content stays on disk. Hard links
// share one. Trees share nodes too, so only a directory is ever changed in place.
type node struct {
	kind byte // tar.TypeDir, TypeReg, TypeSymlink or TypeFifo
	attributes
	size     int64
	open     func() io.Reader
	target   string
	children map[string]*node
}

type attributes struct {
	mode int64
	owner
	modTime time.Time
	// implied says that a directory was made for what is in it, and nothing has described it.
	implied bool
}

type owner struct{ uid, gid int }

func newDir(who owner) *node {
	return &node{kind: tar.TypeDir, attributes: attributes{mode: 0o755, owner: who, modTime: fixedTime}, children: map[string]*node{}}
}

func newFile(mode int64, content []byte) *node {
	return &node{
		kind: tar.TypeReg, attributes: attributes{mode: mode, modTime: fixedTime},
		size: int64(len(content)), open: func() io.Reader { return bytes.NewReader(content) },
	}
}

func newLink(target string) *node {
	return &node{kind: tar.TypeSymlink, attributes: attributes{mode: 0o777, modTime: fixedTime}, target: target}
}

func (n *node) isDir() bool  { return n != nil && n.kind == tar.TypeDir }
func (n *node) isFile() bool { return n != nil && n.kind == tar.TypeReg }

func (n *node) child(name string) *node {
	if n == nil {
		return nil
	}
	return n.children[name]
}

func (n *node) names() []string {
	if n == nil {
		return nil
	}
	return slices.Sorted(maps.Keys(n.children))
}

// clone copies the directories, and shares the rest.
func (n *node) clone() *node {
	if !n.isDir() {
		return n
	}
	c := *n
	c.children = make(map[string]*node, len(n.children))
	for name, child := range n.children {
		c.children[name] = child.clone()
	}
	return &c
}

// head returns the first bytes of a file, and nothing for any other node.
func (n *node) head(limit int64) ([]byte, error) {
	if !n.isFile() {
		return nil, nil
	}
	return io.ReadAll(io.LimitReader(n.open(), limit))
}

// slot is a name in a directory.
type slot struct {
	dir  *node
	name string
}

// walk follows a path as the kernel would with n as the root, so nothing leads
// out of it. With a creator it makes a directory of whatever is missing;
// without, a missing path gives nil. It also returns the slots that lead there.
func (n *node) walk(name string, creator *owner) (*node, []slot, error) {
	var trail []slot
	at, links := n, 0
	for rest := strings.Split(name, "/"); len(rest) > 0; {
		part := rest[0]
		rest = rest[1:]
		switch {
		case part == "" || part == ".":
			continue
		case !at.isDir():
			at, rest = nil, nil
			continue
		case part == "..":
			if last := len(trail) - 1; last >= 0 {
				at, trail = trail[last].dir, trail[:last]
			}
			continue
		case len(part) > maxName || len(trail) > maxPath/2:
			return nil, nil, failf("the path %.200q is too long", name)
		}
		next := at.children[part]
		if next == nil && creator != nil {
			next = newDir(*creator)
			at.children[part], next.implied = next, true
		}
		if next == nil || next.kind != tar.TypeSymlink {
			at, trail = next, append(trail, slot{at, part})
			continue
		}
		if links++; links > maxLinks {
			return nil, nil, failf("%s leads through a loop of links", name)
		}
		if rest = append(strings.Split(next.target, "/"), rest...); path.IsAbs(next.target) {
			at, trail = n, nil
		}
	}
	if creator != nil && !at.isDir() {
		return nil, nil, failf("%s cannot be a directory: a file is in the way", path.Clean(name))
	}
	return at, trail, nil
}

// find returns what a path leads to, or nil.
func (n *node) find(name string) *node {
	found, _, _ := n.walk(name, nil)
	return found
}

func (n *node) makeDirs(name string, creator owner) (*node, error) {
	dir, _, err := n.walk(name, &creator)
	return dir, err
}

// put sets what is at a clean, absolute path other than "/".
func (n *node) put(name string, child *node) error {
	dir, err := n.makeDirs(path.Dir(name), owner{})
	if err == nil {
		dir.children[path.Base(name)] = child
	}
	return err
}

// each visits all below n, parents first and in order of name.
func (n *node) each(prefix string, visit func(name string, at slot, child *node)) {
	for _, base := range n.names() {
		child := n.children[base]
		visit(prefix+base, slot{n, base}, child)
		child.each(prefix+base+"/", visit)
	}
}
