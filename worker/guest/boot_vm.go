package guest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// BootVM is the init of a microVM, started from an initramfs that holds it and
// the kernel modules to load. The host is reached over "vsock" or "serial".
func BootVM(transport string) error {
	ignoreDeadlySignals()
	a := &agent{ownKernel: true}
	var s steps
	s.mount("devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "")
	s.mount("sysfs", "/sys", "sysfs", inert, "")
	s.do("load kernel modules", loadModules)

	var image, scratch string
	var port *os.File
	s.do("find the disks", func() error { return await(func() error { return findDisks(&image, &scratch) }) })
	if transport == "serial" {
		s.do("open the serial port", func() error { return await(func() error { return openSerial(&port) }) })
	}
	s.mount(image, "/image", "ext4", unix.MS_RDONLY, "")
	s.mount(scratch, "/scratch", "ext4", unix.MS_NOATIME, "nobarrier,noinit_itable,no_prefetch_block_bitmaps")
	s.overlay(a, "/image", "/scratch", "/merged", ",redirect_dir=off")
	s.commandGroup(&a.confine)

	s.devices("/merged")
	s.mount("proc", "/merged/proc", "proc", inert, "")
	s.mount("sysfs", "/merged/sys", "sysfs", inert, "")
	// A large allocation then meets the memory limit, as on the other runtimes.
	s.do("allow overcommit", func() error { return writeAt(unix.AT_FDCWD, "/merged/proc/sys/vm/overcommit_memory", "1") })
	s.readOnly("/merged/proc/sys")
	s.readOnly("/merged/sys")
	s.do("switch to the root", func() error {
		return errors.Join(unix.Chdir("/merged"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/"))
	})
	s.settle(a)
	if s.err != nil {
		return s.err
	}
	if port != nil {
		return a.serve(port)
	}
	return a.serveVsock()
}

// commandGroup makes the cgroup that commands run in, out of their sight.
func (s *steps) commandGroup(c *confinement) {
	s.mount("cgroup2", "/cgroup", "cgroup2", inert, "")
	// Linux 6.0 and later can then move a process without waiting for RCU.
	_ = unix.Mount("", "/cgroup", "", unix.MS_REMOUNT|inert, "favordynmods")
	s.do("enable cgroup controllers", func() error { return writeAt(unix.AT_FDCWD, "/cgroup/cgroup.subtree_control", "+memory +pids") })
	s.mkdir("/cgroup/commands")
	c.ownGroup = true
	for name, f := range map[string]**os.File{".": &c.group, "memory.events": &c.memoryEvents, "pids.events": &c.processEvents} {
		s.do("open the cgroup", func() (err error) {
			*f, err = os.Open("/cgroup/commands/" + name)
			return err
		})
	}
	c.memoryPeak, _ = os.Open("/cgroup/commands/memory.peak") // since Linux 5.19
	s.do("hide the cgroups", func() error { return unix.Unmount("/cgroup", unix.MNT_DETACH) })
}

func loadModules() error {
	paths, _ := filepath.Glob("/modules/*") // named in the order to load them
	for _, path := range paths {
		module, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(module, "")
		}
		if err != nil && err != unix.EEXIST {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return os.RemoveAll("/modules")
}

// await gives a driver time to announce its device.
func await(try func() error) error {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		if err := try(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// findDisks tells the two apart by which is writable, as VMMs order them differently.
func findDisks(image, scratch *string) error {
	disks, _ := filepath.Glob("/sys/block/vd*")
	for _, disk := range disks {
		which := scratch
		if bytes.HasPrefix(readAt(unix.AT_FDCWD, disk+"/ro"), []byte("1")) {
			which = image
		}
		*which = "/dev/" + filepath.Base(disk)
	}
	if *image == "" || *scratch == "" {
		return errors.New("the kernel shows no virtio disks; it needs virtio_mmio and virtio_blk")
	}
	return nil
}

func openSerial(port **os.File) (err error) {
	ports, _ := filepath.Glob("/dev/vport*")
	if len(ports) == 0 {
		return errors.New("the kernel shows no virtio port; it needs virtio_console")
	}
	*port, err = os.OpenFile(ports[0], os.O_RDWR, 0)
	return err
}

// serveVsock outlives connections, since a snapshot resets them but keeps listeners.
func (a *agent) serveVsock() error {
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: wire.VsockPort}), unix.Listen(listener, 4))
	}
	if err != nil {
		return fmt.Errorf("listen on vsock: %w", err)
	}
	for {
		fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if err != nil {
			continue
		}
		stream := os.NewFile(uintptr(fd), "vsock")
		if err := a.serve(stream); !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) {
			return err
		}
		_ = stream.Close()
	}
}
