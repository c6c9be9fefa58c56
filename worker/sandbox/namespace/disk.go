package namespace

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
)

const (
	blankFile = "blank.ext4"
	// initialUserNamespace is the inode number that the kernel fixes for it.
	initialUserNamespace = 0xeffffffd
)

// disk is a nameless sparse file, on a loop device, mounted nowhere on the
// host. All of it goes with its last user, even if the worker is killed.
type disk struct {
	device string
	root   *os.File
	// file is kept only to be measured.
	file *os.File
}

func checkDisks() error {
	if os.Geteuid() != 0 {
		return errors.New("only root can mount a disk")
	}
	if _, err := host.FindTool("mke2fs"); err != nil {
		return err
	}
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	host.CloseFiles(control)
	// The root of a user namespace gets this far, but no further.
	var initial unix.Stat_t
	if unix.Stat("/proc/self/ns/user", &initial) != nil || initial.Ino != initialUserNamespace {
		return errors.New("only the host's own root can mount a disk")
	}
	return nil
}

func (s *snapshot) blank(ctx context.Context) (path string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h, size := s.runtime.host, s.spec.Limits.Disk; s.blankDisk == nil {
		s.blankDisk, err = h.Cache.Get(ctx, "blank-"+cache.Digest(size, host.DirectorySeed), func(dir string) error {
			return h.FormatDisk(ctx, filepath.Join(dir, blankFile), size)
		})
		if err != nil {
			return "", err
		}
	}
	return filepath.Join(s.blankDisk.Path, blankFile), nil
}

// newDisk also returns the detached mount, for the sandbox to attach.
func (s *snapshot) newDisk(ctx context.Context, synchronous bool) (d *disk, _ *os.File, err error) {
	blank, err := s.blank(ctx)
	if err != nil {
		return nil, nil, err
	}
	file, err := s.runtime.host.TempFile()
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		if d == nil {
			host.CloseFiles(file)
		}
	}()
	if err := host.CopySparse(file, blank); err != nil {
		return nil, nil, err
	}
	loop, err := attachLoop(file)
	if err != nil {
		return nil, nil, err
	}
	defer host.CloseFiles(loop)
	mount, err := mountExt4(loop, synchronous)
	if err != nil {
		return nil, nil, fmt.Errorf("mount it: %w", err)
	}
	d, ids := &disk{file: file}, s.runtime.ids
	var stat unix.Stat_t
	if d.root, err = os.Open(fmt.Sprint("/proc/self/fd/", mount.Fd())); err == nil {
		err = errors.Join(d.root.Chown(ids.UIDs[0].HostID, ids.GIDs[0].HostID), unix.Fstat(int(loop.Fd()), &stat))
	}
	if err != nil {
		host.CloseFiles(mount, d.root)
		return nil, nil, err
	}
	d.device = fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
	return d, mount, nil
}

// attaching keeps our own forks from racing for the one free device.
var attaching sync.Mutex

func attachLoop(file *os.File) (*os.File, error) {
	attaching.Lock()
	defer attaching.Unlock()
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer host.CloseFiles(control)
	config := &unix.LoopConfig{Fd: uint32(file.Fd()), Size: 4096}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	for range 1000 {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		loop, err := openLoop(number)
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(loop.Fd()), config); err == nil {
			return loop, nil
		}
		host.CloseFiles(loop)
		if err != unix.EBUSY { // which is another program taking it first
			return nil, fmt.Errorf("attach %s: %w", loop.Name(), err)
		}
	}
	return nil, errors.New("no loop device came free")
}

func openLoop(number int) (*os.File, error) {
	path := fmt.Sprint("/dev/loop", number)
	if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) { // a container's /dev does not follow the kernel's
		var major, minor uint32
		id, _ := os.ReadFile(fmt.Sprintf("/sys/block/loop%d/dev", number))
		if _, err := fmt.Sscanf(string(id), "%d:%d", &major, &minor); err == nil {
			_ = unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor)))
		}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

func mountExt4(loop *os.File, synchronous bool) (*os.File, error) {
	config, err := unix.Fsopen("ext4", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(config) }()
	flags := []string{"nobarrier", "noinit_itable", "no_prefetch_block_bitmaps"}
	if synchronous {
		flags = append(flags, "sync")
	}
	err = errors.Join(unix.FsconfigSetString(config, "source", loop.Name()), unix.FsconfigSetString(config, "errors", "continue"))
	for _, flag := range flags {
		err = errors.Join(err, unix.FsconfigSetFlag(config, flag))
	}
	if err = errors.Join(err, unix.FsconfigCreate(config)); err != nil {
		return nil, err
	}
	mount, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOATIME|unix.MOUNT_ATTR_NODEV)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(mount), "scratch"), nil
}

// abandon keeps the unmount from writing out files that nobody will read.
func (d *disk) abandon() {
	const shutdown, withoutFlushing = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN
	_ = unix.IoctlSetPointerInt(int(d.root.Fd()), shutdown, withoutFlushing)
}

func (d *disk) close() { host.CloseFiles(d.root, d.file) }
