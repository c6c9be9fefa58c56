package gvisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/worker/host"
)

// sentryOverhead is the memory that gVisor and a warm interpreter may use beside the limit.
const sentryOverhead = 1 << 30

// timerSlack lets runsc's timers be late. Go's monitor thread would otherwise wake every 20 µs while a guest makes system calls.
const timerSlack = time.Millisecond

// machine is one runsc, with the processes that it starts.
type machine struct {
	*host.Process
	runtime      *Runtime
	id, stateDir string
	group        *host.Group
	stream       pipes
}

func (m *machine) arguments(command string, options ...string) []string {
	return slices.Concat([]string{"--root", m.stateDir, "--network=none", "--ignore-cgroups", "--file-access-mounts=exclusive", command}, options, []string{m.id})
}

func (s *snapshot) start(ctx context.Context, command string, options ...string) (*machine, error) {
	h, limits := s.runtime.host, s.limits
	m := &machine{runtime: s.runtime, id: host.NewID()}
	m.stateDir = filepath.Join(h.RunDir, m.id)
	var err error
	// The agent holds commands to the limits; these keep the host safe in between its checks.
	m.group, err = h.Cgroups().For(ctx).NewGroup(host.GroupLimits{Memory: limits.Memory + limits.Disk + sentryOverhead, CPUs: limits.CPUs})
	if err != nil {
		return nil, err
	}
	input, toGuest, errIn := os.Pipe()
	fromGuest, output, errOut := os.Pipe()
	defer host.CloseFiles(input, output)
	m.stream = pipes{fromGuest, toGuest}
	if err = errors.Join(errIn, errOut); err == nil {
		// The shell waits until it is in its cgroups, so that runsc's children are too.
		cmd := exec.Command("/bin/sh", append([]string{"-c", `read _ && exec "$@"`, "sh", s.runtime.runsc}, m.arguments(command, options...)...)...)
		// runsc starts itself several times, and idle processors spin in each. Its kernel sets its own count.
		cmd.Stdin, cmd.Stdout, cmd.Env = input, output, []string{"GOMAXPROCS=1"}
		m.Process, err = h.StartIn(m.group, cmd)
	}
	if err == nil {
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/timerslack_ns", m.PID()), fmt.Append(nil, timerSlack.Nanoseconds()), 0) // it only saves time
		_, err = toGuest.WriteString("\n")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start runsc: %w", err), m.Destroy())
	}
	return m, nil
}

func (m *machine) Stream() io.ReadWriteCloser { return m.stream }

// Save takes a checkpoint, which holds the sandbox's files too, since they are in its memory.
func (m *machine) Save(ctx context.Context, dir string) error {
	return m.runtime.host.Run(exec.CommandContext(ctx, m.runtime.runsc, m.arguments("checkpoint", "--image-path", dir)...))
}

func (m *machine) CPU() (time.Duration, bool) { return m.group.CPU() }

func (m *machine) Fault(broken bool) error {
	if killed, err := m.group.OutOfMemory(); killed || !broken {
		return err
	}
	if err := m.Disturbed(); err != nil {
		return err
	}
	// This is how runsc passes on the death of its kernel.
	if m.ExitCode() == 128+9 {
		return errors.New("the sandbox was killed from outside")
	}
	return nil
}

func (m *machine) Destroy() error {
	_ = m.stream.Close()
	if m.Process != nil {
		m.Kill() // its children die with it
	}
	return errors.Join(m.group.Remove(), os.RemoveAll(m.stateDir))
}

type pipes struct{ from, to *os.File }

func (p pipes) Read(b []byte) (int, error)  { return p.from.Read(b) }
func (p pipes) Write(b []byte) (int, error) { return p.to.Write(b) }

func (p pipes) Close() error {
	host.CloseFiles(p.from, p.to)
	return nil
}
