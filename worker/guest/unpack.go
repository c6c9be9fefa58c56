package guest

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
)

// unpack lays a tar over root, which must be the process's own root. Links are
// resolved as text and then opened through os.Root, so that none, however it
// is swapped meanwhile, leads through /proc to a descriptor of ours.
func unpack(root *os.Root, from io.Reader) error {
	u := unpacker{root: root, written: map[string]bool{}}
	return u.all(from)
}

func (u *unpacker) all(from io.Reader) error {
	defer u.leave()
	entries := tar.NewReader(from)
	for {
		header, err := entries.Next()
		if err == io.EOF {
			u.dateDirs()
			return nil
		}
		if err == nil || errors.Is(err, tar.ErrInsecurePath) {
			if err = u.entry(header, entries); err != nil {
				err = fmt.Errorf("write /%s: %w", relative(header.Name), err)
			}
		}
		if err != nil {
			return err
		}
	}
}

type unpacker struct {
	root *os.Root
	// parent is the open folder of the last entry, as named and as resolved.
	parent                 *os.File
	parentName, parentPath string
	written                map[string]bool
	dirs                   []*tar.Header
	// exact is set for restoreFiles.
	exact bool
}

func (u *unpacker) leave() {
	if u.parent != nil {
		_ = u.parent.Close()
		u.parent = nil
	}
}

func (u *unpacker) enter(folder string, header *tar.Header) error {
	if u.parent != nil && folder == u.parentName {
		return nil
	}
	u.leave()
	resolved, err := securejoin.SecureJoin("/", folder)
	if err != nil {
		return err
	}
	u.parentName, u.parentPath = folder, relative(resolved)
	if err := makeDirs(u.root, u.parentPath, header.Uid, header.Gid); err != nil {
		return err
	}
	u.parent, err = u.root.OpenFile(u.parentPath, os.O_RDONLY|unix.O_DIRECTORY, 0)
	return err
}

func (u *unpacker) entry(header *tar.Header, content io.Reader) error {
	folder, base := path.Split(relative(header.Name))
	if base == "." {
		return nil
	}
	if err := u.enter(folder, header); err != nil {
		return err
	}
	name, dir := path.Join(u.parentPath, base), int(u.parent.Fd())
	var more details
	if record := header.PAXRecords[detailsRecord]; u.exact && record != "" {
		if err := json.Unmarshal([]byte(record), &more); err != nil {
			return err
		}
		defer more.setAttributes(dir, base)
	} else if strings.HasPrefix(base, whiteoutPrefix) {
		return u.whiteOut(base)
	}
	u.written[name] = true
	var old unix.Stat_t
	exists := unix.Fstatat(dir, base, &old, unix.AT_SYMLINK_NOFOLLOW) == nil
	if header.Typeflag == tar.TypeDir && exists {
		if old.Mode&unix.S_IFMT == unix.S_IFDIR {
			return u.describe(name, base, header)
		}
		if target, err := securejoin.SecureJoin("/", name); err == nil && !u.exact {
			if info, err := u.root.Lstat(relative(target)); err == nil && info.IsDir() {
				return nil
			}
		}
	}
	if exists {
		if err := u.root.RemoveAll(name); err != nil {
			return err
		}
	}
	var err error
	switch header.Typeflag {
	case tar.TypeDir:
		err = unix.Mkdirat(dir, base, 0o700)
	case tar.TypeReg:
		return writeFile(dir, base, header, more, content)
	case tar.TypeSymlink:
		err = symlinkOver(header.Linkname, dir, base)
	case tar.TypeFifo:
		err = unix.Mknodat(dir, base, unix.S_IFIFO|0o600, 0)
	case tar.TypeLink:
		return u.link(header.Linkname, name)
	default:
		return nil // devices are the runtime's to provide
	}
	if err != nil {
		return err
	}
	return u.describe(name, base, header)
}

// symlinkOver wins against a process that keeps making a file of that name.
func symlinkOver(target string, dir int, base string) error {
	if err := unix.Symlinkat(target, dir, base); err != unix.EEXIST {
		return err
	}
	aside := fmt.Sprintf(".link-%x", rand.Uint64())
	if err := unix.Symlinkat(target, dir, aside); err != nil {
		return err
	}
	err := unix.Renameat(dir, aside, dir, base)
	if err != nil {
		_ = unix.Unlinkat(dir, aside, 0)
	}
	return err
}

func (u *unpacker) link(target, name string) error {
	target, err := resolveParent(target)
	if err != nil {
		return err
	}
	info, err := u.root.Lstat(target)
	if err = errors.Join(err, u.root.Link(target, name)); err != nil || !info.Mode().IsRegular() {
		return err
	}
	// Older gVisors give a file to whoever links it.
	stat := info.Sys().(*syscall.Stat_t)
	return errors.Join(unmapped(u.root.Lchown(name, int(stat.Uid), int(stat.Gid))), u.chmod(path.Base(name), stat.Mode))
}

func (u *unpacker) whiteOut(base string) error {
	doomed := []string{strings.TrimPrefix(base, whiteoutPrefix)}
	if base == opaqueWhiteout {
		var err error
		if doomed, err = listDir(u.root, u.parentPath); err != nil {
			return err
		}
	}
	for _, base := range doomed {
		name := path.Join(u.parentPath, base)
		if base == "" || base == "." || base == ".." || u.written[name] {
			continue
		}
		if err := u.root.RemoveAll(name); err != nil {
			return err
		}
	}
	return nil
}

func writeFile(dir int, base string, header *tar.Header, more details, content io.Reader) error {
	fd, err := unix.Openat(dir, base, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), base)
	if more.Size > 0 {
		err = more.writeExtents(f, content)
	} else if header.Size > 0 {
		_, err = io.CopyBuffer(struct{ io.Writer }{f}, content, make([]byte, min(header.Size, 128<<10)))
	}
	// The mode comes after the owner, whose change clears setuid.
	return errors.Join(err, unmapped(unix.Fchown(fd, header.Uid, header.Gid)),
		unix.Fchmod(fd, uint32(header.Mode&0o7777)), setTime(dir, base, header), f.Close())
}

// describe gives anything but a regular file its owner, mode and time.
func (u *unpacker) describe(name, base string, header *tar.Header) error {
	dir := int(u.parent.Fd())
	err := unmapped(unix.Fchownat(dir, base, header.Uid, header.Gid, unix.AT_SYMLINK_NOFOLLOW))
	if header.Typeflag != tar.TypeSymlink {
		err = errors.Join(err, u.chmod(base, uint32(header.Mode)))
	}
	if header.Typeflag == tar.TypeDir {
		u.dirs = append(u.dirs, &tar.Header{Name: name, ModTime: header.ModTime})
		return err
	}
	return errors.Join(err, setTime(dir, base, header))
}

// chmod follows no link. os.Root's would need /proc for that before Linux 6.6, and an image is unpacked without.
func (u *unpacker) chmod(base string, mode uint32) error {
	fd, err := unix.Openat(int(u.parent.Fd()), base, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeAll(fd)
	return unix.Fchmod(fd, mode&0o7777)
}

// dateDirs comes last, since filling a directory changes its time.
func (u *unpacker) dateDirs() {
	for _, dir := range u.dirs {
		_ = u.root.Chtimes(dir.Name, dir.ModTime, dir.ModTime) // a later entry may have replaced it
	}
}

func setTime(dir int, base string, header *tar.Header) error {
	at := unix.Timespec{Sec: header.ModTime.Unix(), Nsec: int64(header.ModTime.Nanosecond())}
	return unix.UtimesNanoAt(dir, base, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}

// unmapped forgives an owner that a sandbox with a single user cannot express.
func unmapped(err error) error {
	if errors.Is(err, unix.EINVAL) {
		return nil
	}
	return err
}

// makeDirs makes a resolved path a directory, replacing files that are in the way.
func makeDirs(root *os.Root, name string, uid, gid int) error {
	info, err := root.Lstat(name)
	if err == nil && info.IsDir() {
		return nil
	}
	if err == nil {
		err = root.Remove(name)
	} else if name != "." {
		err = makeDirs(root, path.Dir(name), uid, gid)
	}
	if err == nil {
		err = root.Mkdir(name, 0o755)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return unmapped(root.Lchown(name, uid, gid))
}

// resolveParent follows the links above a path, but not the path itself.
func resolveParent(name string) (string, error) {
	folder, base := path.Split(relative(name))
	resolved, err := securejoin.SecureJoin("/", folder)
	return relative(path.Join(resolved, base)), err
}
