package live

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
)

// Each of these prints the user's ids and the folder's path without links.
const (
	whereScript   = `cd -P "$p" && printf '%s %s\n%s' "$(id -u)" "$(id -g)" "$PWD"`
	packScript    = fileTools + `listable; ` + whereScript
	unpackScript  = fileTools + `writable "$p"; ` + whereScript
	whiteoutStart = ".wh."
)

type folder struct {
	path     string
	uid, gid int
}

func (c *call) folder(script string) (f folder, err error) {
	var stdout bytes.Buffer
	if err := c.onPath(c.ctx, func(command *process.Command) { command.Stdout, command.Output = &stdout, 8<<10 }, script); err != nil {
		return f, err
	}
	ids, name, _ := strings.Cut(stdout.String(), "\n")
	if _, err := fmt.Sscan(ids, &f.uid, &f.gid); err != nil || !path.IsAbs(name) {
		return f, livewire.FileError.Errorf("the sandbox's shell cannot say who the user is; the image needs the id command")
	}
	f.path = path.Clean(name)
	return f, nil
}

// readArchive fetches it all first, so that one which is too large gets a proper answer.
func readArchive(c *call) error {
	limit, err := c.number("limit", livewire.MaxFile)
	if err != nil {
		return err
	}
	from, err := c.folder(packScript)
	if err != nil {
		return err
	}
	spool := c.spool()
	err = c.shared(c.ctx, func() error {
		return c.live.Get(c.ctx, []string{from.path}, max(1, min(limit, livewire.MaxFile)), spool)
	})
	if err != nil {
		return err
	}
	out := &download{w: c.w}
	c.w.Header().Set("Content-Type", "application/x-tar")
	return out.end(from.repack(tar.NewReader(spool.Open()), spool.Size(), tar.NewWriter(out)))
}

// repack makes names relative to the folder, and drops whatever a guest put outside it.
func (f folder) repack(entries *tar.Reader, room int64, out *tar.Writer) error {
	relative := func(name string) string {
		if name = path.Clean("/" + name); !layer.Within(name, f.path) {
			return ""
		}
		return strings.TrimPrefix(name[len(f.path):], "/")
	}
	links := map[string]bool{}
	belowLink := func(name string) bool {
		return slices.ContainsFunc(layer.Parents("/"+name), func(parent string) bool { return links[parent] })
	}
	for {
		h, err := entries.Next()
		if err == io.EOF {
			return out.Close()
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return livewire.FileError.Errorf("the sandbox sent a damaged archive: %v", err)
		}
		kept := &tar.Header{Typeflag: h.Typeflag, Name: relative(h.Name), Mode: h.Mode & 0o777, ModTime: h.ModTime}
		if kept.Name == "" || links["/"+kept.Name] || belowLink(kept.Name) {
			continue
		}
		switch h.Typeflag {
		case tar.TypeDir:
			kept.Name += "/"
		case tar.TypeReg:
			if kept.Size, room = h.Size, room-h.Size; room < 0 { // a sparse entry may claim any size
				return process.ErrTooLarge
			}
		case tar.TypeSymlink:
			kept.Linkname, links["/"+kept.Name] = h.Linkname, true
		case tar.TypeLink:
			if kept.Linkname = relative(h.Linkname); kept.Linkname == "" || links["/"+kept.Linkname] || belowLink(kept.Linkname) {
				continue
			}
		default:
			continue
		}
		if err := out.WriteHeader(kept); err != nil {
			return err
		} else if _, err := io.CopyN(out, entries, kept.Size); err != nil {
			return err
		}
	}
}

func writeArchive(c *call) error {
	into, err := c.folder(unpackScript)
	if err != nil {
		return err
	}
	var fault error
	err = c.shared(c.ctx, func() error {
		return layer.Put(c.ctx, c.live, func(_ context.Context, out *tar.Writer) error {
			fault = into.place(tar.NewReader(c.body), out)
			return fault
		})
	})
	if fault != nil && !errors.Is(fault, io.ErrClosedPipe) {
		return livewire.Invalid.Errorf("the body is no plain tar that can be unpacked: %v; what came before that has been unpacked", fault)
	} else if err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, c.body) // its padding
	return c.done()
}

// place puts a client's entries below the folder, as the user's.
func (f folder) place(entries *tar.Reader, out *tar.Writer) error {
	for {
		h, err := entries.Next()
		if err == io.EOF {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		placed := &tar.Header{Typeflag: h.Typeflag, Name: path.Join(f.path, h.Name)[1:], Mode: h.Mode & 0o7777, ModTime: h.ModTime, Uid: f.uid, Gid: f.gid}
		switch {
		case path.Clean("./"+h.Name) == ".", h.Typeflag == tar.TypeXGlobalHeader:
			continue
		case !filepath.IsLocal(h.Name), h.Typeflag == tar.TypeLink && !filepath.IsLocal(h.Linkname):
			return fmt.Errorf("%.200q leads out of the directory", h.Name)
		case strings.HasPrefix(path.Base(placed.Name), whiteoutStart):
			return fmt.Errorf("%.200q would be taken for a deletion, as are all names that start with %s", h.Name, whiteoutStart)
		case h.Typeflag == tar.TypeReg, h.Typeflag == tar.TypeGNUSparse:
			placed.Typeflag, placed.Size = tar.TypeReg, h.Size
		case h.Typeflag == tar.TypeSymlink:
			placed.Linkname = h.Linkname
		case h.Typeflag == tar.TypeLink:
			placed.Linkname = path.Join(f.path, h.Linkname)[1:]
		}
		if err := out.WriteHeader(placed); err != nil {
			return err
		} else if _, err := io.CopyN(out, entries, placed.Size); err != nil {
			return err
		}
	}
}
