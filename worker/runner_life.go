package worker

import (
	"context"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/model"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// life is the state of one rollout.
type life struct {
	rollout tasks.Rollout
	row     *tasks.Result
	turns   []turn
	// equipped is plain with the agent's image, if it has one.
	plain, equipped sandbox.Snapshot
	// separate holds the snapshots of graders that have their own.
	separate map[*tasks.Environment]sandbox.Snapshot
	forks    *forks
	site     layer.Site
	python   bool
	tempDir  string
	controls *scoring.Controls
	releases []func()
	// agentRequests counts those that the agent's latest command made.
	agentRequests int64
	// leftRunning says that the agent's work includes a process, which no patch holds.
	leftRunning bool
	// live, if set, is the agent's sandbox, in which it acts from elsewhere.
	live *Live
	// model is nil for other agents. firstReply is set if it was asked before any sandbox was needed.
	model      *model.Agent
	firstReply *model.Outcome
	// script and keep are those of a Replay.
	script *model.Script
	keep   bool
	// crowded says that an earlier try was stopped for want of room.
	crowded bool
}

func (r *Runner) newLife(rollout tasks.Rollout, row *tasks.Result) *life {
	l := &life{
		rollout: rollout, row: row, tempDir: r.TempDir, controls: r.Controls,
		forks: &forks{gateway: r.Egress, row: row}, site: layer.Site{Blobs: r.Blobs},
	}
	l.forks.verify = l.verify
	return l
}

func (l *life) needsSandbox() bool {
	return len(l.rollout.Task.Steps) > 0 || l.turns[0].scorer.NeedsSandbox() || l.hasTools(l.turns[0]) ||
		l.rollout.Stored == nil && l.rollout.Agent.Kind == tasks.AgentCommand
}

// begin gathers all that a rollout will need, so that it never waits while it holds a sandbox.
func (l *life) begin(ctx context.Context, r *Runner) (err error) {
	snapshots := r.Snapshots
	if pool, ok := snapshots.(*SnapshotPool); ok && pool.manyJobs {
		if snapshots, err = l.settleIn(ctx, r, pool); err != nil {
			return err
		}
	}
	environment := l.rollout.Task.Environment
	l.plain, err = l.acquire(ctx, snapshots, environment)
	if environment.Harness = l.rollout.Agent.Image; err == nil && environment.Harness != nil {
		l.equipped, err = l.acquire(ctx, snapshots, environment)
	}
	l.separate = map[*tasks.Environment]sandbox.Snapshot{}
	for _, t := range l.turns {
		if own := t.task.Score.Environment; own != nil && err == nil {
			l.separate[own], err = l.acquire(ctx, snapshots, *own)
		}
	}
	if err == nil && r.Pace != nil {
		err = r.Pace(ctx)
	}
	if err == nil && r.Admission != nil {
		err = l.admit(ctx, r.Admission)
	}
	if err != nil {
		return err
	}
	info := l.plain.Info()
	l.row.Runtime, l.row.Emulated, l.row.CPUScale, l.row.Snapshot = info.Runtime, info.Emulated, info.CPUScale, info.Digest
	l.python, l.site = info.Python, siteOf(info, r.Blobs)
	return nil
}

func siteOf(info sandbox.Info, blobs blob.Source) layer.Site {
	return layer.Site{
		Workdir: info.Workdir, UID: info.UID, GID: info.GID, Blobs: blobs,
		// Tools like make must see laid files as older than the agent's first edit.
		ModTime: time.Now().Add(-2 * time.Second).Truncate(time.Second),
	}
}

func (l *life) acquire(ctx context.Context, snapshots Snapshots, environment tasks.Environment) (sandbox.Snapshot, error) {
	snapshot, release, err := snapshots.Acquire(ctx, environment)
	if err == nil {
		l.releases = append(l.releases, release)
	}
	return snapshot, err
}

func (l *life) admit(ctx context.Context, admission *Admission) error {
	asked := time.Now()
	limits, occupancy := l.rollout.Task.Environment.Limits, &l.forks.occupancy
	t := &ticket{
		snapshot: l.plain.Info().Digest, limits: amounts{limits.Memory, limits.Disk},
		crowded: l.crowded, idle: l.forks.waiting,
	}
	if occupancy.cancel != nil {
		t.occupant = occupancy
	}
	leave, err := admission.admit(ctx, t)
	if err == nil {
		if l.row.QueueMS = milliseconds(time.Since(asked)); l.firstReply == nil {
			l.row.StartedAt = time.Now().UTC()
		}
		l.releases = append(l.releases, func() { leave(amounts{l.row.PeakMemory, occupancy.peakDisk}) })
	}
	return err
}

func (l *life) end() {
	l.forks.destroy(&l.forks.agent, &l.forks.control, &l.forks.grader)
	for _, release := range slices.Backward(l.releases) {
		release()
	}
}

// Shell runs a shell in a fork as the rollout's agent would find it. Just before
// that, attach gives the command its streams, its terminal and any more variables.
func (r *Runner) Shell(ctx context.Context, rollout tasks.Rollout, attach func(*process.Command) error) (process.Exit, error) {
	l := r.newLife(rollout, &tasks.Result{})
	defer l.end()
	first := turnsOf(rollout.Task)[0]
	rollout.Task = first.task
	plan := agent.Shell(rollout)
	err := l.begin(ctx, r)
	if err == nil {
		err = l.prepare(ctx, &l.forks.agent, first, rollout, plan)
	}
	if err == nil {
		err = attach(plan.Command)
	}
	if err != nil {
		return process.Exit{}, err
	}
	return l.forks.agent.Exec(ctx, *plan.Command)
}
