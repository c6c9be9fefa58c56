package guest

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

// shieldCapability is of no use to a command. But the kernel lets no process
// look into one that holds a capability that it lacks itself.
const shieldCapability = unix.CAP_WAKE_ALARM

// view is a set of mounts, and the threads that see them.
type view struct {
	root    *os.Root
	starter thread
	// files is nil for the plain view, which every thread sees.
	files thread
	// private holds the device of each private folder, by the name that was asked for.
	private map[string]uint64
}

// check refuses a file that has a private folder's path but lies elsewhere.
// gVisor lets a command rename a folder that is mounted on.
func (v *view) check(name string, f *os.File) error {
	var stat unix.Stat_t
	for dir, device := range v.private {
		if strings.HasPrefix(name, dir+"/") && (unix.Fstat(int(f.Fd()), &stat) != nil || stat.Dev != device) {
			return fmt.Errorf("a command has moved /%s", dir)
		}
	}
	return nil
}

func (v *view) withFiles(work func()) {
	if v.files == nil {
		work()
	} else {
		v.files.do(work)
	}
}

// capabilities are those of root in a command.
func (a *agent) capabilities() []int {
	if a.outside == nil {
		return commandCapabilities
	}
	// Only chroot stands between commands and what is outside.
	return slices.DeleteFunc(slices.Clone(commandCapabilities), func(capability int) bool { return capability == unix.CAP_SYS_CHROOT })
}

// shield makes a view in which dirs are private.
func (a *agent) shield(number uint32, dirs []string) (err error) {
	pinned := make([]string, len(dirs))
	for i, dir := range dirs {
		if pinned[i], err = a.pin(dir); err != nil {
			return err
		}
	}
	v := &view{private: map[string]uint64{}}
	var root *os.File
	v.files, err = newThread(func() error {
		s := steps{err: a.branch()}
		outermost := "\x00"
		for _, dir := range slices.Sorted(slices.Values(pinned)) {
			if strings.HasPrefix(dir+"/", outermost+"/") {
				s.do("make "+dir, func() error { return errors.Join(os.MkdirAll(dir, 0o755), unix.Chmod(dir, 0o1777)) })
				continue
			}
			outermost = dir
			s.mount("tmpfs", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=1777,size=%d", a.env.Disk))
		}
		for i, dir := range dirs {
			var stat unix.Stat_t
			s.do("find "+dir, func() error { return unix.Stat(pinned[i], &stat) })
			v.private[relative(dir)] = stat.Dev
		}
		s.openRoot(&v.root, "/")
		s.do("open the view", func() (err error) {
			root, err = os.Open("/")
			return err
		})
		return s.err
	})
	if err != nil {
		return err
	}
	v.starter, err = newThread(func() error {
		return errors.Join(enter(root), root.Close(), a.confine.joinThreadGroups(), boundCapabilities(slices.Concat(a.capabilities(), []int{shieldCapability})))
	})
	if err == nil {
		a.shielded.Store(number, v)
	}
	return err
}

// pin makes dir, and mounts it and each folder above it on itself. No command
// can then move one away and put a folder of its own at that path.
func (a *agent) pin(dir string) (string, error) {
	pinned := "/"
	for name := range strings.SplitSeq(relative(dir), "/") {
		next := path.Join(pinned, name)
		// An image's links are followed, but not one that a command has put there.
		if _, err := a.upper.Lstat(relative(next)); err != nil {
			if next, err = securejoin.SecureJoin("/", next); err != nil {
				return "", err
			}
		}
		if pinned = next; pinned == "/" {
			return "", fmt.Errorf("%s cannot be made private", dir)
		}
		if err := a.pinFolder(pinned); err != nil {
			return "", fmt.Errorf("pin %s: %w", pinned, err)
		}
	}
	return pinned, nil
}

func (a *agent) pinFolder(dir string) error {
	root, name := a.plain.root, relative(dir)
	if err := makeDirs(root, name, 0, 0); err != nil {
		return err
	}
	folder, err := root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	handle := fmt.Sprint("/proc/self/fd/", folder.Fd())
	if err := unix.Mount(handle, handle, "", unix.MS_BIND|a.recursively(), ""); err != nil {
		return err
	}
	mounted, _ := folder.Stat()
	if there, err := root.Lstat(name); err != nil || !os.SameFile(mounted, there) {
		return errors.New("a command moved it meanwhile")
	}
	return nil
}

func (a *agent) recursively() uintptr {
	if a.outside != nil {
		return 0 // which is all that such a kernel offers
	}
	return unix.MS_REC
}

// branch gives the calling thread a copy of the mounts that it can change alone.
func (a *agent) branch() error {
	if a.outside == nil {
		return unix.Unshare(unix.CLONE_NEWNS)
	}
	s, root := steps{err: enter(a.outside)}, fmt.Sprint("/tmp/view-", a.views.Add(1))
	s.mount("/merged", root, "", unix.MS_BIND, "")
	for _, special := range []string{"/proc", "/sys", "/dev", "/dev/pts", "/dev/shm"} {
		s.mount("/merged"+special, root+special, "", unix.MS_BIND, "")
	}
	for _, name := range harmlessDevices {
		s.do("provide /dev/"+name, func() error { return unix.Mount("/dev/"+name, root+"/dev/"+name, "", unix.MS_BIND, "") })
	}
	s.do("enter the view", func() error { return errors.Join(unix.Chroot(root), unix.Chdir("/")) })
	return s.err
}

// enter makes dir the root of the calling thread alone.
func enter(dir *os.File) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return errors.Join(dir.Chdir(), unix.Chroot("."))
}
