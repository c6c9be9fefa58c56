// Package trial is how a runtime's probe finds out that sandboxes really start on this host.
package trial

import (
	"context"
	"errors"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Spec returns the least sandbox: one with no files and small limits.
func Spec() sandbox.Spec {
	limits := tasks.Limits{CPUs: 1, Memory: 32 << 20, Disk: 16 << 20, Processes: 16}
	return sandbox.Spec{Root: sandbox.EmptyRoot{}, Workdir: "/", Limits: limits}
}

// Fork takes a snapshot of Spec, forks it, and frees both.
func Fork(ctx context.Context, take func(context.Context, sandbox.Spec) (sandbox.Snapshot, error), options sandbox.ForkOptions) error {
	snapshot, err := take(ctx, Spec())
	if err != nil {
		return err
	}
	fork, err := snapshot.Fork(ctx, options)
	if err == nil {
		err = fork.Destroy()
	}
	return errors.Join(err, snapshot.Close())
}

// Once runs try, unless c remembers a success under digest, which must cover all that
// the outcome depends on. What try leaves in its folder stays in the cache.
func Once(ctx context.Context, c *cache.Cache, digest string, try func(dir string) error) error {
	passed, err := c.Get(ctx, "trial-"+digest, try)
	if err != nil {
		return err
	}
	return passed.Close()
}
