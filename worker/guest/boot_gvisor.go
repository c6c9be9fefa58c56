package guest

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// BootGVisor is the first process of a gVisor sandbox, which has the image at
// /image. The host is on standard input and output, the only descriptors that
// survive a restore. diskSize is in bytes.
func BootGVisor(diskSize string) error {
	size, err := strconv.ParseInt(diskSize, 10, 64)
	a, s := &agent{}, steps{err: err}
	s.mount("tmpfs", "/scratch", "tmpfs", 0, "mode=755,size="+strconv.FormatInt(size, 10))
	s.overlay(a, "/image", "/scratch", "/merged", "")
	s.devices("/merged")
	s.mount("proc", "/merged/proc", "proc", 0, "")
	s.mount("sysfs", "/merged/sys", "sysfs", unix.MS_RDONLY, "")
	s.do("switch to the root", func() error { return errors.Join(unix.Chroot("/merged"), unix.Chdir("/")) })
	s.settle(a)
	if s.err != nil {
		return s.err
	}
	return a.serve(standardStream{})
}

type standardStream struct{}

func (standardStream) Read(p []byte) (int, error)  { return os.Stdin.Read(p) }
func (standardStream) Write(p []byte) (int, error) { return os.Stdout.Write(p) }
func (standardStream) Close() error                { return os.Stdout.Close() }
