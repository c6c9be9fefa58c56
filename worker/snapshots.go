package worker

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	// idleSnapshots stay open between rollouts; the rest are left to the disk cache.
	idleSnapshots = 8
	// maxRemembered bounds the failed builds, and each snapshot's jobs, that a pool knows of.
	maxRemembered = 4096
)

// buildsAtOnce leaves a job of hundreds of environments room to run its rollouts.
var buildsAtOnce = min(max(runtime.NumCPU()/2, 3), 8)

// SnapshotPool builds each environment's snapshot when it is first needed, once.
type SnapshotPool struct {
	runtimes []OfferedRuntime
	// manyJobs is set on a worker of a farm.
	manyJobs bool
	images   *image.Store
	// Builds belong to the pool, not to whichever rollout asked first.
	ctx    context.Context
	cancel context.CancelFunc
	builds sync.WaitGroup
	turns  chan struct{}

	mu sync.Mutex
	// entries has several for an environment when jobs differ on what its tags mean.
	entries map[poolKey][]*pooled
	// idle and failed have the least recently used first.
	idle, failed []*pooled
	// lostAt is when the cache was last found deleted.
	lostAt time.Time
	// lost has the snapshots that went with it and are not back, with the time of any failure to build one again.
	lost map[poolKey]time.Time
}

type poolKey struct {
	runtime     int
	environment string
}

type pooled struct {
	key poolKey
	// jobs are those that it is known to be right for.
	jobs  map[image.Job]bool
	users int
	// early says that Warm made it, and that no rollout has asked for it yet.
	early bool
	// retired says that its files were deleted.
	retired bool

	built    chan struct{}
	snapshot sandbox.Snapshot
	origins  image.Origins
	err      error
}

func (e *pooled) ready() bool {
	select {
	case <-e.built:
		return true
	default:
		return false
	}
}

// NewSnapshotPool returns an empty pool, for one job.
func NewSnapshotPool(runtime sandbox.Runtime, images *image.Store) *SnapshotPool {
	ctx, cancel := context.WithCancel(context.Background())
	return &SnapshotPool{
		runtimes: []OfferedRuntime{{Runtime: runtime}}, images: images, ctx: ctx, cancel: cancel,
		turns: make(chan struct{}, buildsAtOnce), entries: map[poolKey][]*pooled{}, lost: map[poolKey]time.Time{},
	}
}

// Acquire implements Snapshots. A *sandbox.BuildError is remembered; after any
// other failure the next call tries again.
func (p *SnapshotPool) Acquire(ctx context.Context, env tasks.Environment) (sandbox.Snapshot, func(), error) {
	return p.acquire(ctx, image.Job{}, 0, env)
}

// Warm begins to build what Acquire will be asked for, and does not wait.
func (p *SnapshotPool) Warm(env tasks.Environment) {
	key, env := keyOf(0, env)
	entry, _, _ := p.enter(key, image.Job{}, env, nil)
	p.mu.Lock()
	entry.early = true
	p.mu.Unlock()
	p.release(entry)
}

func keyOf(runtime int, env tasks.Environment) (poolKey, tasks.Environment) {
	env.Network, env.Isolation = tasks.Network{}, "" // no part of a snapshot
	return poolKey{runtime, cache.Digest(env)}, env
}

// acquire takes over another job's snapshot where it can, but never its failure.
func (p *SnapshotPool) acquire(ctx context.Context, job image.Job, runtime int, env tasks.Environment) (sandbox.Snapshot, func(), error) {
	key, env := keyOf(runtime, env)
	for unsuited := []*pooled(nil); ctx.Err() == nil; {
		entry, ours, warm := p.enter(key, job, env, unsuited)
		select {
		case <-entry.built:
			if loss := verify(entry.snapshot); entry.err == nil && loss != nil {
				p.retire(entry, loss)
				break
			}
			if entry.err == nil && (ours || p.adopt(ctx, job, entry)) {
				p.images.Meter.Count(cache.KindSnapshot, warm)
				release := sync.OnceFunc(func() { p.release(entry) })
				if err := p.images.Host.Mend(); err != nil {
					release()
					return nil, nil, err
				}
				return entry.snapshot, release, nil
			}
			if ours {
				p.release(entry)
				return nil, nil, entry.err
			}
		case <-ctx.Done():
		}
		p.release(entry)
		unsuited = append(unsuited, entry)
	}
	return nil, nil, ctx.Err()
}

// enter holds the job's own entry, or else one that may suit it, or else a new one.
func (p *SnapshotPool) enter(key poolKey, job image.Job, env tasks.Environment, unsuited []*pooled) (entry *pooled, ours, warm bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.entries[key] {
		if e.jobs[job] {
			entry = e
			break
		} else if (!e.ready() || e.err == nil) && !slices.Contains(unsuited, e) {
			entry = e
		}
	}
	if entry == nil {
		fresh := &pooled{key: key, jobs: map[image.Job]bool{job: true}, built: make(chan struct{}), users: 1}
		entry, p.entries[key] = fresh, append(p.entries[key], fresh)
		p.builds.Go(func() {
			fresh.err = p.build(fresh, job, env)
			close(fresh.built)
			p.release(fresh)
		})
	}
	entry.users++
	p.idle, p.failed = without(p.idle, entry), without(p.failed, entry)
	warm, entry.early = entry.ready() && !entry.early, false
	return entry, entry.jobs[job], warm
}

func (p *SnapshotPool) adopt(ctx context.Context, job image.Job, entry *pooled) bool {
	if !p.images.Suits(ctx, job, entry.origins) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(entry.jobs) >= maxRemembered {
		clear(entry.jobs)
	}
	entry.jobs[job] = true
	return true
}

func without(entries []*pooled, entry *pooled) []*pooled {
	return slices.DeleteFunc(entries, func(e *pooled) bool { return e == entry })
}

func (p *SnapshotPool) release(entry *pooled) {
	var surplus *pooled
	p.mu.Lock()
	switch entry.users--; {
	case !entry.ready():
	case entry.err != nil && !errors.As(entry.err, new(*sandbox.BuildError)):
		p.forget(entry)
	case entry.users > 0:
	case entry.retired:
		surplus = entry
	case entry.err != nil:
		if p.failed = append(p.failed, entry); len(p.failed) > maxRemembered {
			p.forget(p.failed[0])
			p.failed = p.failed[1:]
		}
	default:
		if p.idle = append(p.idle, entry); len(p.idle) > idleSnapshots {
			surplus, p.idle = p.idle[0], p.idle[1:]
			p.forget(surplus)
		}
	}
	p.mu.Unlock()
	if surplus != nil {
		_ = surplus.snapshot.Close()
	}
}

func (p *SnapshotPool) forget(entry *pooled) {
	if rest := without(p.entries[entry.key], entry); len(rest) > 0 {
		p.entries[entry.key] = rest
	} else {
		delete(p.entries, entry.key)
	}
}

func (p *SnapshotPool) build(entry *pooled, job image.Job, env tasks.Environment) error {
	select {
	case p.turns <- struct{}{}:
		defer func() { <-p.turns }()
	case <-p.ctx.Done():
		return p.ctx.Err()
	}
	runtime := p.runtimes[entry.key.runtime].Runtime
	return p.rebuild(entry, func(ctx context.Context) (sandbox.Snapshot, error) {
		root, err := p.images.PrepareFor(ctx, job, env, runtime)
		if err != nil {
			return nil, err
		}
		defer func() { _ = root.Close() }()
		entry.origins = root.Origins
		return runtime.Snapshot(ctx, Spec(root, env))
	})
}

// Spec describes the snapshot of env on its image.
func Spec(root *image.Image, env tasks.Environment) sandbox.Spec {
	config := root.Config.For(env)
	return sandbox.Spec{
		Root: root, Workdir: config.Workdir, User: config.User, Env: config.Env,
		Limits: env.Limits, Preload: env.Preload, Programs: scoring.Programs(),
	}
}

// Close stops builds and closes every snapshot. Destroy their forks first.
func (p *SnapshotPool) Close() error {
	p.cancel()
	p.builds.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	for _, entries := range p.entries {
		for _, entry := range entries {
			if entry.err == nil {
				err = errors.Join(err, entry.snapshot.Close())
			}
		}
	}
	p.entries, p.idle, p.failed = nil, nil, nil
	return err
}
