package schedule

import (
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// maxWarm bounds the environments that a host is taken to hold.
const maxWarm = 64

// host is a worker, as the scheduler sees it.
type host struct {
	id       string
	offer    bus.Offer
	room     int
	ahead    int
	warm     []string
	draining bool
	joined   time.Time
	heard    time.Time
	leases   map[bus.Ref]*lease
	health
}

type lease struct {
	job  *job
	span *span
	// unseen counts the beats in a row that did not list it.
	unseen int
}

func (h *host) able(j *job) bool { return !h.draining && h.offer.Suits(j.terms) }

// running leaves out the rollouts that wait on the host for a slot.
func (h *host) running() int { return min(len(h.leases), h.offer.Slots) }

// use notes that the host is about to hold an environment's snapshot.
func (h *host) use(environment string) {
	if environment != "" && !slices.Contains(h.warm, environment) {
		h.warm = slices.Insert(h.warm[:min(len(h.warm), maxWarm-1)], 0, environment)
	}
}

func (b *board) join(id string, offer bus.Offer) *host {
	for _, other := range b.hosts {
		if other.offer.Name == offer.Name {
			b.log.Warn("a worker of this name has joined already; unless that one has died, tell their rows apart with --name", "worker", offer.Name)
			break
		}
	}
	h := &host{id: id, offer: offer, joined: b.now, leases: map[bus.Ref]*lease{}}
	b.hosts[id] = h
	for _, j := range b.jobs {
		if h.able(j) {
			j.able++
		}
	}
	b.log.Info("worker joined", "worker", offer.Name, "slots", offer.Slots)
	return h
}

// drop removes a host, and passes each of its rollouts to takeBack.
func (b *board) drop(h *host, takeBack func(*host, bus.Ref)) {
	for ref := range h.leases {
		takeBack(h, ref)
	}
	h.draining = true
	delete(b.hosts, h.id)
	delete(b.hungry, h)
	b.recount()
}

func (b *board) recount() {
	for _, j := range b.jobs {
		b.countAble(j)
	}
}

func (b *board) countAble(j *job) {
	j.able = 0
	for _, h := range b.hosts {
		if h.able(j) {
			j.able++
		}
	}
}

// weigh settles whether a host is hungry, and reports it.
func (b *board) weigh(h *host) bool {
	hungry := !h.draining && (len(h.leases) < h.room || !b.capped && len(h.leases) < h.room+h.ahead)
	if h.aside() { // one rollout now and then shows whether it has been mended
		hungry = hungry && len(h.leases) == 0 && !b.now.Before(h.probeAt)
	}
	if hungry {
		b.hungry[h] = struct{}{}
	} else {
		delete(b.hungry, h)
	}
	return hungry
}
