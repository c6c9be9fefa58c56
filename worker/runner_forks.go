package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// forks holds a rollout to one sandbox at a time, and adds their cost to its row.
type forks struct {
	gateway *egress.Gateway
	row     *tasks.Result
	current sandbox.Sandbox
	// session is the current sandbox's way out, or nil.
	session *egress.Session
}

// next destroys the current sandbox and starts a fresh one.
func (f *forks) next(ctx context.Context, snapshot sandbox.Snapshot, light bool, grant egress.Grant) (sandbox.Sandbox, error) {
	f.destroy()
	defer func(start time.Time) { f.row.ForkMS += milliseconds(time.Since(start)) }(time.Now())
	box, err := snapshot.Fork(ctx, sandbox.ForkOptions{Light: light})
	if err != nil {
		// Not wrapped: a fork that fails is the farm's fault, even if it "broke down".
		return nil, fmt.Errorf("fork the snapshot: %v", err)
	}
	f.current = box
	if grant.Empty() {
		return metered{box, f.row}, nil
	}
	if f.gateway == nil {
		return nil, errors.New("this worker gives sandboxes no network")
	}
	if f.session, err = f.gateway.Open(ctx, box, grant); err != nil {
		return nil, fmt.Errorf("connect the sandbox: %v", err)
	}
	return connected{metered{box, f.row}, f.session}, nil
}

// outage ends the current sandbox's requests, and says which of its endpoints stayed down.
func (f *forks) outage(ctx context.Context) error {
	if f.session == nil {
		return nil
	}
	return f.session.Outage(ctx)
}

func (f *forks) unreachable() string {
	if f.session == nil {
		return ""
	}
	return f.session.Unreachable()
}

func (f *forks) destroy() {
	if f.session != nil {
		f.session.Close()
		f.session = nil
	}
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

// connected tells every command of the sandbox's way out.
type connected struct {
	sandbox.Sandbox
	session *egress.Session
}

func (c connected) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	env := maps.Clone(c.session.Env)
	maps.Copy(env, command.Env)
	command.Env, command.Paused = env, c.session.Waiting
	return c.Sandbox.Exec(ctx, command)
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
