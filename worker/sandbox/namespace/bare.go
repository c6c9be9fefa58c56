package namespace

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/kerneltrace"
)

var (
	errNotBare   = errors.New("a bare sandbox runs one warm program, and does nothing else")
	errUnstarted = errors.New("the bare sandbox did not start")
)

// bare is a sandbox without a guest agent, which would cost more to start than
// most completions do to grade. The worker watches its one command through cgroups.
type bare struct {
	snapshot *snapshot
	template *template
	machine
	// over ends when Destroy is called.
	over    context.Context
	destroy context.CancelFunc

	// mu is held for the whole of Exec.
	mu        sync.Mutex
	used      bool
	channel   *os.File
	reports   *bufio.Reader
	following *kerneltrace.Following
	// whole takes the place of a bare sandbox that would not start.
	whole sandbox.Sandbox
}

// canBeBare reports whether the worker can do from outside all that an agent would.
func (r *Runtime) canBeBare() bool {
	cgroups := r.host.Cgroups()
	return r.noDisks == nil && cgroups.Controls("memory") && cgroups.Controls("pids") && r.kernelTracer() != nil
}

func (s *snapshot) forkBare(ctx context.Context, t *template) (sandbox.Sandbox, error) {
	group, err := s.runtime.host.Cgroups().For(ctx).NewGroup(s.groupLimits())
	if err != nil {
		return nil, err
	}
	b := &bare{snapshot: s, template: t, machine: machine{host: s.runtime.host, group: group}}
	b.over, b.destroy = context.WithCancel(context.Background())
	return b, nil
}

func (b *bare) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(b.over, cancel)()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used || !fitsBare(&command) {
		return process.Exit{}, errNotBare
	} else if err := errors.Join(b.over.Err(), ctx.Err()); err != nil {
		return process.Exit{}, err
	}
	b.used = true
	files, err := b.snapshot.newBareFiles(command.Stdin)
	if err != nil {
		return process.Exit{}, err
	}
	defer files.close()
	exit, err := b.run(ctx, &command, files)
	if !errors.Is(err, errUnstarted) {
		return exit, err
	}
	if b.whole, err = b.snapshot.Fork(ctx, sandbox.ForkOptions{Light: true}); err != nil {
		return process.Exit{}, err
	}
	command.Stdin = files.input()
	return b.whole.Exec(ctx, command)
}

func fitsBare(c *process.Command) bool {
	return c.Python != nil && c.Python.Program != "" && len(c.Python.Args)+len(c.Env) == 0 && c.User == "0" && c.Dir == "" &&
		c.Terminal == nil && c.KeepBackground && (c.Trace == nil || c.Trace.Completion && c.Trace.FirstChild && !c.Trace.HasRules())
}

func (b *bare) Destroy() (err error) {
	b.destroy()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.following != nil {
		b.following.Close()
	}
	if b.channel != nil {
		err = b.awaitEnd()
		host.CloseFiles(b.channel)
	}
	if b.whole != nil {
		err = errors.Join(err, b.whole.Destroy())
	}
	b.following, b.channel = nil, nil
	return errors.Join(err, b.group.Remove())
}

// awaitEnd kills more than once, since a program that is only starting is not yet in its cgroup.
func (b *bare) awaitEnd() error {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		b.group.Kill()
		_ = b.channel.SetReadDeadline(time.Now().Add(shortestTick))
		if _, err := b.reports.Discard(1 << 20); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		}
	}
	return errors.New("a sandbox's processes would not die")
}

func (*bare) Put(context.Context, io.Reader) error                      { return errNotBare }
func (*bare) Get(context.Context, []string, int64, io.Writer) error     { return errNotBare }
func (*bare) Changes(context.Context, []string, int64, io.Writer) error { return errNotBare }
func (*bare) Shield(context.Context, []string) (sandbox.Sandbox, error) { return nil, errNotBare }
func (*bare) Listen(context.Context, int) (net.Listener, error)         { return nil, errNotBare }
