package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/trace"
)

// forks holds a rollout's sandboxes, and adds their cost to its row. Most rollouts
// have one at a time; the agent's stays only while a grader or a later step needs it.
type forks struct {
	gateway *egress.Gateway
	row     *tasks.Result
	// The agent's sandbox, that of a control in its place, and the grader's.
	agent, control, grader *fork
	// grading is the way out of the grader that started last, or nil.
	grading *egress.Session
	// latest is the way out that was opened last. Admission reads it from other goroutines.
	latest atomic.Pointer[egress.Session]
	// requests counts what all of them have asked of the network and of endpoints.
	requests atomic.Int64
	// tape records or plays what all of them are answered, or is nil.
	tape egress.Tape
	// trace is nil where the rollout keeps none.
	trace *trace.Recorder
	// rulesChecked is set by the first command that has program rules.
	rulesChecked bool
	occupancy    occupancy
	// verify fails once the files that they were forked from have been deleted.
	verify func() error
}

// fork is one sandbox. Its commands learn of its way out, and their cost is counted.
type fork struct {
	sandbox.Sandbox
	forks *forks
	ports *switchboard
	// session is the present way out, or nil.
	session *egress.Session
	// trace is set by the first traced command, if the rollout keeps one.
	trace *trace.Sandbox
}

// start puts a fresh sandbox, with no network, in the place of another.
func (f *forks) start(ctx context.Context, place **fork, snapshot sandbox.Snapshot, options sandbox.ForkOptions) (*fork, error) {
	f.destroy(place)
	defer func(start time.Time) { f.row.ForkMS += milliseconds(time.Since(start)) }(time.Now())
	box, err := snapshot.Fork(ctx, options)
	if err != nil {
		// Not wrapped: a fork that fails is the farm's fault, even if it "broke down".
		return nil, fmt.Errorf("fork the snapshot: %v", err)
	}
	*place = &fork{Sandbox: box, forks: f, ports: &switchboard{box: box}}
	f.occupancy.add(*place)
	return *place, nil
}

// forGrader starts a clean sandbox for a grader.
func (f *forks) forGrader(ctx context.Context, snapshot sandbox.Snapshot, options sandbox.ForkOptions, network tasks.Network) (scoring.Sandbox, error) {
	box, err := f.start(ctx, &f.grader, snapshot, options)
	if err != nil {
		return nil, err
	}
	err = box.connect(ctx, egress.Grant{Allow: network.Allow})
	f.grading = box.session
	return box, err
}

// counting counts each request, and passes it on to an observer, which may be nil.
func (f *forks) counting(observer egress.Observer) egress.Observer {
	return func(method, url string) func(bool, int) {
		f.requests.Add(1)
		if observer == nil {
			return func(bool, int) {}
		}
		return observer(method, url)
	}
}

// waiting reports whether the rollout waits on an endpoint.
func (f *forks) waiting() bool {
	session := f.latest.Load()
	return session != nil && session.Waiting()
}

func (f *forks) unreachable() string {
	if f.grading == nil {
		return ""
	}
	return f.grading.Unreachable()
}

func (f *forks) destroy(places ...**fork) {
	for _, place := range places {
		if box := *place; box != nil {
			box.disconnect()
			box.ports.close()
			if err := f.occupancy.destroy(box); err != nil {
				slog.Warn("could not destroy a sandbox", "rollout", f.row.RolloutID, "error", err)
			}
			*place = nil
		}
	}
}

// time adds a phase to ms when stop is called, leaving out its forks.
func (f *forks) time(ms *float64) (stop func()) {
	start, forked := time.Now(), f.row.ForkMS
	return func() { *ms += milliseconds(time.Since(start)) - (f.row.ForkMS - forked) }
}

// connect replaces the sandbox's way out.
func (f *fork) connect(ctx context.Context, grant egress.Grant) (err error) {
	f.disconnect()
	if grant.Empty() {
		return nil
	}
	if f.forks.gateway == nil {
		return errors.New("this worker gives sandboxes no network")
	}
	grant.Tape, grant.Observer = f.forks.tape, f.forks.counting(grant.Observer)
	if f.session, err = f.forks.gateway.Open(ctx, f.ports, grant); err != nil {
		return fmt.Errorf("connect the sandbox: %v", err)
	}
	f.forks.latest.Store(f.session)
	return nil
}

func (f *fork) disconnect() {
	if f.session != nil {
		f.session.Close()
		f.session = nil
	}
}

// outage ends the sandbox's requests, and says which of its endpoints stayed down.
func (f *fork) outage(ctx context.Context) error {
	if f.session == nil {
		return nil
	}
	return f.session.Outage(ctx)
}

// Shielded implements scoring.Workplace.
func (f *fork) Shielded(ctx context.Context, dirs []string, network tasks.Network) (scoring.Sandbox, error) {
	view, err := f.Shield(ctx, dirs)
	if err == nil {
		err = f.connect(ctx, egress.Grant{Allow: network.Allow})
	}
	if err != nil {
		return nil, err
	}
	f.forks.grading = f.session
	return &fork{Sandbox: view, forks: f.forks, session: f.session}, nil
}

func (f *fork) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	if err := f.checkRules(ctx, command.Trace); err != nil {
		return process.Exit{}, err
	}
	if f.session != nil {
		env := maps.Clone(f.session.Env)
		maps.Copy(env, command.Env)
		command.Env, command.Paused = env, f.session.Waiting
	}
	exit, err := f.Sandbox.Exec(ctx, command)
	row := f.forks.row
	row.CPUMS += milliseconds(exit.CPU)
	row.PeakMemory = max(row.PeakMemory, exit.PeakMemory)
	f.record(command.Trace, exit.Report)
	return exit, cmp.Or(f.forks.verify(), err)
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
