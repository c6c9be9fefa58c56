package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	// deletionTime lets whoever is deleting the cache finish, before it is built again.
	deletionTime = time.Second
	// maxLosses is how often one build, or one rollout, is begun again for a deleted cache.
	maxLosses = 8
	// failureShows is how long Health tells of a failure to rebuild, unless a rebuild works sooner.
	failureShows = 5 * time.Minute
)

// cachedSnapshot is a pool's snapshot, with the cache entries that it rests on.
type cachedSnapshot struct {
	sandbox.Snapshot
	holdings *cache.Holdings
}

// Fork follows the entries that a runtime takes only for its first fork.
func (s cachedSnapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	return s.Snapshot.Fork(s.holdings.Follow(ctx), options)
}

// verify returns a cache.ErrDeleted if the snapshot has lost files. Nothing that its forks have said then counts.
func verify(snapshot sandbox.Snapshot) error {
	if s, ok := snapshot.(cachedSnapshot); ok {
		return s.holdings.Verify()
	}
	return nil
}

// verify covers all the snapshots of a rollout.
func (l *life) verify() error {
	err := errors.Join(verify(l.plain), verify(l.equipped))
	for _, snapshot := range l.separate {
		err = errors.Join(err, verify(snapshot))
	}
	return err
}

// retire keeps a snapshot that has lost files from any further rollout. Its last user closes it.
func (p *SnapshotPool) retire(entry *pooled, loss error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !entry.retired {
		p.images.Host.Notice(fmt.Sprintf("warning: %v; it is built again", loss))
		entry.retired, p.lostAt, p.lost[entry.key] = true, time.Now(), time.Time{}
		p.forget(entry)
	}
}

// rebuild is build, for as often as the cache is deleted under it.
func (p *SnapshotPool) rebuild(entry *pooled, build func(ctx context.Context) (sandbox.Snapshot, error)) (err error) {
	for range maxLosses {
		p.mu.Lock()
		since := time.Since(p.lostAt)
		p.mu.Unlock()
		select {
		case <-time.After(deletionTime - since):
		case <-p.ctx.Done():
			return p.ctx.Err()
		}
		err = p.buildWhole(entry, build)
		if p.noteBuild(entry.key, err); !errors.Is(err, cache.ErrDeleted) {
			break
		}
	}
	return err
}

func (p *SnapshotPool) noteBuild(key poolKey, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch _, wasLost := p.lost[key]; {
	case err == nil:
		delete(p.lost, key)
	case errors.Is(err, cache.ErrDeleted):
		p.lostAt = time.Now()
	case wasLost:
		p.lost[key] = time.Now()
	}
}

func (p *SnapshotPool) buildWhole(entry *pooled, build func(ctx context.Context) (sandbox.Snapshot, error)) error {
	if err := p.images.Host.Mend(); err != nil {
		return err
	}
	holdings := new(cache.Holdings)
	snapshot, err := build(holdings.Follow(p.ctx))
	if loss := holdings.Verify(); loss != nil {
		if err == nil {
			_ = snapshot.Close()
		}
		return loss
	}
	entry.snapshot = cachedSnapshot{snapshot, holdings}
	return err
}

// Health says why the host's cache cannot be built, or was not when it had been deleted.
func (p *SnapshotPool) Health() error {
	if err := p.images.Host.Check(); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, failed := range p.lost {
		if time.Since(failed) < failureShows { // anyone may ask, and the fault itself may name a user's image
			return errors.New("the cache was deleted, and building it again has failed; the worker's log says why")
		}
	}
	return nil
}
