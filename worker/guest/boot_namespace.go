package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

const configVariable = "ROLLFARM_SANDBOX"

// sandboxConfig is what a template tells each sandbox that it starts.
type sandboxConfig struct {
	wire.Fork
	Environment wire.Environment
	// Python is the path of the warm interpreter.
	Python string
	// Folder is to be made for the sandbox's files, if it is set.
	Folder string
}

// RunSandbox is the first process of a template's new namespaces.
func RunSandbox() error {
	var config sandboxConfig
	if err := json.Unmarshal([]byte(os.Getenv(configVariable)), &config); err != nil {
		return err
	}
	ignoreDeadlySignals()
	a := &agent{}
	files := map[wire.Role]*os.File{}
	for i, role := range config.Files {
		fd := 3 + i
		syscall.CloseOnExec(fd)
		if role == wire.RoleStream || role == rolePython {
			_ = unix.SetNonblock(fd, true)
		}
		files[role] = os.NewFile(uintptr(fd), string(role))
		if role == wire.RoleThreadGroup {
			a.confine.threadGroups = append(a.confine.threadGroups, files[role])
		}
	}
	a.confine.group, a.confine.memoryPeak = files[wire.RoleCgroup], files[wire.RoleMemoryPeak]
	a.confine.memoryEvents, a.confine.processEvents = files[wire.RoleMemoryEvents], files[wire.RoleProcessEvents]

	var s steps
	if scratch := files[wire.RoleScratch]; scratch != nil {
		s.do("attach the scratch disk", func() error {
			return errors.Join(unix.MoveMount(int(scratch.Fd()), "", unix.AT_FDCWD, "/scratch", unix.MOVE_MOUNT_F_EMPTY_PATH), scratch.Close())
		})
	} else if config.Folder != "" {
		s.mkdir(config.Folder)
		s.mount(config.Folder, "/scratch", "", unix.MS_BIND, "")
	} else {
		s.memoryScratch("/scratch", config.Environment.Disk)
	}
	options := ",userxattr,volatile"
	if config.SyncWrites {
		options = ",userxattr"
	}
	// A user namespace of its own would give a command the capabilities that reach most of the kernel.
	s.do("forbid user namespaces", func() error { return writeAt(unix.AT_FDCWD, "/proc/sys/user/max_user_namespaces", "0") })
	s.view(a, "/scratch", "/merged", options)
	s.pivot("/merged")
	if a.confine.memoryEvents == nil { // polling sees only the memory of processes
		s.mount("", "/dev/shm", "", unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprint("size=", config.Environment.Memory))
	}
	s.settle(a)
	s.do("hide from commands", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) })
	s.do("adopt the environment", func() error { return a.adopt(config.Environment) })
	if door := files[rolePython]; door != nil {
		a.python = &warmPython{processes: a.processes, door: door, path: config.Python, home: a.environ(a.user, nil)["HOME"]}
		s.do("open a pidfd", func() (err error) {
			a.python.self, err = unix.PidfdOpen(1, 0)
			return err
		})
	} else if recipe := files[rolePythonRecipe]; recipe != nil {
		s.do("start Python", func() error { return a.startOwnPython(recipe) })
	}
	if s.err != nil {
		return s.err
	}
	if config.Folder != "" {
		a.confine.quota = newDiskQuota(a)
	}
	a.tracer.eager = true // elsewhere a second processor would have no CPU of its own
	if err := a.serve(files[wire.RoleStream]); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// view mounts the image at target as a sandbox sees it.
func (s *steps) view(a *agent, scratch, target, options string) {
	s.overlay(a, "/image", scratch, target, options)
	s.devices(target)
	s.mount("proc", target+"/proc", "proc", inert, "")
	s.readOnly(target + "/proc/sys")
	s.sysfs(target + "/sys")
}

func (s *steps) memoryScratch(target string, size int64) {
	s.mount("tmpfs", target, "tmpfs", 0, fmt.Sprintf("mode=755,size=%d,nr_inodes=%d", size, max(1024, size/8192)))
}

// sysfs is left empty where the host's own is partly hidden, as in a container.
func (s *steps) sysfs(target string) {
	if s.mkdir(target); s.err == nil {
		_ = unix.Mount("sysfs", target, "sysfs", inert|unix.MS_RDONLY, "")
	}
}

func (s *steps) pivot(root string) {
	s.do("switch to the root", func() error {
		return errors.Join(unix.Chdir(root), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
	})
}

// freeze makes a mount read-only, leaving alone the flags that the host has locked.
func freeze(path string) error {
	return unix.MountSetattr(unix.AT_FDCWD, path, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// UnpackImage fills the folder "root" from the tar that follows one byte on standard input.
func UnpackImage() error {
	if err := awaitIDMaps(); err != nil {
		return err
	}
	if err := errors.Join(unix.Chroot("root"), unix.Chdir("/")); err != nil {
		return err
	}
	unix.Umask(0o022)
	root, err := os.OpenRoot("/")
	if err != nil {
		return err
	}
	return unpack(root, os.Stdin)
}

// EmptyFolder removes what is in the working folder, whichever of our users owns it.
func EmptyFolder() error {
	if err := awaitIDMaps(); err != nil {
		return err
	}
	names, err := filepath.Glob("*")
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(name))
	}
	return err
}

func awaitIDMaps() error {
	if _, err := os.Stdin.Read(make([]byte, 1)); err != nil {
		return err
	}
	return becomeRoot()
}
