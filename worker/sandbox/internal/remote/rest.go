package remote

import (
	"context"
	"time"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

const (
	// restAfter is how long a command must have been idle while its clock stood still.
	restAfter = 1500 * time.Millisecond
	// restCPU is what a resting machine may use, before scaling, until its command is looked at again.
	restCPU = 100 * time.Millisecond
	// The host looks for the endpoint's answer and at CPU time less and less often, since thousands may rest at once.
	shortestLook, longestLook = 250 * time.Millisecond, 8 * time.Second
)

// Rester is a Machine that is dear to wake. It is spared the events of a command that only waits on an endpoint.
type Rester interface {
	// Rest may use the lull, which lasts until ctx ends.
	Rest(ctx context.Context)
}

// rest is one command's lulls. No limit can be passed during one: wall time
// stands still, and the host's own count of CPU time ends it.
type rest struct {
	*remote
	target *patientStream
	paused func() bool

	cpu       time.Duration
	lastEvent time.Time
	idle      time.Duration
	// stop is set during a lull.
	stop context.CancelFunc
}

// consider starts a lull if, by this event, the command has been idle for long enough.
func (r *rest) consider(now time.Time, event wire.Event, waiting bool) {
	elapsed, used := now.Sub(r.lastEvent), event.CPU-r.cpu
	if r.idle += elapsed; !waiting || event.Runnable || used > elapsed/50 || r.lastEvent.IsZero() {
		r.idle = 0
	}
	r.lastEvent, r.cpu = now, event.CPU
	if r.idle < restAfter {
		return
	}
	if machine, ok := r.machine.(Rester); ok {
		var ctx context.Context
		ctx, r.stop = context.WithCancel(context.Background())
		go r.keep(ctx, machine)
	}
}

// end ends the lull, and reports whether there was one.
func (r *rest) end() bool {
	if r.stop == nil {
		return false
	}
	r.stop()
	r.stop, r.lastEvent = nil, time.Time{}
	return true
}

func (r *rest) keep(ctx context.Context, machine Rester) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	start := time.Now()
	before, _ := r.machine.CPU()
	c, err := r.open(wire.Request{Rest: r.target.StreamID()})
	if err != nil {
		return // the command's own stream will say why
	}
	defer c.stream.abandon()
	r.target.excused.Add(1)
	defer r.target.excused.Add(-1)
	go machine.Rest(ctx)

	for ctx.Err() == nil && r.paused() {
		if cpu, ok := r.machine.CPU(); !ok || float64(cpu-before) > float64(restCPU)*r.scale {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(min(max(time.Since(start)/8, shortestLook), longestLook)):
		}
	}
	cancel()
	_ = c.SendMessage(time.Now().UnixNano())
}
