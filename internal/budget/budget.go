// Package budget bounds the memory that requests take together. A request waits on disk while
// its client sends or reads, and holds a part of a Budget only while it is worked on.
package budget

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	// DefaultSize is a Budget's, in bytes, for work that does not grow with the host.
	DefaultSize = 512 << 20
	// maxLight is the cost up to which a request never waits behind a heavier one.
	maxLight = 4 << 20
)

// Budget is memory that requests take turns at. It is safe for concurrent use.
//
// Whoever holds a part must not ask the same Budget for more, since two who did could wait for each other.
type Budget struct{ light, heavy *pool }

// New returns a Budget of size bytes for heavy requests, and a quarter as much again for light ones.
func New(size int64) *Budget { return &Budget{newPool(size / 4), newPool(size)} }

// Hold waits until cost bytes are free. One owner gets at most half, and a request that costs more
// than that gets that half to itself. Unless there is an error, release must be called; it may be repeated.
func (b *Budget) Hold(ctx context.Context, owner string, cost int64) (release func(), err error) {
	if cost <= maxLight {
		return b.light.hold(ctx, owner, cost)
	}
	return b.heavy.hold(ctx, owner, cost)
}

// pool serves in order of arrival.
// An owner's requests first line up among themselves, so that they crowd out no other's.
type pool struct {
	all       *semaphore.Weighted
	shareSize int64

	mu     sync.Mutex
	shares map[string]*share
}

type share struct {
	*semaphore.Weighted
	// requests counts those that hold or wait.
	requests int
}

func newPool(size int64) *pool {
	return &pool{all: semaphore.NewWeighted(size), shareSize: size / 2, shares: map[string]*share{}}
}

func (p *pool) hold(ctx context.Context, owner string, cost int64) (release func(), err error) {
	cost = min(cost, p.shareSize)
	own := p.join(owner)
	if err = own.Acquire(ctx, cost); err == nil {
		if err = p.all.Acquire(ctx, cost); err != nil {
			own.Release(cost)
		}
	}
	if err != nil {
		p.leave(owner)
		return nil, err
	}
	return sync.OnceFunc(func() {
		p.all.Release(cost)
		own.Release(cost)
		p.leave(owner)
	}), nil
}

func (p *pool) join(owner string) *share {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.shares[owner] == nil {
		p.shares[owner] = &share{Weighted: semaphore.NewWeighted(p.shareSize)}
	}
	p.shares[owner].requests++
	return p.shares[owner]
}

func (p *pool) leave(owner string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.shares[owner].requests--; p.shares[owner].requests == 0 {
		delete(p.shares, owner)
	}
}
