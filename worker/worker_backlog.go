package worker

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const (
	// horizon is how far ahead a worker takes work, judging by how long its last rollouts took.
	horizon = 250 * time.Millisecond
	// aheadPerSlot bounds that work, and keeps a report within one message.
	aheadPerSlot = 4
	maxAhead     = 2048
	// overdue is how long a rollout waits, once that judgement has proved wrong, before it is handed back.
	overdue = time.Second
)

// claim is a rollout that a worker holds. It has a context from when it is started.
type claim struct {
	work     bus.Work
	received time.Time
	ctx      context.Context
	stop     context.CancelFunc
	// took leaves out the wait for its commit: a busy server is the last reason to send it more reports.
	took time.Duration
}

// backlog keeps quick rollouts waiting on the worker. A slot then never waits for
// the scheduler, and one report and one order serve many. The desk's lock guards it.
type backlog struct {
	ctx  context.Context
	fill func(*claim)

	slots, running int
	waiting        []*claim
	// ahead is how many it would have waiting.
	ahead     int
	lastStart time.Time
	watched   bool
	// committing counts the slots that wait only for the log. It needs no lock.
	committing atomic.Int64
}

func (b *backlog) enqueue(c *claim, now time.Time) {
	if b.running == b.slots {
		b.waiting = append(b.waiting, c)
		return
	}
	b.running++
	b.fill(b.start(c, now))
}

// dequeue returns what is to run in a slot that has come free, if anything.
func (b *backlog) dequeue(now time.Time) *claim {
	if len(b.waiting) == 0 {
		b.running--
		return nil
	}
	c := b.waiting[0]
	b.waiting = b.waiting[1:]
	return b.start(c, now)
}

func (b *backlog) start(c *claim, now time.Time) *claim {
	c.ctx, c.stop = context.WithCancel(b.ctx)
	b.lastStart = now
	return c
}

// learn raises ahead by a step for each quick rollout, and drops it at once after a slow or failed one.
func (b *backlog) learn(took time.Duration, well bool) {
	if !well || took > horizon {
		b.ahead = 0
		return
	}
	b.ahead = min(b.ahead+1, b.slots*int(horizon)/int(max(took, horizon/aheadPerSlot)), maxAhead)
}

// canDefer reports whether word of some finished rollouts can wait for more. With few of them, an order is likely on its way.
func (b *backlog) canDefer(finished int) bool {
	return len(b.waiting) > b.ahead/3 || b.running == b.slots && finished < b.ahead/2
}

// handBack returns some of the waiting rollouts to the scheduler.
func (d *desk) handBack(unwanted func(*claim) bool) {
	d.waiting = slices.DeleteFunc(d.waiting, func(c *claim) bool {
		if !unwanted(c) {
			return false
		}
		delete(d.held, c.work.Ref)
		d.unsent.Returned = append(d.unsent.Returned, c.work.Ref)
		return true
	})
}

// watchBacklog keeps rollouts from waiting behind slow ones while another host may be idle.
func (d *desk) watchBacklog() {
	if d.watched || len(d.waiting) == 0 {
		return
	}
	d.watched = true
	time.AfterFunc(overdue, func() {
		d.change(func() {
			if time.Since(d.lastStart) >= overdue && d.committing.Load() == 0 {
				d.ahead = 0
			}
			if d.ahead == 0 {
				d.handBack(func(c *claim) bool { return time.Since(c.received) >= overdue })
			}
			d.watched = false
			d.watchBacklog()
		})
	})
}
