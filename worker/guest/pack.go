package guest

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

var errTooLarge = errors.New("too large")

const tarBlock = 512

// pack writes the files that request asks for as a tar.
func (a *agent) pack(v *view, request wire.Get, to io.Writer) error {
	buffered := bufio.NewWriterSize(to, 32<<10)
	p := packer{agent: a, view: v, out: tar.NewWriter(buffered), left: request.Limit, inodes: map[[2]uint64]string{}}
	for _, name := range request.Paths {
		resolved, err := resolveParent(name)
		if err != nil {
			continue // a loop of links leads nowhere
		}
		if request.Changed {
			err = p.changed(resolved, relative(name), true)
		} else {
			err = p.whole(resolved, relative(name))
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(p.out.Close(), buffered.Flush())
}

// packer reads each file at its resolved path and writes it under its name.
type packer struct {
	agent *agent
	*view
	out    *tar.Writer
	left   int64
	inodes map[[2]uint64]string
	// exact is set for saveFiles.
	exact bool
}

func (p *packer) whole(resolved, name string) error {
	info, err := p.root.Lstat(resolved)
	if err != nil {
		return nil
	}
	if err := p.write(resolved, name, info); err != nil || !info.IsDir() {
		return err
	}
	children, err := listDir(p.root, resolved)
	for _, child := range children {
		if err := p.whole(path.Join(resolved, child), path.Join(name, child)); err != nil {
			return err
		}
	}
	return err
}

// changed walks the writable layer, so its cost follows the changes and not the
// image. Deletions are what the image has and the merged view lacks, which
// needs none of an overlay's own marks.
func (p *packer) changed(resolved, name string, parentInImage bool) error {
	if p.exact && isKernels(name) {
		return nil
	}
	var old fs.FileInfo
	if parentInImage {
		old, _ = p.agent.lower.Lstat(resolved)
	}
	info, err := p.root.Lstat(resolved)
	if err != nil {
		if old == nil {
			return nil
		}
		folder, base := path.Split(name)
		return p.header(&tar.Header{Typeflag: tar.TypeReg, Name: folder + whiteoutPrefix + base})
	}
	if _, err := p.agent.upper.Lstat(resolved); err != nil {
		return nil
	}
	if err := p.write(resolved, name, info); err != nil || !info.IsDir() {
		return err
	}
	children, err := listDir(p.agent.upper, resolved)
	if err != nil {
		return err
	}
	inImage := old != nil && old.IsDir()
	if inImage {
		before, errBefore := listDir(p.agent.lower, resolved)
		now, errNow := listDir(p.root, resolved)
		if err := errors.Join(errBefore, errNow); err != nil {
			return err
		}
		children = append(children, slices.DeleteFunc(before, func(child string) bool {
			_, remains := slices.BinarySearch(now, child)
			return remains
		})...)
		slices.Sort(children)
	}
	for _, child := range slices.Compact(children) {
		if err := p.changed(path.Join(resolved, child), path.Join(name, child), inImage); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) write(resolved, name string, info fs.FileInfo) (err error) {
	stat := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{
		Name: name, Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid),
		ModTime: info.ModTime(), Format: tar.FormatPAX,
	}
	switch inode := [2]uint64{stat.Dev, stat.Ino}; {
	case name == ".":
		return nil
	case info.IsDir():
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
	case info.Mode()&fs.ModeSymlink != 0:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = p.root.Readlink(resolved); err != nil {
			return unlessGone(err)
		}
	case p.exact && info.Mode()&fs.ModeNamedPipe != 0:
		header.Typeflag = tar.TypeFifo
	case !info.Mode().IsRegular():
		return nil // sockets, pipes and devices mean nothing elsewhere
	case p.inodes[inode] != "" && p.inodes[inode] != name:
		header.Typeflag, header.Linkname = tar.TypeLink, p.inodes[inode]
	default:
		f, err := p.root.OpenFile(resolved, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return unlessGone(err)
		}
		defer func() { _ = f.Close() }()
		if opened, err := f.Stat(); err != nil || !opened.Mode().IsRegular() {
			return err
		}
		if stat.Nlink > 1 {
			p.inodes[inode] = name
		}
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		if p.exact {
			return p.exactFile(header, f)
		}
		return p.file(header, f)
	}
	if p.exact {
		return p.exactOther(resolved, header)
	}
	return p.header(header)
}

func (p *packer) file(header *tar.Header, f *os.File) error {
	if err := errors.Join(p.check(header.Name, f), p.header(header)); err != nil {
		return err
	}
	// A running process may have shortened it since its size was read.
	if _, err := io.CopyN(p.out, io.MultiReader(f, zeros{}), header.Size); err != nil {
		return fmt.Errorf("read /%s: %w", header.Name, err)
	}
	return nil
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// unlessGone forgives a path that a running process has just removed or replaced.
func unlessGone(err error) error {
	for _, gone := range []error{fs.ErrNotExist, unix.ENOTDIR, unix.EINVAL, unix.ENXIO, unix.ELOOP} {
		if errors.Is(err, gone) {
			return nil
		}
	}
	return err
}

func (p *packer) header(header *tar.Header) error {
	if p.left -= tarBlock + header.Size; p.left < 0 || len(header.Name) > unix.PathMax {
		return errTooLarge
	}
	return p.out.WriteHeader(header)
}

func listDir(root *os.Root, name string) ([]string, error) {
	dir, err := root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, unlessGone(err)
	}
	defer func() { _ = dir.Close() }()
	names, err := dir.Readdirnames(-1)
	slices.Sort(names)
	return names, unlessGone(err)
}
