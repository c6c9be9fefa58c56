package worker

import (
	"cmp"
	"context"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Borrowed is a fresh fork of an environment.
type Borrowed struct {
	scoring.Sandbox
	Site layer.Site
	// WarmPython says that the fork has a warm interpreter.
	WarmPython bool
}

// Borrow admits a rollout that has only a job and an environment, and lends its fork to use.
// If use fails because the host has cut it short, it is called again with a new fork.
func (r *Runner) Borrow(ctx context.Context, rollout tasks.Rollout, light bool, use func(Borrowed) error) error {
	return r.persist(ctx, rollout, func(ctx context.Context, l *life) error {
		if err := l.lend(ctx, r, light, use); err != nil {
			return cmp.Or(l.cutShort(ctx), err)
		}
		return nil
	})
}

func (l *life) lend(ctx context.Context, r *Runner, light bool, use func(Borrowed) error) error {
	if err := l.begin(ctx, r); err != nil {
		return err
	}
	box, err := l.forks.forGrader(ctx, l.plain, sandbox.ForkOptions{Light: light}, l.rollout.Task.Environment.Network)
	if err != nil {
		return err
	}
	return use(Borrowed{box, l.site, l.python})
}
