package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

var harmlessDevices = []string{"null", "zero", "full", "random", "urandom", "tty"}

var deviceLinks = map[string]string{
	"ptmx": "pts/ptmx", "fd": "/proc/self/fd",
	"stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
}

// isProvidedDevice reports whether every sandbox finds the same thing under this name in /dev.
func isProvidedDevice(name string) bool {
	return name == "pts" || deviceLinks[name] != "" || slices.Contains(harmlessDevices, name)
}

// steps runs calls until one fails, and keeps that error.
type steps struct{ err error }

func (s *steps) do(what string, call func() error) {
	if s.err == nil {
		if err := call(); err != nil {
			s.err = fmt.Errorf("%s: %w", what, err)
		}
	}
}

func (s *steps) mkdir(path string) {
	s.do("make "+path, func() error {
		// An image's link here would be followed from outside its root.
		if info, err := os.Lstat(path); err == nil && info.IsDir() {
			return nil
		} else if err == nil {
			_ = os.Remove(path)
		}
		return os.Mkdir(path, 0o755)
	})
}

func (s *steps) mount(source, target, kind string, flags uintptr, options string) {
	s.mkdir(target)
	s.do("mount "+target, func() error { return unix.Mount(source, target, kind, flags, options) })
}

func (s *steps) openRoot(root **os.Root, path string) {
	s.do("open "+path, func() (err error) {
		*root, err = os.OpenRoot(path)
		return err
	})
}

// overlay mounts the image under a writable layer that is kept in scratch.
func (s *steps) overlay(a *agent, image, scratch, target, options string) {
	s.mkdir(scratch + "/upper")
	s.mkdir(scratch + "/work")
	s.mount("overlay", target, "overlay", unix.MS_NODEV,
		"lowerdir="+image+",upperdir="+scratch+"/upper,workdir="+scratch+"/work"+options)
	s.openRoot(&a.lower, image)
	s.openRoot(&a.upper, scratch+"/upper")
}

// devices fills root's /dev with the harmless devices of our own.
func (s *steps) devices(root string) {
	dev := root + "/dev"
	s.sharedDevices(dev)
	s.do("mount /dev/pts", func() error {
		err := unix.Mount("devpts", dev+"/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620")
		if err == unix.ENODEV { // gVisor mounts its own
			err = unix.Mount("/dev/pts", dev+"/pts", "", unix.MS_BIND, "")
		}
		return err
	})
	s.mount("tmpfs", dev+"/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777")
}

// sharedDevices mounts the part of /dev that holds no state.
func (s *steps) sharedDevices(dev string) {
	s.mount("tmpfs", dev, "tmpfs", unix.MS_NOSUID, "mode=755,size=64k")
	s.bindDevices(dev)
	s.mkdir(dev + "/pts")
	s.mkdir(dev + "/shm")
	for name, target := range deviceLinks {
		s.do("link /dev/"+name, func() error { return os.Symlink(target, filepath.Join(dev, name)) })
	}
}

func (s *steps) bindDevices(dev string) {
	for _, name := range harmlessDevices {
		s.do("provide /dev/"+name, func() error {
			if err := unix.Mknod(dev+"/"+name, unix.S_IFREG|0o666, 0); err != nil {
				return err
			}
			return unix.Mount("/dev/"+name, dev+"/"+name, "", unix.MS_BIND, "")
		})
	}
}

// readOnly covers path with a read-only view of itself.
func (s *steps) readOnly(path string) {
	s.do("protect "+path, func() error {
		return errors.Join(unix.Mount(path, path, "", unix.MS_BIND, ""),
			unix.Mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|inert, ""))
	})
}

// settle finishes start-up once the merged view is the root.
func (s *steps) settle(a *agent) {
	s.openRoot(&a.plain.root, "/")
	unix.Umask(0o022)
	s.do("set the host name", func() error { return unix.Sethostname([]byte("localhost")) })
	s.do("bring up the loopback", raiseLoopback)
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{})
	_ = syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 65536, Max: 65536})
	a.processes = newProcessTable()
	a.tracer = newTracer(a.processes)
	s.do("confine commands", func() (err error) {
		a.plain.starter, err = newThread(func() error {
			return errors.Join(a.confine.joinThreadGroups(), boundCapabilities(a.capabilities()))
		})
		return err
	})
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeAll(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	if unix.IoctlIfreq(socket, unix.SIOCGIFFLAGS, request) == nil && request.Uint16()&unix.IFF_UP != 0 {
		return nil
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
