package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// sandboxNamespaces are new for each sandbox.
const sandboxNamespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

const (
	// rolePython is the door of the warm interpreter, which all sandboxes share.
	rolePython wire.Role = "python"
	// rolePythonRecipe takes its place where each sandbox must start its own. It holds a wire.Environment.
	rolePythonRecipe wire.Role = "python-recipe"
)

// template is the namespace runtime's snapshot: a process that holds the image
// and a warm interpreter, and starts sandboxes below itself. It is PID 1 of a
// namespace that contains theirs, so they end when it does.
type template struct {
	processes *processTable
	python    *warmPython // nil without one
	// pythonRecipe is set in place of python if its forks would share something that they can write.
	pythonRecipe *os.File
	config       sandboxConfig
	sys          syscall.SysProcAttr
	// hasFolders says that sandboxes keep their files under scratchFolders, numbered by forks.
	hasFolders bool
	forks      int
}

// RunTemplate starts in a folder that holds the image as "root" and an empty "mnt".
func RunTemplate() error {
	// Ours, and any that the user's shell left open, must not reach a sandbox.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("close inherited descriptors: %w", err)
	}
	unix.Umask(0o022) // whatever the worker's is
	go exitWithHost()
	conn := wire.NewConn(os.NewFile(wire.TemplateStreamFD, "host"), wire.GuestLimit)
	var hello wire.Hello
	if err := conn.ReceiveMessage(&hello); err != nil || hello.Prepare == nil {
		return fmt.Errorf("the host sent no environment: %v", err)
	}
	t := &template{}
	ready, err := t.prepare(*hello.Prepare)
	if err := errors.Join(err, conn.SendMessage(withError(ready, err))); err != nil {
		return err
	}
	for {
		fork, fds, err := receiveFork()
		if err != nil {
			return err
		}
		if err := t.fork(fork, fds); err != nil {
			fmt.Fprintln(os.Stderr, "start a sandbox:", err)
		}
	}
}

// exitWithHost ends every sandbox when the worker dies, whatever we are doing then.
func exitWithHost() {
	for {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: wire.TemplateForksFD, Events: unix.POLLRDHUP}}, -1); n > 0 {
			os.Exit(0)
		}
	}
}

// becomeRoot follows the host's writing of our id maps. Until then we are the
// host's user, with the capabilities of our own namespace.
func becomeRoot() error {
	_ = syscall.Setgroups(nil) // refused where only one group is mapped
	return errors.Join(syscall.Setresgid(0, 0, 0), syscall.Setresuid(0, 0, 0))
}

func (t *template) prepare(env wire.Environment) (wire.Ready, error) {
	// Should the host run out of memory, a sandbox must go before the worker does.
	_ = writeAt(unix.AT_FDCWD, "/proc/self/oom_score_adj", "1000")
	program, err := os.ReadFile("/proc/self/exe")
	s := steps{err: err}
	var folders *os.File
	if t.hasFolders = env.ScratchFolders != ""; t.hasFolders {
		s.do("open the scratch folders", func() (err error) { // as the host's user, who alone may reach them
			folders, err = os.Open(env.ScratchFolders)
			return err
		})
		env.ScratchFolders = "" // a sandbox is told no path of the host's
	}
	s.do("become root", becomeRoot)
	s.leaveHost(program, folders)
	s.do("read the id maps", t.readIDMaps)
	s.do("filter system calls", installFilter)
	if t.hasFolders {
		s.do("filter system calls", forbidPreallocation)
	}
	s.do("bring up the loopback", raiseLoopback)
	t.processes = newProcessTable()

	s.mkdir("/bare")
	if s.err != nil {
		return wire.Ready{}, s.err
	}
	bare := newBareStart(env)
	defer closeAll(bare.fds...)

	// The interpreter gets a view like a sandbox's, and so do we while we set it up.
	a := &agent{}
	s.mount("tmpfs", "/warm-scratch", "tmpfs", 0, "mode=755")
	s.view(a, "/warm-scratch", "/warm", ",userxattr")
	s.mkdir("/scratch")
	s.mkdir("/merged")
	s.do("freeze the template", func() error { return freeze("/") })
	var outside *os.File
	s.do("enter the image", func() (err error) {
		outside, err = os.Open("/")
		return errors.Join(err, unix.Chroot("/warm"), unix.Chdir("/"))
	})
	s.openRoot(&a.plain.root, "/")
	if s.err != nil {
		return wire.Ready{}, s.err
	}
	if err := a.adopt(env); err != nil {
		return wire.Ready{}, err
	}
	ready, err := t.warmUp(a, &bare)
	if err != nil {
		return wire.Ready{}, err
	}
	t.config.Environment = a.env
	t.config.Environment.Programs, t.config.Environment.Bytecode = nil, nil
	return ready, errors.Join(outside.Chdir(), unix.Chroot("."), outside.Close())
}

// leaveHost moves to a root that holds only the image, a few devices, this program and folders, if that is not nil.
func (s *steps) leaveHost(program []byte, folders *os.File) {
	s.do("keep mounts from the host", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	s.mount("tmpfs", "mnt", "tmpfs", unix.MS_NOSUID, "mode=755")
	s.mount("root", "mnt/image", "", unix.MS_BIND, "")
	s.do("protect the image", func() error { return freeze("mnt/image") })
	if folders != nil {
		s.mount(fmt.Sprint("/proc/self/fd/", folders.Fd()), "mnt"+scratchFolders, "", unix.MS_BIND, "")
		s.do("close the scratch folders", folders.Close)
	}
	s.mkdir("mnt/dev")
	s.bindDevices("mnt/dev")
	s.mount("proc", "mnt/proc", "proc", inert, "")
	s.sysfs("mnt/sys")
	s.do("copy the guest program", func() error { return os.WriteFile("mnt/init", program, 0o500) })
	s.pivot("mnt")
}

func (t *template) readIDMaps() error {
	t.sys.Cloneflags = sandboxNamespaces
	t.sys.GidMappingsEnableSetgroups = strings.HasPrefix(string(readAt(unix.AT_FDCWD, "/proc/self/setgroups")), "allow")
	for file, maps := range map[string]*[]syscall.SysProcIDMap{"uid_map": &t.sys.UidMappings, "gid_map": &t.sys.GidMappings} {
		for line := range strings.Lines(string(readAt(unix.AT_FDCWD, "/proc/self/"+file))) {
			var first, outside, count int
			if _, err := fmt.Sscan(line, &first, &outside, &count); err != nil {
				return err
			}
			*maps = append(*maps, syscall.SysProcIDMap{ContainerID: first, HostID: first, Size: count})
		}
	}
	return nil
}

func receiveFork() (fork wire.Fork, fds []int, err error) {
	packet, rights := make([]byte, 1024), make([]byte, unix.CmsgSpace(32*4))
	var n, rightsSize int
	for err = unix.EINTR; err == unix.EINTR; {
		n, rightsSize, _, _, err = unix.Recvmsg(wire.TemplateForksFD, packet, rights, unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil || n == 0 {
		return fork, nil, fmt.Errorf("the host hung up: %v", err)
	}
	messages, err := unix.ParseSocketControlMessage(rights[:rightsSize])
	if err == nil && len(messages) == 1 {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	return fork, fds, errors.Join(err, json.Unmarshal(packet[:n], &fork))
}

func (t *template) fork(fork wire.Fork, fds []int) error {
	if fork.Survey && len(fds) == 2 {
		go surveyScratch(fds[0], fds[1])
		return nil
	}
	if len(fds) != len(fork.Files) || fork.Files[0] != wire.RoleLifeline {
		closeAll(fds...)
		return errors.New("too many open files")
	}
	_ = unix.SetNonblock(fds[0], true)
	lifeline := os.NewFile(uintptr(fds[0]), "lifeline")
	fork.Files, fds = fork.Files[1:], fds[1:]
	config := t.config
	config.Fork = fork
	if t.forks++; t.hasFolders {
		config.Folder = fmt.Sprint(scratchFolders, "/", t.forks)
	}
	pidfd, ended, err := t.start(config, fds)
	closeAll(fds...)
	if err != nil {
		return errors.Join(err, lifeline.Close())
	}
	process := os.NewFile(uintptr(pidfd), "pidfd")
	go func() {
		_, _ = lifeline.Read(make([]byte, 1))
		control(process, func(fd int) { _ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0) })
	}()
	go func() {
		_, _ = lifeline.Write([]byte{byte((<-ended).code)})
		if config.Folder != "" {
			_ = os.RemoveAll(config.Folder) // what stays goes with the template
		}
		_, _ = lifeline.Close(), process.Close()
	}()
	return nil
}

func (t *template) start(config sandboxConfig, fds []int) (pidfd int, ended <-chan ending, err error) {
	files := []uintptr{0, 1, 2}
	for _, fd := range fds {
		files = append(files, uintptr(fd))
	}
	if t.python != nil {
		control(t.python.door, func(fd int) {
			config.Files, files = append(config.Files, rolePython), append(files, uintptr(fd))
		})
	} else if t.pythonRecipe != nil {
		config.Files, files = append(config.Files, rolePythonRecipe), append(files, t.pythonRecipe.Fd())
	}
	text, _ := json.Marshal(config)
	sys := t.sys
	sys.PidFD = &pidfd
	_, ended, err = t.processes.start("/init", []string{"init", "sandbox"}, &syscall.ProcAttr{
		Env: []string{configVariable + "=" + string(text), "GOMAXPROCS=1", "GOGC=400"}, Files: files, Sys: &sys,
	})
	return pidfd, ended, err
}
