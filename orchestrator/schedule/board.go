package schedule

import (
	"log/slog"
	"maps"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// forgetAfter is how long a job with nothing to run is kept, for its counts.
const forgetAfter = 10 * time.Minute

// board is all that a scheduler knows, and its rules. It does no input or
// output, and is not safe for concurrent use.
type board struct {
	lease, backoff time.Duration
	now            time.Time
	// opens is when work may first go out; until then workers say what they hold.
	opens time.Time

	order   func(worker string, orders bus.Orders)
	giveUp  func(work bus.Work, worker, reason string)
	log     *slog.Logger
	metrics *Metrics

	jobs   map[jobKey]*job
	owners map[string]*share
	hosts  map[string]*host
	// hungry holds the hosts that have room.
	hungry map[*host]struct{}
	served uint64
	// capped says that a job is at its limit, where a lease that waits in a backlog would cost it a slot.
	capped bool
}

// share is how much of the farm a job or an owner has.
type share struct {
	running int
	// last is the value of served when it was last given a slot.
	last uint64
}

func newBoard(config Config, now time.Time) *board {
	return &board{
		lease: config.Lease, backoff: config.Backoff, now: now, log: config.Log, metrics: config.Metrics,
		jobs: map[jobKey]*job{}, owners: map[string]*share{}, hosts: map[string]*host{}, hungry: map[*host]struct{}{},
	}
}

func (b *board) interval() time.Duration { return b.lease / 6 }

// demand takes in an entry of the work queue.
func (b *board) demand(d bus.Demand) {
	key := jobKey{d.Job, d.Generation}
	j := b.jobs[key]
	if j == nil {
		if b.owners[d.Terms.Owner] == nil {
			b.owners[d.Terms.Owner] = &share{}
		}
		j = newJob(key, d, b.owners[d.Terms.Owner])
		b.jobs[key] = j
		b.countAble(j)
	}
	b.metrics.requeued.Add(float64(j.update(d, b.now)))
	if !d.Withdrawn {
		return
	}
	for _, h := range b.hosts {
		var stop []bus.Ref
		for ref, l := range h.leases {
			if l.job == j && l.span.first == d.First {
				stop = append(stop, ref)
			}
		}
		if stop != nil {
			b.order(h.id, bus.Orders{Stop: stop})
		}
	}
}

// logged notes a result that is in the log.
func (b *board) logged(ref bus.Ref) {
	if j, s := b.find(ref); s != nil {
		j.set(s, ref.Index, done)
	}
}

func (b *board) find(ref bus.Ref) (*job, *span) {
	j := b.jobs[jobKey{ref.Job, ref.Generation}]
	if j == nil {
		return nil, nil
	}
	return j, j.spanOf(ref.Index)
}

// report takes in a worker's word.
func (b *board) report(id string, r bus.Report) {
	h := b.hosts[id]
	if h == nil {
		for _, ref := range r.Done {
			b.logged(ref)
		}
		if r.Beat == nil || !r.Beat.Leaving {
			b.order(id, bus.Orders{Interval: b.interval()})
		}
		if r.Beat == nil || r.Beat.Leaving {
			return
		}
		h = b.join(id, r.Beat.Offer)
	}
	h.heard, h.room, h.ahead = b.now, r.Room, max(0, r.Ahead)
	for _, ref := range r.Done {
		b.release(h, ref)
		b.succeeded(h, ref)
		b.logged(ref)
	}
	for _, ref := range r.Returned {
		b.requeue(h, ref)
	}
	for _, fault := range r.Faults {
		b.failed(h, fault)
	}
	if r.Beat != nil {
		b.beat(h, *r.Beat)
	}
	b.weigh(h)
}

// beat squares a host's leases with what it says that it holds.
func (b *board) beat(h *host, beat bus.Beat) {
	if beat.Leaving {
		b.log.Info("worker left", "worker", h.offer.Name)
		b.drop(h, b.requeue)
		return
	}
	if h.offer, h.warm = beat.Offer, beat.Warm; beat.Draining != h.draining {
		h.draining = beat.Draining
		b.recount()
	}
	for _, l := range h.leases {
		l.unseen++
	}
	var stop []bus.Ref
	for _, ref := range beat.Holding {
		j, s := b.find(ref)
		if l := h.leases[ref]; l != nil {
			if l.unseen = 0; l.span.state(ref.Index) != leased {
				stop = append(stop, ref)
			}
		} else if s != nil && (s.state(ref.Index) == pending || s.state(ref.Index) == retrying) {
			b.grant(h, j, s, ref) // an earlier scheduler gave it, or we had given up on the host
		} else if s == nil && j != nil && len(j.stalls) > 0 {
			j.adopting = b.now.Add(2 * b.interval()) // a stalled range may have yet to tell us what it lacks
		} else {
			stop = append(stop, ref)
		}
	}
	for ref, l := range h.leases {
		if l.unseen > 1 { // one beat may have crossed our orders
			b.requeue(h, ref)
		}
	}
	if stop != nil {
		b.order(h.id, bus.Orders{Stop: stop})
	}
}

func (b *board) grant(h *host, j *job, s *span, ref bus.Ref) {
	b.release(h, ref) // it may hold one from before the rollout was wanted again
	j.set(s, ref.Index, leased)
	h.leases[ref] = &lease{job: j, span: s}
	b.served++
	for _, share := range []*share{&j.share, j.owner} {
		share.running++
		share.last = b.served
	}
}

// release ends a lease, and returns it if its rollout has now to be seen to.
func (b *board) release(h *host, ref bus.Ref) *lease {
	l := h.leases[ref]
	if l == nil {
		return nil
	}
	delete(h.leases, ref)
	l.job.running--
	l.job.owner.running--
	if l.span.state(ref.Index) != leased {
		return nil
	}
	return l
}

// requeue takes a rollout back, and holds it against no one.
func (b *board) requeue(h *host, ref bus.Ref) {
	if l := b.release(h, ref); l != nil {
		l.job.set(l.span, ref.Index, pending)
	}
}

// excuse gives every host a new lease, when their silence was ours.
func (b *board) excuse() {
	for _, h := range b.hosts {
		h.heard = b.now
	}
}

// expire does what time alone calls for.
func (b *board) expire() {
	wasCapped := b.capped
	b.capped = false
	for _, j := range b.jobs {
		b.capped = b.capped || j.waiting > 0 && j.capped()
	}
	for _, h := range b.hosts {
		if b.now.Sub(h.heard) > b.lease {
			b.log.Warn("worker went silent; its rollouts will run elsewhere", "worker", h.offer.Name, "rollouts", len(h.leases))
			b.drop(h, b.lost)
		} else if h.aside() || b.capped != wasCapped {
			b.weigh(h)
		}
	}
	for key, j := range b.jobs {
		maps.DeleteFunc(j.stalls, func(_ int64, s stall) bool { return b.now.Sub(s.at) > 4*b.lease })
		if j.wake(b.now); j.waiting+j.running == 0 && b.now.Sub(j.updated) > forgetAfter {
			delete(b.jobs, key)
		}
	}
}
