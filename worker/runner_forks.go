package worker

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// forks holds a rollout to one sandbox at a time, and adds their cost to its row.
type forks struct {
	snapshot sandbox.Snapshot
	row      *tasks.Result
	current  sandbox.Sandbox
}

// next destroys the current sandbox and starts a fresh one.
func (f *forks) next(ctx context.Context, light bool) (sandbox.Sandbox, error) {
	f.destroy()
	start := time.Now()
	box, err := f.snapshot.Fork(ctx, sandbox.ForkOptions{Light: light})
	f.row.ForkMS += milliseconds(time.Since(start))
	if err != nil {
		// Not wrapped: a fork that fails is the farm's fault, even if it "broke down".
		return nil, fmt.Errorf("fork the snapshot: %v", err)
	}
	f.current = box
	return metered{box, f.row}, nil
}

func (f *forks) destroy() {
	if f.current == nil {
		return
	}
	if err := f.current.Destroy(); err != nil {
		slog.Warn("could not destroy a sandbox", "rollout", f.row.RolloutID, "error", err)
	}
	f.current = nil
}

// time measures a phase until stop is called, leaving out its forks.
func (f *forks) time(ms *float64) (stop func()) {
	start, forked := time.Now(), f.row.ForkMS
	return func() { *ms = milliseconds(time.Since(start)) - (f.row.ForkMS - forked) }
}

type metered struct {
	sandbox.Sandbox
	row *tasks.Result
}

func (m metered) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	exit, err := m.Sandbox.Exec(ctx, command)
	m.row.CPUMS += milliseconds(exit.CPU)
	m.row.PeakMemory = max(m.row.PeakMemory, exit.PeakMemory)
	return exit, err
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
