package fleet

import (
	"context"
	"time"
)

// SetClock must be called before any request.
func (f *Fleet) SetClock(now func() time.Time) { f.memo.now = now }

func (f *Fleet) Sweep(ctx context.Context) error { return f.memo.sweep(ctx) }
