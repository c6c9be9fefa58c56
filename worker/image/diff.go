package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
)

// writeDiff writes the layer that turns before into after: each path once,
// parents first, and a file before its other names. From nil, that is a whole root.
func writeDiff(ctx context.Context, w io.Writer, before, after *node) error {
	buffered := bufio.NewWriterSize(w, 256<<10)
	d := differ{ctx: ctx, out: tar.NewWriter(buffered), first: map[*node]string{}, buffer: make([]byte, 256<<10)}
	if before != nil {
		d.findUnchanged(before, after)
	}
	if err := d.dir("", before, after); err != nil {
		return err
	}
	if err := d.out.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

type differ struct {
	ctx       context.Context
	out       *tar.Writer
	buffer    []byte
	first     map[*node]string
	unchanged map[*node]bool
}

// findUnchanged judges a file with all its names at once, so that hard links stay whole.
func (d *differ) findUnchanged(before, after *node) {
	d.unchanged = map[*node]bool{}
	was, became := map[*node]*node{}, map[*node]*node{}
	var compare func(before, after *node)
	compare = func(before, after *node) {
		for _, name := range after.names() {
			old, now := before.child(name), after.children[name]
			if now.isDir() {
				compare(old, now)
			} else if earlier, seen := was[now]; seen {
				d.unchanged[now] = d.unchanged[now] && (earlier == old || !now.isFile() && d.same(old, now))
			} else if was[now] = old; (became[old] == nil || !now.isFile()) && d.same(old, now) {
				d.unchanged[now], became[old] = true, now
			}
		}
	}
	compare(before, after)
}

func (d *differ) same(a, b *node) bool {
	if a == nil || a == b {
		return a == b
	}
	if a.kind != b.kind || a.mode != b.mode || a.owner != b.owner || !a.modTime.Equal(b.modTime) || a.size != b.size || a.target != b.target {
		return false
	}
	if a.size == 0 {
		return true
	}
	ra, rb, half := a.open(), b.open(), int64(len(d.buffer)/2)
	for left := a.size; left > 0; left -= half {
		pa, pb := d.buffer[:min(left, half)], d.buffer[half:half+min(left, half)]
		_, errA := io.ReadFull(ra, pa)
		_, errB := io.ReadFull(rb, pb)
		if errA != nil || errB != nil || !bytes.Equal(pa, pb) {
			return false // writing it will report a failure
		}
	}
	return true
}

func (d *differ) dir(prefix string, before, after *node) error {
	for _, base := range before.names() {
		// A sandbox would merge a directory into the link that it is to replace.
		if now := after.children[base]; now == nil || now.isDir() && !before.children[base].isDir() {
			if err := d.out.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: prefix + whiteoutPrefix + base}); err != nil {
				return err
			}
		}
	}
	for _, base := range after.names() {
		old, now := before.child(base), after.children[base]
		if strings.HasPrefix(base, whiteoutPrefix) || d.unchanged[now] {
			continue
		}
		if !now.isDir() || !d.same(old, now) {
			if err := d.write(prefix+base, now); err != nil {
				return fmt.Errorf("write /%s: %w", prefix+base, err)
			}
		}
		if now.isDir() {
			if err := d.dir(prefix+base+"/", old, now); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *differ) write(name string, n *node) error {
	h := &tar.Header{
		Typeflag: n.kind, Name: name, Linkname: n.target, Size: n.size,
		Mode: n.mode, Uid: n.uid, Gid: n.gid, ModTime: n.modTime, Format: tar.FormatPAX,
	}
	switch {
	case d.ctx.Err() != nil:
		return d.ctx.Err()
	case n.isDir():
		h.Name += "/"
	case d.first[n] != "":
		h.Typeflag, h.Linkname, h.Size = tar.TypeLink, d.first[n], 0
	case n.isFile():
		d.first[n] = name
	}
	if err := d.out.WriteHeader(h); err != nil || h.Size == 0 {
		return err
	}
	_, err := io.CopyBuffer(d.out, n.open(), d.buffer)
	return err
}
