package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

// Jailed VMMs take turns through a range of user ids that no account uses,
// from a random start so that two workers on a host do not share them.
const (
	firstUID = 0x6000_0000
	uidCount = 0x0800_0000
)

var (
	uidStart = rand.Uint32N(uidCount)
	uidsUsed atomic.Uint32
)

// vmmOverhead is the memory that a VMM may use beside its guest's.
const vmmOverhead = 256 << 20

// machine is one Firecracker process. The SDK's own Machine is not used: it
// waits 10 ms for the API and 100 ms for vsock, which is several forks' time.
type machine struct {
	*host.Process
	host *host.Host
	api  *sdk.Client
	// top holds all of the machine's files; dir, below it, is where the VMM runs.
	top, dir string
	// dirHandle gives sockets a short path, however deep dir lies.
	dirHandle *os.File
	group     *host.Group
	stream    *os.File
	// uid is the jailed VMM's user, or 0.
	uid int
	// tracksWrites says that Firecracker knows which pages were written since the restore.
	tracksWrites bool
	// kernelStuck looks once, so that all calls that fail are blamed alike.
	kernelStuck func() bool
}

// start runs a VMM in a folder with links to the shared files and a copy of the scratch disk.
func (v *vmm) start(ctx context.Context, config vm.Config, shared map[string]string) (*machine, error) {
	id := host.NewID()
	m := &machine{host: v.host, top: filepath.Join(v.host.RunDir, filepath.Base(v.program), id), group: &host.Group{}}
	m.dir, m.kernelStuck = filepath.Join(m.top, "root"), sync.OnceValue(m.ignoresConnections)
	err := m.furnish(config, shared)
	if err == nil {
		err = m.launch(ctx, v, id, config)
	}
	if err == nil {
		m.api = sdk.NewClient(m.socketPath(apiName), nil, false)
		err = m.retry(ctx, func() error {
			socket, err := m.dial(apiName)
			host.CloseFiles(socket)
			return err
		})
	}
	if err != nil {
		if err = errors.Join(err, m.Destroy()); m.Process != nil {
			err = m.Explain(err)
		}
		return nil, err
	}
	return m, nil
}

func (m *machine) furnish(config vm.Config, shared map[string]string) (err error) {
	if err := os.MkdirAll(m.dir, 0o700); err != nil {
		return err
	}
	if m.dirHandle, err = os.Open(m.dir); err != nil {
		return err
	}
	for name, path := range shared {
		if err := os.Link(path, filepath.Join(m.dir, name)); err != nil {
			return err
		}
	}
	scratch, err := os.Create(filepath.Join(m.dir, vm.ScratchFile))
	if err != nil {
		return err
	}
	return errors.Join(host.CopySparse(scratch, filepath.Join(config.Dir, vm.ScratchFile)), scratch.Close())
}

// forgoHugePages holds for this process and all that it starts. Where they are always on, each of a VMM's
// threads would hold 2 MiB of stack. A fork's memory is a file's, which gets none either way.
var forgoHugePages = sync.OnceFunc(func() { _ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) })

func (m *machine) launch(ctx context.Context, v *vmm, id string, config vm.Config) error {
	forgoHugePages()
	// Seccomp is Firecracker's default; nothing here turns it off.
	args := []string{"--api-sock", apiName, "--level", "Error"}
	cmd := exec.Command(v.program, args...)
	cmd.Dir = m.dir
	if v.jailer != "" {
		uid := int(firstUID + (uidStart+uidsUsed.Add(1))%uidCount)
		m.uid = uid
		if err := os.Chown(filepath.Join(m.dir, vm.ScratchFile), uid, uid); err != nil {
			return err
		}
		// The cgroup is ours, so that it is swept with the rest; with no NUMA node and version 1 the jailer makes none.
		cmd = sdk.NewJailerCommandBuilder().WithBin(v.jailer).WithExecFile(v.program).WithID(id).WithUID(uid).WithGID(uid).
			WithChrootBaseDir(v.host.RunDir).WithNumaNode(-1).WithCgroupVersion("1").WithFirecrackerArgs(args...).Build(context.Background())
		group, err := v.host.Cgroups().For(ctx).NewGroup(host.GroupLimits{
			Memory: config.Memory + config.Memory/8 + vmmOverhead, Processes: int64(config.CPUs) + 32, CPUs: float64(config.CPUs) + 1,
		})
		if err != nil {
			return err
		}
		m.group = group
	}
	var err error
	m.Process, err = v.host.StartIn(m.group, cmd)
	return err
}

func (m *machine) socketPath(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", m.dirHandle.Fd(), name)
}

func (m *machine) dial(name string) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: m.socketPath(name)}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("connect to Firecracker's %s socket: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// dialGuest connects to the agent. Firecracker hangs up while nothing listens.
func (m *machine) dialGuest(ctx context.Context) error {
	return m.retry(ctx, func() error {
		socket, err := m.dial(vsockName)
		if err != nil {
			return err
		}
		// A request that reaches the guest while it resets its connections is never answered.
		_ = socket.SetDeadline(time.Now().Add(10 * time.Second))
		_, err = fmt.Fprintf(socket, "CONNECT %d\n", wire.VsockPort)
		answer := make([]byte, 64) // the guest says nothing until it is spoken to
		if err == nil {
			_, err = socket.Read(answer)
		}
		if err != nil || !strings.HasPrefix(string(answer), "OK ") {
			host.CloseFiles(socket)
			return errors.Join(errors.New("the guest does not listen on vsock"), err)
		}
		m.stream = socket
		return socket.SetDeadline(time.Time{})
	})
}

// ignoresConnections shows a stuck kernel. One that runs accepts or refuses a connection without the agent's help.
func (m *machine) ignoresConnections() bool {
	socket, err := m.dial(vsockName)
	if err != nil {
		return false
	}
	defer host.CloseFiles(socket)
	_ = socket.SetDeadline(time.Now().Add(30 * time.Second))
	if _, err = fmt.Fprintf(socket, "CONNECT %d\n", wire.VsockPort); err == nil {
		_, err = socket.Read(make([]byte, 64))
	}
	return errors.Is(err, os.ErrDeadlineExceeded)
}

// retry tries quickly at first, since most waits here are about a millisecond.
func (m *machine) retry(ctx context.Context, try func() error) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	for start := time.Now(); ; {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-m.Done():
			return errors.New("the VMM exited")
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		case <-time.After(min(200*time.Microsecond+time.Since(start)/8, 250*time.Millisecond)):
		}
	}
}

func (m *machine) Stream() io.ReadWriteCloser { return m.stream }

func (m *machine) Fault(broken bool) error {
	if broken {
		if err := vm.Crash(m.Process, m.kernelStuck); err != nil {
			return err
		}
	}
	return m.host.DiskFull()
}

func (m *machine) Destroy() error {
	if m.Process != nil {
		m.Kill()
	}
	host.CloseFiles(m.stream, m.dirHandle)
	return errors.Join(m.group.Remove(), os.RemoveAll(m.top))
}
