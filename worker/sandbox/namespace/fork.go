package namespace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/live"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

func (s *snapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	if options.Live {
		start := func(ctx context.Context, _ string) (live.Machine, error) { return s.start(ctx, options) }
		// Files lie on the disk and in /dev/shm, and a tar's headers take room too.
		limit := 2 * (s.spec.Limits.Disk + s.spec.Limits.Memory)
		return (&live.Base{Host: s.runtime.host, Info: s.info, Start: start, FileLimit: limit}).Fork(ctx)
	}
	if options.Bare {
		if t, err := s.liveTemplate(ctx); err != nil {
			return nil, err
		} else if t.barePython() != "" {
			return s.forkBare(ctx, t)
		}
	}
	m, err := s.start(ctx, options)
	if err != nil {
		return nil, err
	}
	fork, err := remote.Connect(ctx, m.stream, m.machine, s.info)
	if err != nil {
		return nil, m.Explain(fmt.Errorf("start a sandbox: %w", err))
	}
	return fork, nil
}

// started is a machine that has yet to be greeted.
type started struct {
	*machine
	template *template
	stream   *os.File
}

func (m started) Stream() io.ReadWriteCloser { return m.stream }
func (m started) Explain(err error) error    { return m.template.Explain(err) }

func (s *snapshot) start(ctx context.Context, options sandbox.ForkOptions) (started, error) {
	t, err := s.liveTemplate(ctx)
	if err != nil {
		return started{}, err
	}
	m := &machine{host: s.runtime.host, group: &host.Group{}, traced: traced{runtime: s.runtime}}
	m.inFolder = s.runtime.usesFolders
	var r request
	stream, err := s.equip(ctx, m, &r, options)
	if err == nil {
		err = t.send(&r)
	}
	host.CloseFiles(r.files...)
	if err != nil {
		host.CloseFiles(stream)
		return started{}, errors.Join(fmt.Errorf("start a sandbox: %w", err), m.Destroy())
	}
	return started{m, t, stream}, nil
}

// equip makes what only the host can, and puts the sandbox's ends of it in r.
func (s *snapshot) equip(ctx context.Context, m *machine, r *request, options sandbox.ForkOptions) (stream *os.File, err error) {
	var theirs *os.File
	if m.lifeline, theirs, err = unixPair(unix.SOCK_STREAM); err != nil {
		return nil, err
	}
	r.add(wire.RoleLifeline, theirs)
	if stream, theirs, err = host.SocketPair(); err != nil {
		return nil, err
	}
	r.add(wire.RoleStream, theirs)

	limits, cgroups, wanted := s.spec.Limits, m.host.Cgroups().For(ctx), s.groupLimits()
	if !options.Light && s.runtime.noDisks == nil {
		r.SyncWrites = limits.DiskRate > 0
		// cgroup v1 throttles only what a process writes out itself.
		if m.disk, theirs, err = s.newDisk(ctx, r.SyncWrites && cgroups.Legacy("io")); err != nil {
			return stream, fmt.Errorf("make a scratch disk: %w", err)
		}
		r.add(wire.RoleScratch, theirs)
		wanted.DiskRate, wanted.Device = limits.DiskRate, m.disk.device
	}
	group, err := cgroups.NewGroup(wanted)
	if err != nil {
		return stream, err
	}
	m.group = group
	if options.Live { // the agent holds commands still while it saves their files
		if err := s.runtime.delegate(group.Unified, "cgroup.freeze"); err != nil {
			return stream, err
		}
	}
	return stream, s.addCgroups(r, group)
}

func (s *snapshot) groupLimits() host.GroupLimits {
	limits := s.spec.Limits
	wanted := host.GroupLimits{Memory: limits.Memory, Processes: limits.Processes}
	if limits.CPUs < float64(runtime.NumCPU()) {
		wanted.CPUs = limits.CPUs
	}
	return wanted
}

func (s *snapshot) addCgroups(r *request, group *host.Group) error {
	open := func(role wire.Role, path string, flag int) error {
		if path == "" {
			return nil
		}
		fd, err := unix.Open(path, flag|unix.O_CLOEXEC, 0)
		if err != nil {
			return &os.PathError{Op: "open", Path: path, Err: err}
		}
		r.add(role, os.NewFile(uintptr(fd), path))
		return nil
	}
	_ = open(wire.RoleMemoryPeak, group.MemoryPeak, unix.O_RDONLY)
	err := errors.Join(
		s.runtime.delegate(group.Unified, ""),
		open(wire.RoleCgroup, group.Unified, unix.O_RDONLY|unix.O_DIRECTORY),
		open(wire.RoleMemoryEvents, group.MemoryEvents, unix.O_RDONLY),
		open(wire.RoleProcessEvents, group.ProcessEvents, unix.O_RDONLY),
	)
	for _, dir := range group.Legacy {
		err = errors.Join(err, open(wire.RoleThreadGroup, filepath.Join(dir, "tasks"), unix.O_WRONLY))
	}
	return err
}

// machine is one sandbox, whose guest agent is the template's child.
type machine struct {
	host     *host.Host
	lifeline *net.UnixConn
	group    *host.Group
	disk     *disk
	ending   ending
	traced   traced
	// inFolder says that its files lie in a folder of the host's.
	inFolder bool
}

func (*machine) SharesKernel() {}

// The guest's own count is the kernel's.
func (*machine) CPU() (time.Duration, bool) { return 0, false }

func (m *machine) Fault(broken bool) error {
	// Nothing inside can kill the agent, which is its PID 1, or the template.
	if broken && m.ending.await(m.lifeline, 5*time.Second) && m.ending.killed {
		return errors.New("the sandbox was killed from outside")
	}
	if _, err := m.group.OutOfMemory(); err != nil || m.disk == nil && !m.inFolder {
		return err
	}
	return m.host.DiskFull()
}

func (m *machine) Destroy() (err error) {
	m.traced.close()
	if m.disk != nil {
		m.disk.abandon()
		defer m.disk.close()
	}
	if m.lifeline != nil {
		_ = m.lifeline.CloseWrite()
		if !m.ending.await(m.lifeline, time.Minute) {
			err = errors.New("a sandbox's processes would not die")
		} else if m.inFolder { // the template hangs up once it has removed the files
			_ = m.lifeline.SetReadDeadline(time.Now().Add(time.Minute))
			_, _ = io.Copy(io.Discard, m.lifeline)
		}
		_ = m.lifeline.Close()
	}
	return errors.Join(err, m.group.Remove())
}

// ending is what the lifeline has said.
type ending struct {
	mu            sync.Mutex
	known, killed bool
}

func (e *ending) await(lifeline *net.UnixConn, patience time.Duration) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.known {
		_ = lifeline.SetReadDeadline(time.Now().Add(patience))
		var status [1]byte
		n, err := lifeline.Read(status[:])
		e.known = !errors.Is(err, os.ErrDeadlineExceeded)
		e.killed = e.known && (n == 0 || status[0] == 128+byte(unix.SIGKILL) || status[0] == 128+byte(unix.SIGTERM))
	}
	return e.known
}
