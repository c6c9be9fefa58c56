package live

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

var errDestroyed = errors.New("the sandbox was destroyed")

// fork is one sandbox to its user, although each capture gives it a new link, and perhaps a new machine.
type fork struct {
	base *Base
	// life ends with Destroy, which is then done once.
	life    context.Context
	end     context.CancelFunc
	destroy func() error

	// turn is held to use the fields below, and throughout a capture.
	turn    chan struct{}
	machine Machine
	link    *remote.Link
	// lost says why there is no machine any more.
	lost error
}

func newFork(ctx context.Context, base *Base, machine Machine, link *remote.Link) *fork {
	f := &fork{base: base, machine: machine, link: link, turn: make(chan struct{}, 1)}
	// Later machines are started with the values, such as urgency, that the first one was.
	f.life, f.end = context.WithCancel(context.WithoutCancel(ctx))
	f.destroy = sync.OnceValue(func() error {
		f.end()
		f.turn <- struct{}{}
		defer f.release()
		if f.lost != nil {
			return nil
		}
		f.lost = errDestroyed
		return f.link.Destroy()
	})
	return f
}

func (f *fork) Destroy() error { return f.destroy() }

// acquire takes the turn of a sandbox that still runs.
func (f *fork) acquire(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case f.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := f.lost; err != nil {
		f.release()
		return err
	}
	return nil
}

func (f *fork) release() { <-f.turn }

// current waits out a capture that its caller has given up on.
func (f *fork) current(ctx context.Context) (*remote.Link, error) {
	if err := f.acquire(ctx); err != nil {
		return nil, err
	}
	defer f.release()
	return f.link, nil
}

func (f *fork) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	link, err := f.current(ctx)
	if err != nil {
		return process.Exit{}, err
	}
	return link.Exec(ctx, command)
}

// Ping checks that the guest answers.
func (f *fork) Ping(ctx context.Context) error {
	link, err := f.current(ctx)
	if err != nil {
		return err
	}
	return link.Ping(ctx)
}

func (f *fork) Put(ctx context.Context, tar io.Reader) error {
	link, err := f.current(ctx)
	if err != nil {
		return err
	}
	return link.Put(ctx, tar)
}

func (f *fork) Get(ctx context.Context, paths []string, limit int64, tar io.Writer) error {
	link, err := f.current(ctx)
	if err != nil {
		return err
	}
	return link.Get(ctx, paths, limit, tar)
}

func (f *fork) Changes(ctx context.Context, paths []string, limit int64, tar io.Writer) error {
	link, err := f.current(ctx)
	if err != nil {
		return err
	}
	return link.Changes(ctx, paths, limit, tar)
}

func (f *fork) Shield(ctx context.Context, dirs []string) (sandbox.Sandbox, error) {
	link, err := f.current(ctx)
	if err != nil {
		return nil, err
	}
	return link.Shield(ctx, dirs)
}

func (f *fork) Listen(ctx context.Context, port int) (net.Listener, error) {
	link, err := f.current(ctx)
	if err != nil {
		return nil, err
	}
	return link.Listen(ctx, port)
}
