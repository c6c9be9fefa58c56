package egress

import (
	"context"
	"sync"
	"time"
)

// budget counts the time during which any request to an endpoint is under way.
type budget struct {
	// ctx ends when the time is spent.
	ctx   context.Context
	spend context.CancelFunc

	mu       sync.Mutex
	left     time.Duration
	requests int
	since    time.Time
	timer    *time.Timer
}

func newBudget(ctx context.Context, total time.Duration) *budget {
	b := &budget{left: total}
	b.ctx, b.spend = context.WithCancel(ctx)
	return b
}

func (b *budget) begin() (end func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.requests++; b.requests == 1 {
		b.since, b.timer = time.Now(), time.AfterFunc(b.left, b.spend)
	}
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.requests--; b.requests == 0 {
			b.timer.Stop()
			b.left -= time.Since(b.since)
		}
	}
}

// Waiting reports whether the sandbox is waiting on an endpoint, within its budget.
func (s *Session) Waiting() bool {
	b := s.waiting
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.requests > 0 && b.ctx.Err() == nil
}
