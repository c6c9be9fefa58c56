package image

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"strings"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
	tarBlock       = 512
	// These bound what one layer can cost the host.
	maxLayerSize    = 128 << 30
	maxLayerEntries = 4_000_000
	maxLayerNames   = 512 << 20
)

// readTree indexes a tar, which must stay open while the tree is used.
func readTree(from io.ReaderAt) (*node, error) {
	root := newDir(owner{})
	return root, root.apply(from)
}

// apply lays an uncompressed OCI layer over the root n.
func (n *node) apply(layer io.ReaderAt) error {
	a := applier{root: n, written: map[slot]bool{}, devices: map[string]bool{}}
	stream := io.NewSectionReader(layer, 0, math.MaxInt64)
	entries := tar.NewReader(stream)
	position := func() int64 {
		at, _ := stream.Seek(0, io.SeekCurrent) // cannot fail
		return at
	}
	var start, bytesLeft, names int64 = 0, maxLayerSize, 0
	for count := 0; ; count++ {
		h, err := entries.Next()
		if err == io.EOF {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return damaged(err)
		}
		child := nodeFor(h)
		names += int64(len(h.Name) + len(h.Linkname))
		if bytesLeft -= max(h.Size, 0); bytesLeft < 0 || count >= maxLayerEntries || names > maxLayerNames {
			return failf("a layer holds more than %d GiB, %d files or %d MiB of names", maxLayerSize>>30, maxLayerEntries, maxLayerNames>>20)
		}
		header, data := start, position()
		if start = data; child.isFile() && !isSparse(h) {
			child.open = func() io.Reader { return io.NewSectionReader(layer, data, child.size) }
			start += child.size
		} else if h.Size > 0 {
			// Only the tar reader knows where the holes are, and where the entry ends.
			if child.isFile() {
				child.open = func() io.Reader { return openEntry(layer, header) }
			}
			if _, err := io.Copy(io.Discard, entries); err != nil {
				return damaged(err)
			}
			start = position()
		}
		start = (start + tarBlock - 1) &^ (tarBlock - 1)
		if err := a.entry(h, child); err != nil {
			return err
		}
	}
}

// damaged blames the tar, unless the host's disk failed.
func damaged(err error) error {
	if errors.As(err, new(*fs.PathError)) {
		return err
	}
	return failf("a tar is damaged: %v", err)
}

func isSparse(h *tar.Header) bool {
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return h.Size > 0
		}
	}
	return h.Typeflag == tar.TypeGNUSparse && h.Size > 0
}

func openEntry(layer io.ReaderAt, offset int64) io.Reader {
	entry := tar.NewReader(io.NewSectionReader(layer, offset, math.MaxInt64-offset))
	if _, err := entry.Next(); err != nil && !errors.Is(err, tar.ErrInsecurePath) {
		return failingReader{fmt.Errorf("read a sparse file: %w", err)}
	}
	return entry
}

type failingReader struct{ err error }

func (r failingReader) Read([]byte) (int, error) { return 0, r.err }

// nodeFor gives nil for a hard link, and for a device: those are the runtime's to provide.
func nodeFor(h *tar.Header) *node {
	n := &node{kind: h.Typeflag, attributes: attributes{mode: h.Mode & 0o7777, owner: owner{h.Uid, h.Gid}, modTime: h.ModTime}}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		n.kind, n.size = tar.TypeReg, h.Size
	case tar.TypeDir:
		n.children = map[string]*node{}
	case tar.TypeSymlink:
		n.target, n.mode = h.Linkname, 0o777
	case tar.TypeFifo:
	default:
		return nil
	}
	return n
}

type applier struct {
	root *node
	// written is what this layer brought, which its own whiteouts spare.
	written map[slot]bool
	// devices are those that were left out. So are their hard links.
	devices map[string]bool
}

func (a *applier) entry(h *tar.Header, child *node) error {
	folder, base := path.Split(path.Clean("/" + h.Name))
	if base == "" || h.Typeflag == tar.TypeXGlobalHeader || strings.Contains(folder, "/"+whiteoutPrefix) {
		return nil
	}
	if gone, ok := strings.CutPrefix(base, whiteoutPrefix); ok {
		if dir := a.root.find(folder); dir.isDir() && base == opaqueWhiteout {
			a.whiteOut(dir, dir.names()...)
		} else if dir.isDir() {
			a.whiteOut(dir, gone)
		}
		return nil
	}
	switch {
	case len(base) > maxName || len(folder)+len(base) > maxPath || len(h.Linkname) > maxPath:
		return failf("the path %.200q, or what it links to, is too long", h.Name)
	case h.Typeflag == tar.TypeSymlink && h.Linkname == "":
		return failf("the link %s has no target", h.Name)
	case h.Typeflag == tar.TypeChar, h.Typeflag == tar.TypeBlock:
		a.devices[folder+base] = true
	case h.Typeflag == tar.TypeLink:
		from, name := path.Split(path.Clean("/" + h.Linkname))
		if child = a.root.find(from).child(name); child == nil && !a.devices[from+name] || child.isDir() {
			return failf("%s is a hard link to %s, which is no file of the image", h.Name, h.Linkname)
		}
	}
	dir, trail, err := a.root.walk(folder, &owner{})
	if err != nil {
		return err
	}
	for _, step := range append(trail, slot{dir, base}) {
		a.written[step] = true
	}
	switch old := dir.children[base]; {
	case child == nil:
		delete(dir.children, base)
	case child.isDir() && old.isDir():
		old.attributes = child.attributes
	default:
		dir.children[base] = child
	}
	return nil
}

func (a *applier) whiteOut(dir *node, names ...string) {
	for _, name := range names {
		if child := dir.children[name]; !a.written[slot{dir, name}] {
			delete(dir.children, name)
		} else if child.isDir() {
			a.whiteOut(child, child.names()...)
		}
	}
}
