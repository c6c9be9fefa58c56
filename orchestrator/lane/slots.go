package lane

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
)

const (
	// quick is how long an item counts against a worker's slots. After that it only counts against
	// lanewire.Depth times as many, so that a few which sleep or loop hold up no others.
	quick = 250 * time.Millisecond
	// lostFor is how long nothing is sent to a worker that did not answer, and doubtedFor how long others come first.
	lostFor, doubtedFor = 2 * time.Second, time.Minute
)

// slots shares this server's use of the workers: evenly among users, and then among each user's calls.
type slots struct {
	seed maphash.Seed

	mu      sync.Mutex
	waiting []*claim
	byUser  map[string]int
	hosts   map[string]*hostLoad
}

type hostLoad struct {
	fresh, running int
	lost, doubted  time.Time // until
}

// caller is one call.
type caller struct {
	who     access.Principal
	running int
}

// claim is one item's wish for a slot.
type claim struct {
	caller  *caller
	workers []schedule.WorkerStatus
	// tried are the ids of those that have failed it.
	tried []string
	// environment sends like to like, among workers that are equally busy.
	environment string
	granted     chan *slot
}

// slot is leave to send one item to a worker.
type slot struct {
	worker, name string
	caller       *caller
	host         *hostLoad
	fresh        bool
	aging        *time.Timer
}

func newSlots() *slots {
	return &slots{seed: maphash.MakeSeed(), byUser: map[string]int{}, hosts: map[string]*hostLoad{}}
}

func (s *slots) count() (n float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, running := range s.byUser {
		n += float64(running)
	}
	return n
}

// take waits in line, and now and then asks suited for the workers again.
func (s *slots) take(ctx context.Context, c *claim, suited func() ([]schedule.WorkerStatus, error)) (*slot, error) {
	c.granted = make(chan *slot, 1)
	for first := true; ; first = false {
		workers, err := suited()
		if err == nil {
			err = ctx.Err()
		}
		s.mu.Lock()
		if c.workers = workers; err != nil {
			s.waiting = slices.DeleteFunc(s.waiting, func(other *claim) bool { return other == c })
		} else if first {
			s.waiting = append(s.waiting, c)
		}
		if err == nil && s.pick(c) != nil {
			s.grant()
		}
		s.mu.Unlock()
		if err != nil {
			if len(c.granted) > 0 {
				s.release(<-c.granted)
			}
			return nil, err
		}
		select {
		case granted := <-c.granted:
			return granted, nil
		case <-time.After(500 * time.Millisecond):
		case <-ctx.Done():
		}
	}
}

func (s *slots) grant() {
	for {
		var best *claim
		var worker *schedule.WorkerStatus
		for _, c := range s.waiting {
			if best == nil || s.before(c, best) {
				if free := s.pick(c); free != nil {
					best, worker = c, free
				}
			}
		}
		if best == nil {
			return
		}
		s.waiting = slices.DeleteFunc(s.waiting, func(c *claim) bool { return c == best })
		best.granted <- s.occupy(best.caller, worker)
	}
}

func (s *slots) before(a, b *claim) bool {
	if ofA, ofB := s.byUser[a.caller.who.User], s.byUser[b.caller.who.User]; ofA != ofB {
		return ofA < ofB
	}
	return a.caller.running < b.caller.running
}

// pick returns the least busy of the claim's most trusted workers, or nil if it must wait.
func (s *slots) pick(c *claim) (best *schedule.WorkerStatus) {
	if who := c.caller.who; who.Quota > 0 && s.byUser[who.User] >= who.Quota {
		return nil
	}
	now, leastDoubt, leastBusy := time.Now(), 4, 0.0
	for i := range c.workers {
		w, host, doubt := &c.workers[i], hostLoad{}, 0
		if known := s.hosts[w.ID]; known != nil {
			host = *known
		}
		if slices.Contains(c.tried, w.ID) {
			doubt++
		}
		if now.Before(host.doubted) {
			doubt += 2
		}
		if doubt < leastDoubt {
			leastDoubt, best = doubt, nil
		}
		if doubt > leastDoubt || now.Before(host.lost) || host.fresh >= w.Slots || host.running >= lanewire.Depth*w.Slots {
			continue
		}
		busy := float64(host.running)/float64(w.Slots) + float64(maphash.Comparable(s.seed, [2]string{w.ID, c.environment}))/(1<<80)
		if best == nil || busy < leastBusy {
			best, leastBusy = w, busy
		}
	}
	return best
}

func (s *slots) occupy(c *caller, w *schedule.WorkerStatus) *slot {
	host := s.hosts[w.ID]
	if host == nil {
		maps.DeleteFunc(s.hosts, func(_ string, h *hostLoad) bool { return h.running == 0 && time.Now().After(h.doubted) })
		host = new(hostLoad)
		s.hosts[w.ID] = host
	}
	host.fresh, host.running, c.running = host.fresh+1, host.running+1, c.running+1
	s.byUser[c.who.User]++
	taken := &slot{worker: w.ID, name: w.Name, caller: c, host: host, fresh: true}
	taken.aging = time.AfterFunc(quick, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		taken.age()
		s.grant()
	})
	return taken
}

func (t *slot) age() {
	if t.fresh {
		t.fresh, t.host.fresh = false, t.host.fresh-1
	}
}

func (s *slots) release(t *slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.aging.Stop()
	t.age()
	t.host.running, t.caller.running = t.host.running-1, t.caller.running-1
	user := t.caller.who.User
	if s.byUser[user]--; s.byUser[user] == 0 {
		delete(s.byUser, user)
	}
	s.grant()
}

// doubt sends a slot's worker nothing for a while, and then for a while only what no other can take.
func (s *slots) doubt(t *slot, lost, doubted time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.host.lost, t.host.doubted = time.Now().Add(lost), time.Now().Add(doubted)
}
