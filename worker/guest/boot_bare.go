package guest

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

//go:embed bare.py
var bareSource string

// bareStart is what the warm interpreter needs to run bare.py.
type bareStart struct {
	// fds are its door, its mount namespace and the template's pid namespace.
	fds     []int
	setting map[string]any
}

// newBareStart returns the zero value where bare sandboxes cannot be had. Whole ones then serve.
func newBareStart(env wire.Environment) bareStart {
	b, done := bareStart{fds: []int{wire.TemplateBareFD}}, make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with its namespace
		done <- b.layOut(env)
	}()
	if <-done != nil {
		closeAll(b.fds...)
		return bareStart{}
	}
	return b
}

// layOut moves the calling thread to a root that has all that bare sandboxes share.
func (b *bareStart) layOut(env wire.Environment) error {
	var s steps
	s.do("leave the template's mounts", func() error { return unix.Unshare(unix.CLONE_NEWNS) })
	for _, name := range []string{"/proc/thread-self/ns/mnt", "/proc/self/ns/pid"} {
		s.do("open "+name, func() error {
			fd, err := unix.Open(name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
			b.fds = append(b.fds, fd)
			return err
		})
	}
	s.mount("tmpfs", "/bare", "tmpfs", unix.MS_NOSUID, "mode=755")
	s.mount("/image", "/bare/image", "", unix.MS_BIND, "")
	s.sharedDevices("/bare/dev")
	s.do("protect /dev", func() error { return freeze("/bare/dev") })
	s.mount("/sys", "/bare/sys", "", unix.MS_BIND, "")
	// A new /proc can be mounted only where there is one already. This one shows every sandbox.
	s.mount("/proc", "/bare/proc", "", unix.MS_BIND, "")
	s.mount("tmpfs", "/bare/proc", "tmpfs", inert|unix.MS_RDONLY, "")
	s.mkdir("/bare/scratch")
	s.pivot("/bare")

	// What an agent adds to the image in each sandbox is made once, as the layer "ready".
	a := &agent{}
	s.overlay(a, "/image", "", "/merged", ",userxattr")
	for _, name := range []string{"dev", "proc", "sys"} {
		s.mkdir("/merged/" + name)
	}
	s.openRoot(&a.plain.root, "/merged")
	s.do("adopt the environment", func() error {
		if err := unix.Chroot("/merged"); err != nil {
			return err
		}
		return errors.Join(a.adopt(env), unix.Chroot(".")) // the working folder is still the old root
	})
	s.do("keep the layer", func() error {
		return errors.Join(a.plain.root.Close(), a.upper.Close(), a.lower.Close(),
			unix.Unmount("/merged", 0), os.Rename("/upper", "/ready"), freeze("/"))
	})
	root, _ := lookUpAccount("0")
	b.setting = map[string]any{
		"source": bareSource, "dir": a.env.Workdir, "env": a.environ(root, nil),
		// It could leave its root with this one.
		"capabilities": capabilityMask(commandCapabilities) &^ (1 << unix.CAP_SYS_CHROOT),
	}
	return s.err
}

// surveyScratch reports the files that a completion left in a bare sandbox. It
// is done here so that hostile files are not read with the worker's rights.
func surveyScratch(stream, scratch int) {
	defer closeAll(scratch)
	to := os.NewFile(uintptr(stream), "survey")
	defer func() { _ = to.Close() }()
	var s steps
	a, report := &agent{}, process.Report{Truncated: true}
	s.openRoot(&a.lower, "/image")
	s.openRoot(&a.upper, fmt.Sprintf("/proc/self/fd/%d/upper", scratch))
	if s.err == nil {
		report.Files, report.Truncated = a.changedFiles(true)
	}
	for _, root := range []*os.Root{a.lower, a.upper} {
		if root != nil {
			_ = root.Close()
		}
	}
	_ = json.NewEncoder(to).Encode(report)
}
