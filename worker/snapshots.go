package worker

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// idleSnapshots stay open between rollouts; the rest are left to the disk cache.
const idleSnapshots = 8

// buildsAtOnce leaves a job of hundreds of environments room to run its rollouts.
var buildsAtOnce = min(max(runtime.NumCPU()/2, 3), 8)

// SnapshotPool builds each environment's snapshot when it is first needed, once.
type SnapshotPool struct {
	runtime sandbox.Runtime
	images  *image.Store
	// Builds belong to the pool, not to whichever rollout asked first.
	ctx    context.Context
	cancel context.CancelFunc
	builds sync.WaitGroup
	turns  chan struct{}

	mu      sync.Mutex
	entries map[string]*pooled
	idle    []*pooled // least recently used first
}

type pooled struct {
	key      string
	built    chan struct{}
	snapshot sandbox.Snapshot
	err      error
	users    int
}

// NewSnapshotPool returns an empty pool.
func NewSnapshotPool(runtime sandbox.Runtime, images *image.Store) *SnapshotPool {
	ctx, cancel := context.WithCancel(context.Background())
	return &SnapshotPool{
		runtime: runtime, images: images, ctx: ctx, cancel: cancel,
		turns: make(chan struct{}, buildsAtOnce), entries: map[string]*pooled{},
	}
}

// Acquire implements Snapshots. A *sandbox.BuildError is remembered; after any
// other failure the next call tries again.
func (p *SnapshotPool) Acquire(ctx context.Context, env tasks.Environment) (sandbox.Snapshot, func(), error) {
	env.Network, env.Isolation = tasks.Network{}, "" // no part of a snapshot
	key := cache.Digest(env)
	p.mu.Lock()
	entry := p.entries[key]
	if entry == nil {
		entry = &pooled{key: key, built: make(chan struct{}), users: 1}
		p.entries[key] = entry
		p.builds.Go(func() {
			entry.snapshot, entry.err = p.build(env)
			close(entry.built)
			p.release(entry)
		})
	}
	entry.users++
	p.idle = slices.DeleteFunc(p.idle, func(idle *pooled) bool { return idle == entry })
	p.mu.Unlock()

	var err error
	select {
	case <-entry.built:
		err = entry.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		p.release(entry)
		return nil, nil, err
	}
	return entry.snapshot, sync.OnceFunc(func() { p.release(entry) }), nil
}

func (p *SnapshotPool) release(entry *pooled) {
	var surplus *pooled
	p.mu.Lock()
	entry.users--
	select {
	case <-entry.built:
		if entry.err == nil && entry.users == 0 {
			p.idle = append(p.idle, entry)
		} else if entry.err != nil && !errors.As(entry.err, new(*sandbox.BuildError)) && p.entries[entry.key] == entry {
			delete(p.entries, entry.key)
		}
	default:
	}
	if len(p.idle) > idleSnapshots {
		surplus, p.idle = p.idle[0], p.idle[1:]
		delete(p.entries, surplus.key)
	}
	p.mu.Unlock()
	if surplus != nil {
		_ = surplus.snapshot.Close()
	}
}

func (p *SnapshotPool) build(env tasks.Environment) (sandbox.Snapshot, error) {
	select {
	case p.turns <- struct{}{}:
		defer func() { <-p.turns }()
	case <-p.ctx.Done():
		return nil, p.ctx.Err()
	}
	root, err := p.images.Prepare(p.ctx, env, p.runtime)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	return p.runtime.Snapshot(p.ctx, Spec(root, env))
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
	for _, entry := range p.entries {
		if entry.err == nil {
			err = errors.Join(err, entry.snapshot.Close())
		}
	}
	p.entries, p.idle = nil, nil
	return err
}
