package guest

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// BootGVisor is the first process of a gVisor sandbox, which has the image at
// /image. The host is on standard input and output, the only descriptors that
// survive a restore. diskSize is in bytes.
func BootGVisor(diskSize string) error {
	if os.Getenv(supervisedVariable) == "" {
		return supervise()
	}
	size, err := strconv.ParseInt(diskSize, 10, 64)
	signal.Notify(make(chan os.Signal, 1)) // catch them all, since ignoring is inherited
	a, s := &agent{}, steps{err: err}
	a.confine.ownMemory = true
	s.mount("tmpfs", "/scratch", "tmpfs", 0, "mode=755,size="+strconv.FormatInt(size, 10))
	s.overlay(a, "/image", "/scratch", "/merged", "")
	s.devices("/merged")
	s.mount("proc", "/merged/proc", "proc", 0, "dentry_cache_limit=0") // cached entries would be half of a checkpoint's objects
	s.mount("sysfs", "/merged/sys", "sysfs", unix.MS_RDONLY, "")
	s.mount("tmpfs", "/tmp", "tmpfs", 0, "mode=755")
	s.do("switch to the root", func() (err error) {
		a.outside, err = os.Open("/")
		return errors.Join(err, unix.Chroot("/merged"), unix.Chdir("/"))
	})
	s.settle(a)
	if s.err != nil {
		return s.err
	}
	a.tracer.always = os.Getenv(automountVariable) != ""
	return a.serve(standardStream{})
}

const (
	supervisedVariable = "ROLLFARM_SUPERVISED"
	automountVariable  = "ROLLFARM_CLEAR_NO_AUTOMOUNT"
)

// supervise runs the agent in a PID namespace below ours. gVisor lets a command
// kill its PID 1, and were that the container's, runsc would report it just as
// it reports a kill from outside: the command would earn a retry.
func supervise() error {
	agent := exec.Command("/init", os.Args[1:]...)
	agent.Env, agent.Stdin, agent.Stdout, agent.Stderr = append(os.Environ(), supervisedVariable+"=1"), os.Stdin, os.Stdout, os.Stderr
	agent.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID, Setsid: true}
	if refusesNoAutomount() {
		runtime.LockOSThread()
		if err := stopAtNoAutomount(); err != nil {
			return err
		}
		agent.Env = append(agent.Env, automountVariable+"=1")
	}
	return agent.Run()
}

type standardStream struct{}

func (standardStream) Read(p []byte) (int, error)  { return os.Stdin.Read(p) }
func (standardStream) Write(p []byte) (int, error) { return os.Stdout.Write(p) }
func (standardStream) Close() error                { return os.Stdout.Close() }
