package worker

import (
	"context"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// life is the state of one rollout.
type life struct {
	rollout tasks.Rollout
	row     *tasks.Result
	// equipped is plain with the agent's image, if it has one.
	plain, equipped sandbox.Snapshot
	forks           *forks
	site            layer.Site
	python          bool
	tempDir         string
	releases        []func()
}

func needsSandbox(rollout tasks.Rollout) bool {
	scorer, err := scoring.For(rollout.Task.Score)
	return len(rollout.Task.Steps) > 0 || err == nil && scorer.NeedsSandbox() || rollout.Stored == nil && rollout.Agent.Kind == tasks.AgentCommand
}

// begin gathers all that a rollout will need, so that it never waits while it holds a sandbox.
func (r *Runner) begin(ctx context.Context, rollout tasks.Rollout, row *tasks.Result, sandboxed bool) (*life, error) {
	l := &life{rollout: rollout, row: row, tempDir: r.TempDir, forks: &forks{gateway: r.Egress, row: row}}
	if !sandboxed {
		row.Runtime, row.CPUScale = "none", 1
		return l, nil
	}
	environment := rollout.Task.Environment
	var err error
	l.plain, err = l.acquire(ctx, r.Snapshots, environment)
	if environment.Harness = rollout.Agent.Image; err == nil && environment.Harness != nil {
		l.equipped, err = l.acquire(ctx, r.Snapshots, environment)
	}
	if err == nil && r.Admission != nil {
		err = l.admit(ctx, r.Admission)
	}
	if err != nil {
		l.end()
		return nil, err
	}
	info := l.plain.Info()
	row.Runtime, row.Emulated, row.CPUScale, row.Snapshot = info.Runtime, info.Emulated, info.CPUScale, info.Digest
	l.python = info.Python
	l.site = layer.Site{
		Workdir: info.Workdir, UID: info.UID, GID: info.GID, Blobs: r.Blobs,
		// Tools like make must see laid files as older than the agent's first edit.
		ModTime: time.Now().Add(-2 * time.Second).Truncate(time.Second),
	}
	return l, nil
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
	leave, err := admission.admit(ctx, l.plain.Info().Digest, l.rollout.Task.Environment.Limits.Memory)
	if err == nil {
		l.row.QueueMS, l.row.StartedAt = milliseconds(time.Since(asked)), time.Now().UTC()
		l.releases = append(l.releases, func() { leave(l.row.PeakMemory) })
	}
	return err
}

func (l *life) end() {
	l.forks.destroy()
	for _, release := range slices.Backward(l.releases) {
		release()
	}
}

// stage starts a fork as the rollout's agent finds it.
func (l *life) stage(ctx context.Context, rollout tasks.Rollout, plan agent.Plan) (sandbox.Sandbox, error) {
	snapshot := l.plain
	if rollout.Agent.Image != nil {
		snapshot = l.equipped
	}
	box, err := l.forks.next(ctx, snapshot, false, egress.Grant{
		Allow: rollout.Task.Environment.Network.Allow, Endpoints: rollout.Agent.Endpoints, EndpointTime: rollout.Agent.EndpointTime,
	})
	if err != nil {
		return nil, err
	}
	return box, scoring.Lay(ctx, box, l.site.Files(rollout.Task.Files...), l.site.Files(plan.Files...))
}

// Shell runs a shell in a fork as the rollout's agent would find it. Just before
// that, attach gives the command its streams, its terminal and any more variables.
func (r *Runner) Shell(ctx context.Context, rollout tasks.Rollout, attach func(*process.Command) error) (process.Exit, error) {
	l, err := r.begin(ctx, rollout, &tasks.Result{}, true)
	if err != nil {
		return process.Exit{}, err
	}
	defer l.end()
	plan := agent.Shell(rollout)
	box, err := l.stage(ctx, rollout, plan)
	if err == nil {
		err = attach(plan.Command)
	}
	if err != nil {
		return process.Exit{}, err
	}
	return box.Exec(ctx, *plan.Command)
}
