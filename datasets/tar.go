package datasets

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"
)

// tree is a folder to be written as a tar whose bytes depend on no time or location.
type tree struct {
	root string
	// owners keeps owners and hard links, as a root file system needs. Otherwise root owns all.
	owners bool
	// filter, if set, says whether to keep an entry. It may return fs.SkipDir.
	filter func(treeEntry) (bool, error)
}

type inode struct{ device, number uint64 }

func (t tree) writeTar(w io.Writer) error {
	archive := tar.NewWriter(w)
	linked := map[inode]string{}
	err := walk(t.root, func(e treeEntry) error {
		if e.name == "." || e.info.Mode().Type() == fs.ModeSocket {
			return nil
		}
		if t.filter != nil {
			if keep, err := t.filter(e); !keep {
				return err
			}
		}
		header, err := t.header(e, linked)
		if err != nil {
			return fmt.Errorf("cannot store %s: %w; move it away", e.path, err)
		}
		if err := archive.WriteHeader(header); err != nil || header.Typeflag != tar.TypeReg {
			return err
		}
		return copyFile(archive, e.path, header.Size)
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

// unnamedOwners keeps tar from looking up this host's names for users and groups.
type unnamedOwners struct{ fs.FileInfo }

func (unnamedOwners) Uname() (string, error) { return "", nil }
func (unnamedOwners) Gname() (string, error) { return "", nil }

func (t tree) header(e treeEntry, linked map[inode]string) (*tar.Header, error) {
	h, err := tar.FileInfoHeader(unnamedOwners{e.info}, e.link)
	if err != nil {
		return nil, err
	}
	h.Name, h.ModTime, h.AccessTime, h.ChangeTime = e.name, time.Unix(0, 0), time.Time{}, time.Time{}
	if e.info.IsDir() {
		h.Name += "/"
	}
	if !t.owners {
		h.Uid, h.Gid = 0, 0
	} else if stat, ok := e.info.Sys().(*syscall.Stat_t); ok && stat.Nlink > 1 && h.Typeflag == tar.TypeReg {
		id := inode{uint64(stat.Dev), stat.Ino} //nolint:unconvert // it is signed on macOS
		if first, seen := linked[id]; seen {
			h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
		} else {
			linked[id] = e.name
		}
	}
	return h, nil
}

func copyFile(w io.Writer, path string, size int64) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	n, err := io.Copy(w, f)
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && n != size {
		return fmt.Errorf("%s changed while it was read; move it away or try again", path)
	}
	return err
}
