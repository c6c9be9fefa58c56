package lane

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// pacedStarts is how many batch rollouts may start each second, for each core.
	pacedStarts = 10
	// paceLasts bridges the gaps between a caller's requests.
	paceLasts = 250 * time.Millisecond
)

// pacer spaces out the starts of batch rollouts while callers wait. Much of a start is
// done outside the sandbox's cgroup, where it yields to nobody.
type pacer struct {
	starts  *rate.Limiter
	holders atomic.Int64
	until   atomic.Pointer[time.Time]
}

func newPacer(cores int) *pacer {
	p := &pacer{starts: rate.NewLimiter(rate.Limit(pacedStarts*cores), (cores+7)/8)}
	p.until.Store(new(time.Time))
	return p
}

func (p *pacer) hold() (release func()) {
	p.holders.Add(1)
	return func() {
		p.until.Store(new(time.Now().Add(paceLasts)))
		p.holders.Add(-1)
	}
}

func (p *pacer) wait(ctx context.Context) error {
	if p.holders.Load() == 0 && time.Now().After(*p.until.Load()) {
		return nil
	}
	return p.starts.Wait(ctx)
}
