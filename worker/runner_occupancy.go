package worker

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// persist begins a rollout again whenever this host cut it short: for want of room, or because its cache was
// deleted. An agent can cause neither. They use up none of the scheduler's attempts, so neither ends in a null.
func (r *Runner) persist(ctx context.Context, rollout tasks.Rollout, try func(context.Context, *life) error) error {
	for losses, crowded := 0, false; ; rollout.Attempt++ {
		err := r.once(ctx, rollout, crowded, try)
		switch {
		case ctx.Err() != nil, r.Replay != nil: // a replay has used up its tape
			return err
		case errors.Is(err, errCrowdedOut):
			crowded = true
			slog.Warn("stopped a rollout, to run it again", "task", rollout.Task.ID, "sample", rollout.Sample,
				"reason", err)
		case errors.Is(err, cache.ErrDeleted) && losses < maxLosses:
			losses++
		default:
			return err
		}
	}
}

func (r *Runner) once(ctx context.Context, rollout tasks.Rollout, crowded bool,
	try func(context.Context, *life) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	row := tasks.NewResult(rollout)
	l := r.newLife(rollout, &row)
	defer l.end()
	if l.crowded = crowded; r.Replay == nil {
		l.forks.occupancy.cancel = cancel
	}
	return try(ctx, l)
}

// cutShort returns why nothing that the rollout's sandboxes have said can be trusted, or nil.
func (l *life) cutShort(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return l.verify()
}

// occupancy is a rollout's sandboxes as Admission sees them, from its own goroutine.
type occupancy struct {
	// cancel is nil for a rollout that cannot be begun again.
	cancel context.CancelCauseFunc

	mu    sync.Mutex
	boxes map[*fork]sandbox.Sandbox
	// peakDisk is that of its largest sandbox so far.
	peakDisk int64
}

func (t *occupancy) add(box *fork) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.boxes == nil {
		t.boxes = map[*fork]sandbox.Sandbox{}
	}
	t.boxes[box] = box.Sandbox
}

// destroy counts the sandbox until it is gone.
func (t *occupancy) destroy(box *fork) error {
	if meter, ok := box.Sandbox.(sandbox.Meter); ok {
		t.peakDisk = max(t.peakDisk, meter.HostDisk())
	}
	err := box.Destroy()
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.boxes, box)
	return err
}

func (t *occupancy) all() []sandbox.Sandbox {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.boxes))
}

func (t *occupancy) holds(r resource) (sum int64, known bool) {
	for _, box := range t.all() {
		meter, ok := box.(sandbox.Meter)
		var bytes int64
		if ok && r == disk {
			bytes = meter.HostDisk()
		} else if ok {
			bytes, ok = meter.HostMemory()
		}
		if sum += bytes; !ok {
			return 0, false
		}
	}
	return sum, true
}

// stop does not wait for a guest to end its commands, since the host needs the room now.
func (t *occupancy) stop(cause error) {
	t.cancel(cause)
	for _, box := range t.all() {
		go func() { _ = box.Destroy() }() // the rollout's own call reports a failure
	}
}
