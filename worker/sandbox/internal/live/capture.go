package live

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// captureTimeout covers tens of gigabytes on a slow disk.
const captureTimeout = 15 * time.Minute

// Capture implements sandbox.Capturer. Stopping halfway would lose the sandbox,
// so when ctx ends the work goes on, and what it makes is thrown away.
func (f *fork) Capture(ctx context.Context) (sandbox.Snapshot, error) {
	if err := f.acquire(ctx); err != nil {
		return nil, err
	}
	c, err := f.base.newCapture()
	if err != nil {
		f.release()
		return nil, fmt.Errorf("capture the sandbox: %w", err)
	}
	outcome := make(chan error)
	go func() {
		defer f.release()
		err := f.capture(c)
		if err != nil {
			_ = c.Close()
		}
		select {
		case outcome <- err:
		case <-ctx.Done():
			_ = c.Close()
		}
	}()
	select {
	case err = <-outcome:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err != nil {
		return nil, fmt.Errorf("capture the sandbox: %w", err)
	}
	return c, nil
}

func (f *fork) capture(c *capture) error {
	ctx, cancel := context.WithTimeout(f.life, captureTimeout)
	defer cancel()
	if f.base.Check != nil {
		if err := f.base.Check(ctx, f.link); err != nil {
			return err
		}
	}
	withMemory := f.base.Info.CapturesMemory
	if !withMemory {
		if err := saveFiles(ctx, f.link, c.dir, f.base.FileLimit); err != nil {
			return err
		}
	}
	if err := f.link.Detach(ctx); err != nil {
		return f.fail(err)
	}
	if withMemory {
		if err := f.moveTo(ctx, c.dir); err != nil {
			return err
		}
	}
	link, err := remote.Attach(ctx, f.machine.Stream(), f.machine, f.base.Info, true)
	if err != nil {
		return f.fail(err)
	}
	f.link = link
	c.measure()
	return nil
}

// moveTo saves the machine in dir, and replaces it with a fork of that. gVisor
// cannot go on after a checkpoint, and a microVM then shares its memory with the other forks.
func (f *fork) moveTo(ctx context.Context, dir string) error {
	if err := f.machine.(Saver).Save(ctx, dir); err != nil {
		return f.fail(err)
	}
	err := destroy(f.machine)
	if err == nil {
		f.machine, err = f.base.Start(ctx, dir)
	}
	if err != nil {
		return f.lose(err)
	}
	return nil
}

// fail destroys the machine after a failure that the code inside may have caused.
func (f *fork) fail(cause error) error {
	err := errDestroyed
	if f.life.Err() == nil {
		if err = f.base.Host.DiskFull(); err == nil {
			err = f.link.Blame(cause)
		}
	}
	return f.lose(errors.Join(err, destroy(f.machine)))
}

func (f *fork) lose(cause error) error {
	f.lost = fmt.Errorf("the sandbox was lost in a capture: %w", cause)
	return f.lost
}
