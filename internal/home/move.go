package home

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

// Move gives a folder a new place, on any file system, and leaves a link so that paths into it keep working.
// Whenever it is cut short, one whole copy is current, and the next Run carries on.
type Move struct {
	// From and To are absolute, and To's parent exists.
	From, To string
	// Begin is called before the folder is read. It must shut out whoever else uses the folder, or fail.
	Begin func() error
}

// A move across file systems goes through these names.
func (m Move) partialCopy() string { return m.To + ".copying" }
func (m Move) wholeCopy() string   { return m.To + ".copied" }
func (m Move) retired() string     { return m.From + ".moved" }

// link waits here until From is free.
func (m Move) link() string { return m.From + ".link" }

// Run moves nothing if From is missing, or if To already holds something. One Run may be under way at a time.
func (m Move) Run() error {
	for _, step := range m.steps() {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// LeftBehind reports whether From is a folder of its own, as it is after Run if both places were in use.
func (m Move) LeftBehind() bool {
	from, errFrom := os.Stat(m.From)
	to, errTo := os.Stat(m.To)
	return errFrom == nil && errTo == nil && !os.SameFile(from, to)
}

// steps lists what is left to do. Each is on disk before the next begins.
func (m Move) steps() []func() error {
	finish := []func() error{m.publishCopy, m.publishLink, m.removeRetired}
	target, errNoLink := os.Readlink(m.From)
	switch {
	case !exists(m.From), target == m.To, exists(m.retired()) && exists(m.wholeCopy()), !isFree(m.To):
		return finish
	case errNoLink == nil:
		return []func() error{m.Begin, m.copyLink}
	}
	return append([]func() error{m.Begin, m.prepare, m.renameOrCopy, m.retire}, finish...)
}

// copyLink is for a folder that its user has already put elsewhere.
func (m Move) copyLink() error {
	target, err := filepath.EvalSymlinks(m.From)
	if err != nil {
		return err
	}
	_ = syscall.Rmdir(m.To)
	return errors.Join(os.Symlink(target, m.To), atomicfile.Sync(filepath.Dir(m.To)))
}

// prepare drops an earlier try's copy, since the folder may have been used since.
func (m Move) prepare() error {
	_ = syscall.Rmdir(m.To)
	for _, path := range []string{m.partialCopy(), m.wholeCopy(), m.retired(), m.link()} {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	return errors.Join(os.Symlink(m.To, m.link()), m.syncParents())
}

func (m Move) renameOrCopy() error {
	if err := m.rename(m.From, m.To); !errors.Is(err, syscall.EXDEV) {
		return err
	}
	if err := copyTree(m.From, m.partialCopy()); err != nil {
		return errors.Join(err, os.RemoveAll(m.partialCopy()))
	}
	return m.rename(m.partialCopy(), m.wholeCopy())
}

// retire is the moment at which a copy becomes the current one.
func (m Move) retire() error {
	if !exists(m.wholeCopy()) {
		return nil
	}
	err := m.rename(m.From, m.retired())
	if err != nil && !exists(m.retired()) { // as when From is a mount point
		return errors.Join(err, os.RemoveAll(m.wholeCopy()))
	}
	return err
}

func (m Move) publishCopy() error {
	if !exists(m.wholeCopy()) || !isFree(m.To) {
		return nil
	}
	_ = syscall.Rmdir(m.To)
	return m.rename(m.wholeCopy(), m.To)
}

func (m Move) publishLink() error {
	if !exists(m.link()) {
		return nil
	} else if exists(m.From) {
		return os.Remove(m.link())
	}
	return m.rename(m.link(), m.From)
}

func (m Move) removeRetired() error {
	if isFree(m.To) {
		return nil
	}
	return os.RemoveAll(m.retired())
}

func (m Move) rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return m.syncParents()
}

func (m Move) syncParents() error {
	return errors.Join(atomicfile.Sync(filepath.Dir(m.To)), atomicfile.Sync(filepath.Dir(m.From)))
}

// exists is true too if it cannot tell, so that nothing is written over.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// isFree reports whether path is missing, or an empty folder.
func isFree(path string) bool {
	info, err := os.Lstat(path)
	if err != nil || !info.IsDir() {
		return errors.Is(err, fs.ErrNotExist)
	}
	entries, err := os.ReadDir(path)
	return err == nil && len(entries) == 0
}

// copyTree keeps modes, links and files' times. It returns once all is on disk.
func copyTree(from, to string) error {
	var unsynced []string
	err := filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		copied := to + path[len(from):]
		switch {
		case info.Mode()&fs.ModeSymlink != 0:
			target, err := os.Readlink(path)
			if err != nil {
				return err
			}
			return os.Symlink(target, copied)
		case info.IsDir():
			err = errors.Join(os.Mkdir(copied, 0o700), os.Chmod(copied, info.Mode()|0o700))
		case info.Mode().IsRegular():
			err = copyFile(path, copied, info)
		default:
			err = fmt.Errorf("%s is not a file, a folder or a link", path)
		}
		unsynced = append(unsynced, copied)
		return err
	})
	// Syncing comes last, so that many small files share the disk's flushes.
	for i := 0; err == nil && i < len(unsynced); i++ {
		err = atomicfile.Sync(unsynced[i])
	}
	return err
}

func copyFile(from, to string, info fs.FileInfo) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	copied, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(copied, source)
	return errors.Join(err, copied.Chmod(info.Mode().Perm()), copied.Close(), os.Chtimes(to, time.Time{}, info.ModTime()))
}
