package image

import (
	"archive/tar"
	"io"
	"path"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

const noRemoteAdd = "ADD from a URL or a repository is not supported; fetch it with RUN"

func isRemote(source string) bool {
	return strings.Contains(source, "://") || strings.HasPrefix(source, "git@")
}

// copying is all that a COPY or an ADD depends on, besides the stage's files.
type copying struct {
	instructions.SourcesAndDest
	Chown, Chmod string
	Unpack       bool
	// Origin is the digest of what is copied from, and IntoDir says that DestPath names a folder.
	Origin  string
	IntoDir bool
}

// copier carries one out.
type copier struct {
	copying
	*build
	root *node
	who  owner
	mode int64
	// copies keeps hard links together.
	copies map[*node]*node
}

type match struct {
	name string
	*node
}

func (d *dockerfile) copy(st *stage, from string, c copying) error {
	origin, err := d.origin(from)
	if err != nil {
		return err
	}
	mode, err := strconv.ParseUint(c.Chmod, 8, 12)
	if err != nil && c.Chmod != "" {
		return failf("--chmod=%s is not supported; write an octal mode such as 755", c.Chmod)
	}
	c.IntoDir = strings.HasSuffix(c.DestPath, "/") || path.Base(c.DestPath) == "."
	c.Origin, c.DestPath = origin.stack.Digest(), st.absolute(c.DestPath)
	return st.step(c, func(root *node) error {
		files, err := origin.tree()
		if err != nil {
			return err
		}
		who, err := lookUpOwner(root, c.Chown)
		if err != nil {
			return err
		}
		return (&copier{copying: c, build: d.build, root: root, who: who, mode: int64(mode), copies: map[*node]*node{}}).from(files)
	})
}

func (c *copier) from(files *node) error {
	var sources []match
	for _, pattern := range c.SourcePaths {
		if c.Unpack && isRemote(pattern) {
			return failf(noRemoteAdd)
		}
		matches, err := glob(files, pattern)
		if err != nil {
			return err
		}
		sources = append(sources, matches...)
	}
	for _, heredoc := range c.SourceContents {
		sources = append(sources, match{heredoc.Path, newFile(0o644, []byte(heredoc.Data))})
	}
	for _, source := range sources {
		var err error
		switch {
		case c.Unpack && isArchive(source.node):
			err = c.unpack(source.node)
		case source.isDir():
			err = c.merge(c.DestPath, source.node, c.root.find(c.DestPath) == nil)
		case c.IntoDir || c.root.find(c.DestPath).isDir():
			err = c.place(path.Join(c.DestPath, path.Base(source.name)), source.node)
		case len(sources) > 1:
			err = failf("to copy several files, end %s with /", c.DestPath)
		default:
			err = c.place(c.DestPath, source.node)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// glob follows links. As in BuildKit, a wildcard may match nothing, but a plain name must exist.
func glob(root *node, pattern string) (matches []match, err error) {
	clean := path.Clean("/" + pattern)
	if found := root.find(clean); found != nil {
		return []match{{clean, found}}, nil
	} else if !strings.ContainsAny(pattern, "*?[") {
		return nil, failf("%s is not found; check its name, the build's context and .dockerignore", pattern)
	}
	names := []string{"/"}
	for part := range strings.SplitSeq(clean[1:], "/") {
		var deeper []string
		for _, dir := range names {
			for _, base := range root.find(dir).names() {
				if ok, err := path.Match(part, base); err != nil {
					return nil, failf("%s: %v", pattern, err)
				} else if ok {
					deeper = append(deeper, path.Join(dir, base))
				}
			}
		}
		names = deeper
	}
	for _, name := range names {
		found := root.find(name)
		if found == nil { // a link that leads nowhere
			found = root.find(path.Dir(name)).child(path.Base(name))
		}
		matches = append(matches, match{name, found})
	}
	return matches, nil
}

func (c *copier) adjust(a attributes, kind byte) attributes {
	if c.Chown != "" {
		a.owner = c.who
	}
	if c.Chmod != "" && kind != tar.TypeSymlink {
		a.mode = c.mode
	}
	return a
}

// merge copies what a directory holds, and if asked its own attributes.
func (c *copier) merge(name string, source *node, describe bool) error {
	dir, err := c.root.makeDirs(name, c.who)
	if err != nil {
		return err
	}
	if describe {
		dir.attributes = c.adjust(source.attributes, source.kind)
	}
	for _, base := range source.names() {
		if child := source.children[base]; child.isDir() {
			below := path.Join(name, base)
			err = c.merge(below, child, !child.implied || c.root.find(below) == nil)
		} else {
			err = c.place(path.Join(name, base), child)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) place(name string, source *node) error {
	folder, base := path.Split(name)
	dir, err := c.root.makeDirs(folder, c.who)
	if err != nil {
		return err
	} else if dir.children[base].isDir() {
		return failf("a file cannot replace the directory %s", name)
	}
	if c.copies[source] == nil {
		copied := *source
		copied.attributes = c.adjust(source.attributes, source.kind)
		c.copies[source] = &copied
	}
	dir.children[base] = c.copies[source]
	return nil
}

func isArchive(n *node) bool {
	if !n.isFile() {
		return false
	}
	plain, err := decompress(n.open())
	if err != nil {
		return false
	}
	defer func() { _ = plain.Close() }()
	_, err = tar.NewReader(plain).Next()
	return err == nil
}

func (c *copier) unpack(archive *node) error {
	f, err := c.spool(func(w io.Writer) error { return unpack(w, archive.open()) })
	if err != nil {
		return err
	}
	c.held = append(c.held, f)
	files, err := readTree(f)
	if err != nil {
		return err
	}
	return c.merge(c.DestPath, files, false)
}
