package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// roomWait is how long a live sandbox waits for memory: until those before it show in the host's figures.
const roomWait = rampUp + time.Second

// ErrNoMemory means that the host has no memory, or no disk, for another live sandbox at present.
var ErrNoMemory = errors.New("the worker is short of memory or disk")

var errClosed = errors.New("the sandbox has been destroyed")

// lineage is what a live sandbox shares with all that is copied from it.
type lineage struct {
	runner *Runner
	// life holds the environment's snapshots, and no sandbox.
	life *life
	// plan is zero for a bare environment.
	plan  agent.Plan
	users atomic.Int64
}

func (l *lineage) hold() *lineage {
	l.users.Add(1)
	return l
}

func (l *lineage) release() {
	if l.users.Add(-1) == 0 {
		l.life.end()
	}
}

// Live is a rollout whose agent is elsewhere, and acts call by call. Exec, Put and Get may
// overlap. Freeze and Score must have it to themselves. Close may come at any time.
type Live struct {
	*lineage
	forks *forks
	box   *fork
	leave func(peak int64)

	peak atomic.Int64
	// wreck is the error by which the sandbox showed that it was ruined from inside.
	wreck atomic.Pointer[error]
	// alone keeps Close from taking apart what Freeze or Score is using.
	alone  sync.Mutex
	closed bool
	// session is the box's, for the calls that do not have it alone.
	session atomic.Pointer[egress.Session]
}

// Open starts a sandbox as the rollout's agent would find it. A task without a Score is a bare
// environment. The error is a *sandbox.BuildError, a *scoring.TaskError, ErrNoMemory or the farm's.
func (r *Runner) Open(ctx context.Context, rollout tasks.Rollout) (*Live, error) {
	if len(rollout.Task.Steps) > 0 {
		return nil, &scoring.TaskError{Reason: "a task with steps cannot be a live sandbox; run it in a job"}
	}
	// The time is for the task's solution, when a control needs it.
	rollout.Agent, rollout.Stored = &tasks.Agent{Kind: tasks.AgentCommand, WallTime: setupTime}, nil
	from := (&lineage{runner: r, life: r.newLife(rollout, &tasks.Result{})}).hold()
	defer from.release()
	from.life.turns = turnsOf(rollout.Task)
	turn := from.life.turns[0]
	if rollout.Task = turn.task; turn.task.Score.Type != "" {
		from.plan = agent.Shell(rollout)
	}
	unadmitted := *r
	unadmitted.Admission = nil
	if err := from.life.begin(ctx, &unadmitted); err != nil {
		return nil, err
	}
	s, err := from.start(ctx, from.life.plain, turn.task.Environment.Limits.Memory)
	if err != nil {
		return nil, err
	}
	if err := from.newLife(s).prepare(ctx, &s.forks.agent, turn, rollout, from.plan); err != nil {
		s.Close()
		return nil, err
	}
	s.session.Store(s.box.session)
	return s, nil
}

// newLife returns one that borrows the lineage's snapshots, and has s for its agent's sandbox.
func (l *lineage) newLife(s *Live) *life {
	from := l.life
	return &life{
		rollout: from.rollout, row: s.forks.row, turns: slices.Clone(from.turns), plain: from.plain, separate: from.separate,
		forks: s.forks, live: s, site: from.site, python: from.python, tempDir: from.tempDir,
		controls: from.controls,
	}
}

// start forks a snapshot, once the host has room for about that much memory.
func (l *lineage) start(ctx context.Context, snapshot sandbox.Snapshot, memory int64) (*Live, error) {
	s := &Live{forks: &forks{gateway: l.runner.Egress, row: &tasks.Result{}, verify: l.life.verify},
		leave: func(int64) {}}
	if admission := l.runner.Admission; admission != nil && memory > 0 {
		waiting, cancel := context.WithTimeout(ctx, roomWait)
		defer cancel()
		var err error
		if s.leave, err = admission.admitLive(waiting, "live "+l.Info().Digest, memory); err != nil {
			return nil, ErrNoMemory
		}
	}
	box, err := snapshot.Fork(ctx, sandbox.ForkOptions{Live: true})
	if err != nil {
		s.leave(0)
		return nil, fmt.Errorf("fork the snapshot: %v", err) // the farm's fault, so not wrapped
	}
	s.lineage, s.box = l.hold(), &fork{Sandbox: box, forks: s.forks, ports: &switchboard{box: box}}
	s.forks.agent = s.box
	return s, nil
}

// Info describes the environment's snapshot.
func (l *lineage) Info() sandbox.Info { return l.life.plain.Info() }

// Task must not be changed.
func (l *lineage) Task() *tasks.Task { return l.life.turns[0].task }

// Exec runs a command with the user, the variables and the network of the task's agent.
func (s *Live) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	if wreck := s.wreck.Load(); wreck != nil {
		return process.Exit{}, *wreck
	}
	env := map[string]string{}
	if session := s.session.Load(); session != nil {
		maps.Copy(env, session.Env)
	}
	if own := s.plan.Command; own != nil {
		if maps.Copy(env, own.Env); command.User == "" {
			command.User = own.User
		}
	}
	maps.Copy(env, command.Env)
	command.Env = env
	exit, err := s.box.Sandbox.Exec(ctx, command)
	if exit.PeakMemory > s.peak.Load() {
		s.peak.Store(exit.PeakMemory)
	}
	return exit, s.note(cmp.Or(s.life.verify(), err))
}

// Put is as for any sandbox.
func (s *Live) Put(ctx context.Context, tar io.Reader) error { return s.note(s.box.Put(ctx, tar)) }

// Get is as for any sandbox.
func (s *Live) Get(ctx context.Context, paths []string, limit int64, tar io.Writer) error {
	return s.note(s.box.Get(ctx, paths, limit, tar))
}

func (s *Live) note(err error) error {
	if errors.Is(err, process.ErrBroken) {
		s.wreck.CompareAndSwap(nil, &err)
	}
	return err
}

// Close destroys the sandbox. End the contexts of the calls under way first.
func (s *Live) Close() {
	_ = s.box.Destroy()
	s.alone.Lock()
	defer s.alone.Unlock()
	if !s.closed {
		s.closed = true
		s.forks.destroy(&s.forks.agent)
		s.leave(s.peak.Load())
		s.release()
	}
}
