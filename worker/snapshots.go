package worker

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	// defaultWorkdir stands in for an image's "/" too: changes are carried to
	// the grader from the workdir, and from "/" they would include its tools.
	defaultWorkdir = "/workspace"
	// idleSnapshots stay open between rollouts; the rest are left to the disk cache.
	idleSnapshots = 8
)

// SnapshotPool builds each environment's snapshot when it is first needed, once.
type SnapshotPool struct {
	runtime sandbox.Runtime
	images  *image.Store
	// Builds belong to the pool, not to whichever rollout asked first.
	ctx    context.Context
	cancel context.CancelFunc
	builds sync.WaitGroup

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
	return &SnapshotPool{runtime: runtime, images: images, ctx: ctx, cancel: cancel, entries: map[string]*pooled{}}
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
	root, err := p.images.Open(p.ctx, env.Image)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	return p.runtime.Snapshot(p.ctx, Spec(root, env))
}

// Spec describes the snapshot of env on its image.
func Spec(root *image.Image, env tasks.Environment) sandbox.Spec {
	spec := sandbox.Spec{
		Root: root, Workdir: cmp.Or(env.Workdir, root.Config.Workdir), User: cmp.Or(env.User, root.Config.User),
		Env: map[string]string{}, Limits: env.Limits, Preload: env.Preload, Programs: scoring.Programs(),
	}
	if spec.Workdir == "" || spec.Workdir == "/" && env.Workdir == "" {
		spec.Workdir = defaultWorkdir
	}
	maps.Copy(spec.Env, root.Config.Env)
	maps.Copy(spec.Env, env.Env)
	return spec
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
