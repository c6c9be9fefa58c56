package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const (
	// maxAttempts is how many farm faults turn a rollout into an error row.
	maxAttempts = 3
	// maxLosses ends a rollout that takes down each worker that runs it, or that only hosts set aside
	// can run. These are counted apart from faults, since most have nothing to do with the rollout.
	maxLosses = 10
	// A host is shaky after this many faults in a row, and gets retries last.
	shakyAfter = 3
	// A host is set aside once others have run this many of the rollouts that it failed in a row.
	// A job that fails everywhere thus counts against no host.
	asideAfter = 5
)

// trouble is the history of a rollout that has met a fault.
type trouble struct {
	attempts int64
	losses   int
	failures []failure
	due      time.Time
}

type failure struct {
	host *host
	// successes is the host's count at the time.
	successes uint64
}

// health is how a host has been doing.
type health struct {
	successes uint64
	// streak counts faults since the last success, and proven those that another host got past.
	streak, proven int
	lastFault      string
	probes         int
	probeAt        time.Time
}

func (h *health) aside() bool { return h.proven >= asideAfter }

func (j *job) trouble(index int64) *trouble {
	if j.troubles[index] == nil {
		j.troubles[index] = &trouble{}
	}
	return j.troubles[index]
}

func (b *board) succeeded(h *host, ref bus.Ref) {
	if h.aside() {
		b.log.Info("worker is back in use", "worker", h.offer.Name)
	}
	h.health = health{successes: h.successes + 1}
	j, _ := b.find(ref)
	if j == nil || j.troubles[ref.Index] == nil {
		return
	}
	for _, f := range j.troubles[ref.Index].failures {
		if other := f.host; other.successes == f.successes {
			if other.proven++; other.proven == asideAfter {
				b.log.Warn("worker set aside: it fails what others can run", "worker", other.offer.Name, "error", other.lastFault)
				other.probeAt = b.now.Add(b.lease)
				b.weigh(other)
			}
		}
	}
	delete(j.troubles, ref.Index)
}

func (b *board) failed(h *host, fault bus.Fault) {
	l := b.release(h, fault.Ref)
	if l == nil {
		return
	}
	b.metrics.retries.WithLabelValues("fault").Inc()
	h.streak++
	h.lastFault = fault.Reason
	if h.aside() {
		h.probes++
		h.probeAt = b.now.Add(b.lease << min(h.probes, 5))
		b.excuseRollout(h, l, fault.Ref, fault.Reason)
		return
	}
	t := l.job.trouble(fault.Index)
	if t.attempts+1 >= maxAttempts {
		b.abandon(h, l, fault.Ref, fault.Reason)
		return
	}
	wait := b.backoff << (2 * t.attempts)
	t.attempts++
	t.failures, t.due = append(t.failures, failure{h, h.successes}), b.now.Add(wait+rand.N(wait/2+1))
	l.job.set(l.span, fault.Index, retrying)
	l.job.resting = append(l.job.resting, fault.Index)
}

// lost takes back the rollout of a host that went silent.
func (b *board) lost(h *host, ref bus.Ref) {
	l := b.release(h, ref)
	if l == nil {
		return
	}
	b.metrics.retries.WithLabelValues("silence").Inc()
	b.excuseRollout(h, l, ref, fmt.Sprintf("it was lost %d times, last with a worker that died or went silent; see the workers' logs", maxLosses))
}

// excuseRollout runs it again at no cost in attempts, though not without end.
func (b *board) excuseRollout(h *host, l *lease, ref bus.Ref, reason string) {
	t := l.job.trouble(ref.Index)
	if t.losses++; t.losses >= maxLosses {
		b.abandon(h, l, ref, reason)
	} else {
		l.job.set(l.span, ref.Index, pending)
	}
}

func (b *board) abandon(h *host, l *lease, ref bus.Ref, reason string) {
	l.job.set(l.span, ref.Index, done)
	b.giveUp(b.work(l.job, l.span, ref), h.offer.Name, reason)
}

// nextRetry picks a retry that is due, and for which no host is a better place than h.
func (b *board) nextRetry(j *job, h *host) (int64, bool) {
	for i := 0; i < min(len(j.due), lookAhead); {
		index := j.due[i]
		wanted := j.is(index, retrying)
		if wanted && b.hasBetter(j, h, j.trouble(index)) {
			i++
			continue
		}
		copy(j.due[1:], j.due[:i])
		if j.due = j.due[1:]; wanted {
			return index, true
		}
	}
	return 0, false
}

func (b *board) hasBetter(j *job, h *host, t *trouble) bool {
	if own := t.doubt(h); own > 0 {
		for _, other := range b.hosts {
			if other.able(j) && t.doubt(other) < own {
				return true
			}
		}
	}
	return false
}

// doubt ranks a host as the place for a retry; the lowest is the best.
func (t *trouble) doubt(h *host) (doubt int) {
	if h.streak >= shakyAfter {
		doubt++
	}
	if slices.ContainsFunc(t.failures, func(f failure) bool { return f.host == h }) {
		doubt += 2
	}
	if h.aside() {
		doubt += 4
	}
	return doubt
}
