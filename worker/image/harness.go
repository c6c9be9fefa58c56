package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

const harnessDir = "/agent"

// addHarness places a second image at harnessDir, in a layer that all task images share.
func (s *stage) addHarness(source tasks.Image) error {
	harness, err := s.open(source)
	if err != nil {
		return err
	}
	files, err := harness.tree()
	if err != nil {
		return err
	}
	// An agent's command needs a shell, which the task's image may lack.
	err = s.step([]any{"harness", files.find("/bin/sh") != nil}, func(root *node) error {
		delete(root.children, harnessDir[1:])
		if root.find("/bin/sh") != nil || root.find("/usr/bin/sh") != nil || files.find("/bin/sh") == nil {
			return nil
		}
		return root.put("/bin/sh", newLink(harnessDir+"/bin/sh"))
	})
	if err != nil {
		return err
	}
	searchPath := cmp.Or(harness.config.Env["PATH"], defaultPath)
	moved, err := s.cached(layerName("harness", harness.stack.Digest(), searchPath), func(tar io.Writer) error {
		r := relocator{from: files, to: files.clone(), searchPath: searchPath, loaders: map[*node]string{}}
		if err := r.relocate(); err != nil {
			return err
		}
		root := newDir(owner{})
		root.children[harnessDir[1:]] = r.to
		return writeDiff(s.ctx, tar, nil, root)
	})
	s.stack = append(s.stack, moved)
	return err
}

// relocator makes an image's programs run from harnessDir on its own loader and
// libraries. It edits files and sets no variable, since the task's programs,
// which a harness starts, would inherit one.
type relocator struct {
	from, to   *node
	searchPath string
	loaders    map[*node]string
}

func (r *relocator) relocate() (err error) {
	moved := map[*node]*node{}
	r.to.each("/", func(name string, at slot, n *node) {
		var failure error
		switch {
		case n.kind == tar.TypeSymlink:
			link := *n
			if reached := path.Join(harnessDir, path.Dir(name), n.target); path.IsAbs(n.target) {
				link.target = harnessDir + path.Clean(n.target)
			} else if !strings.HasPrefix(reached+"/", harnessDir+"/") { // it climbs past the root
				link.target = harnessDir + path.Join(path.Dir(name), n.target)
			}
			at.dir.children[at.name] = &link
		case n.isFile() && (n.mode&0o111 != 0 || at.name == "pyvenv.cfg"):
			if moved[n] == nil {
				moved[n], failure = r.program(n)
			}
			at.dir.children[at.name], err = moved[n], errors.Join(err, failure)
		}
	})
	return err
}

var (
	shebang  = regexp.MustCompile(`^#![ \t]*(/\S+)(?:[ \t]+([^-\s=][^\s=]*)[ \t]*\n)?`)
	venvHome = regexp.MustCompile(`^home = (/)`)
)

func (r *relocator) program(n *node) (*node, error) {
	head, err := n.head(4096)
	if err != nil {
		return n, err
	} else if bytes.HasPrefix(head, []byte(elf.ELFMAG)) {
		return r.binary(n, head)
	}
	if at := venvHome.FindSubmatchIndex(head); at != nil {
		return n.splice(int64(at[2]), 0, []byte(harnessDir)), nil
	}
	at := shebang.FindSubmatchIndex(head)
	if at == nil {
		return n, nil
	}
	interpreter, end := string(head[at[2]:at[3]]), at[3]
	if path.Base(interpreter) == "env" && at[4] >= 0 {
		for dir := range strings.SplitSeq(r.searchPath, ":") {
			if found := path.Join("/", dir, string(head[at[4]:at[5]])); r.from.find(found).isFile() {
				interpreter, end = found, at[5]
				break
			}
		}
	}
	if !r.from.find(interpreter).isFile() {
		return n, nil
	}
	return n.splice(int64(at[2]), int64(end-at[2]), []byte(harnessDir+interpreter)), nil
}

// binary points a program at the image's own loader, by a name that fits where the old one stood.
func (r *relocator) binary(n *node, head []byte) (*node, error) {
	var header elf.Header64
	if _, short := binary.Decode(head, binary.LittleEndian, &header); short != nil || elf.Class(header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 {
		return n, nil
	}
	for i := range uint64(header.Phnum) {
		var segment elf.Prog64
		if _, short := binary.Decode(head[min(header.Phoff+i*uint64(header.Phentsize), uint64(len(head))):], binary.LittleEndian, &segment); short != nil {
			break
		}
		offset, size := int64(segment.Off), int64(segment.Filesz)
		if elf.ProgType(segment.Type) != elf.PT_INTERP || offset < 0 || size < 0 || size > maxPath || offset > n.size-size {
			continue
		}
		old, err := io.ReadAll(io.LimitReader(n.after(offset), size))
		name, _, _ := strings.Cut(string(old), "\x00")
		if err != nil || !r.from.find(name).isFile() {
			return n, err
		}
		loader, err := r.loader(r.from.find(name))
		if err != nil || len(loader) >= len(old) {
			return n, err
		}
		return n.splice(offset, size, append([]byte(loader), make([]byte, len(old)-len(loader))...)), nil
	}
	return n, nil
}

// loader adds a copy of a dynamic loader that looks for libraries in the harness, and returns its path.
func (r *relocator) loader(original *node) (string, error) {
	if name, ok := r.loaders[original]; ok {
		return name, nil
	}
	code, err := original.head(16 << 20)
	if err != nil {
		return "", err
	}
	dirs, err := libraryDirs(r.from)
	if err != nil {
		return "", err
	}
	name := fmt.Sprint("/.ld/lib/", len(r.loaders))
	r.loaders[original] = harnessDir + name
	// The two names of glibc's cache are of one length. Musl reads ../etc, beside itself.
	return harnessDir + name, errors.Join(
		r.to.put(name, newFile(0o755, bytes.ReplaceAll(code, []byte("/etc/ld.so.cache\x00"), []byte(harnessDir+"/.ld/cache\x00")))),
		r.to.put("/.ld/cache", newFile(0o644, libraryCache(r.from, dirs))),
		r.to.put("/.ld/etc/ld-musl-x86_64.path", newFile(0o644, []byte(harnessDir+strings.Join(dirs, "\n"+harnessDir)+"\n"))),
	)
}

// splice returns a file in which text stands for length bytes at offset.
func (n *node) splice(offset, length int64, text []byte) *node {
	edited := *n
	edited.size += int64(len(text)) - length
	edited.open = func() io.Reader {
		return io.MultiReader(io.LimitReader(n.open(), offset), bytes.NewReader(text), n.after(offset+length))
	}
	return &edited
}

func (n *node) after(offset int64) io.Reader {
	r := n.open()
	if _, err := io.CopyN(io.Discard, r, offset); err != nil {
		return failingReader{err}
	}
	return r
}
