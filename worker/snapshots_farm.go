package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// OfferedRuntime is one that a worker may run rollouts on.
type OfferedRuntime struct {
	Runtime   sandbox.Runtime
	Isolation tasks.Isolation
}

// NewFarmPool returns an empty pool for many jobs, which share the snapshots that they can.
// A Runner puts each rollout on the first of the runtimes that meets its floor.
func NewFarmPool(runtimes []OfferedRuntime, images *image.Store) *SnapshotPool {
	p := NewSnapshotPool(nil, images)
	p.runtimes, p.manyJobs = runtimes, true
	return p
}

// placed is a pool as one rollout sees it.
type placed struct {
	pool    *SnapshotPool
	job     image.Job
	runtime int
}

func (p placed) Acquire(ctx context.Context, env tasks.Environment) (sandbox.Snapshot, func(), error) {
	snapshot, release, err := p.pool.acquire(ctx, p.job, p.runtime, env)
	if failure, ok := errors.AsType[*sandbox.BuildError](err); ok && failure.OnThisHost {
		err = errors.New(failure.Reason) // a farm fault, which another worker may not have
	}
	return snapshot, release, err
}

// notPermitted is a farm fault, since another worker may have been told otherwise.
func notPermitted(err error) error {
	return fmt.Errorf("the worker's operator has not permitted this: %v", err)
}

// prefetcher is a blob.Source whose blobs may be far away.
type prefetcher interface {
	Prefetch(ctx context.Context, digests []string) error
}

// settleIn does for each rollout of a farm what `run` does once for its one job. It
// checks the endpoints, sees that the files are on this host, and picks the runtime.
func (l *life) settleIn(ctx context.Context, r *Runner, pool *SnapshotPool) (Snapshots, error) {
	if r.Egress != nil && l.rollout.Stored == nil {
		if err := r.Egress.Check(ctx, l.rollout.Agent.Servers()); err != nil {
			return nil, notPermitted(err)
		}
	}
	if source, ok := r.Blobs.(prefetcher); ok {
		if err := source.Prefetch(ctx, l.blobs()); err != nil {
			return nil, err
		}
	}
	floor := l.rollout.Task.Environment.Isolation
	for _, t := range l.turns {
		if own := t.task.Score.Environment; own != nil && !floor.Satisfies(own.Isolation) {
			floor = own.Isolation
		}
	}
	runtime := slices.IndexFunc(pool.runtimes, func(r OfferedRuntime) bool { return r.Isolation.Satisfies(floor) })
	if runtime < 0 {
		return nil, fmt.Errorf("this worker has no runtime with %s isolation", floor)
	}
	job := image.Job{ID: l.rollout.JobID, Generation: l.rollout.Generation, Owner: l.rollout.Owner}
	return placed{pool, job, runtime}, nil
}

// blobs lists the stored files that may be laid into the rollout's sandboxes.
func (l *life) blobs() (digests []string) {
	lists := [][]tasks.File{l.rollout.Agent.Files}
	for _, t := range l.turns {
		lists = append(lists, t.files, t.task.SolutionFiles, t.task.Score.Files)
		for _, part := range t.task.Score.Parts {
			lists = append(lists, part.Files)
		}
	}
	for _, files := range lists {
		for _, file := range files {
			if file.Blob != "" {
				digests = append(digests, file.Blob)
			}
		}
	}
	return digests
}
