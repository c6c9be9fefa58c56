package worker

import (
	"cmp"
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
)

const (
	// forkOverhead is what a new sandbox may cost beyond the peak that its commands report.
	forkOverhead = 32 << 20
	// rampUp is how long a new rollout may take to show in the host's figures.
	rampUp = 4 * time.Second
	// resample bounds how often those figures are read.
	resample = 50 * time.Millisecond
	// maxAppetites bounds the history of a worker that lives for months.
	maxAppetites = 4096
	// Above easyLoad threads for each core, starts are spaced out, by up to longestPause.
	easyLoad     = 3
	longestPause = 20 * time.Second
)

// DefaultSlots is how many of an agent's rollouts this host should run at most.
// Admission may let in fewer.
func DefaultSlots(agent tasks.Agent) int {
	cores := runtime.GOMAXPROCS(0)
	if own := agent.Concurrency(0); own > 0 {
		return own
	}
	if len(agent.Servers()) > 0 {
		return max(3*cores, min(64*cores, 1024)) // they mostly wait
	}
	return 3 * cores
}

// Admission lets rollouts start, in order, as the host's memory, disk and CPUs allow.
// A rollout is admitted once, for all of its forks, and one is always admitted.
type Admission struct {
	gauges gauges
	load   func() float64
	now    func() time.Time
	// unpaced is how many may be busy before load counts.
	unpaced int
	// turn is held by the first in line, whom left wakes.
	turn, left chan struct{}
	// queued counts the rollouts in admit, and refused says that the first has found no room.
	queued  atomic.Int64
	refused atomic.Bool

	mu       sync.Mutex
	sample   [resources]level
	pause    time.Duration // between starts, at the sampled load
	entered  time.Time
	sampled  time.Time
	capacity amounts // what would be available with nothing running
	running  map[*ticket]struct{}
	// appetites are by snapshot.
	appetites map[string][resources]appetite
	// admitted counts the tickets so far, and watching says that watch is running.
	admitted uint64
	watching bool
}

type ticket struct {
	snapshot string
	limits   amounts
	live     bool
	// crowded says that it was stopped before, so its kind is known to grow.
	crowded bool
	// idle, which may be nil, reports that it only waits for a server.
	idle func() bool
	// occupant is nil for one that cannot be stopped.
	occupant occupant

	admitted time.Time
	number   uint64
	// These are watch's alone.
	recent  [resources]holding
	stopped bool
}

// appetite is what recent rollouts have peaked at, in bytes.
type appetite struct{ usual, high int64 }

// NewAdmission returns an Admission that watches this host, this process's cgroup,
// and the disk under the sandboxes' dir.
func NewAdmission(dir string) *Admission { return newAdmission(hostGauges(dir), host.Load, time.Now) }

func newAdmission(gauges gauges, load func() float64, now func() time.Time) *Admission {
	return &Admission{
		gauges: gauges, load: load, now: now, unpaced: 8 * runtime.GOMAXPROCS(0),
		turn: make(chan struct{}, 1), left: make(chan struct{}, 1),
		running: map[*ticket]struct{}{}, appetites: map[string][resources]appetite{},
	}
}

// admit waits for room. The caller calls leave with the rollout's peak, once its forks are gone.
func (a *Admission) admit(ctx context.Context, t *ticket) (leave func(peak amounts), err error) {
	a.queued.Add(1)
	defer a.queued.Add(-1)
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
		defer a.refused.Store(false)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for !a.enter(t) {
		a.refused.Store(true)
		select {
		case <-a.left:
		case <-time.After(resample):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return func(peak amounts) { a.leave(t, peak) }, nil
}

// admitLive is admit for a sandbox whose caller waits: it passes the line, and only want of room holds it back.
func (a *Admission) admitLive(ctx context.Context, snapshot string, limit int64) (leave func(peak int64), err error) {
	t := &ticket{snapshot: snapshot, limits: amounts{memory: limit}, live: true}
	for !a.enter(t) {
		select {
		case <-time.After(resample):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return func(peak int64) { a.leave(t, amounts{memory: peak}) }, nil
}

// waiting counts the rollouts that wait for room. A nil Admission has none.
func (a *Admission) waiting() int {
	if a == nil || !a.refused.Load() {
		return 0
	}
	return int(a.queued.Load())
}

// enter admits t if it fits.
func (a *Admission) enter(t *ticket) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.now()
	if now.Sub(a.sampled) >= resample {
		for r := range resources {
			if a.sample[r] = a.gauges[r](); len(a.running) == 0 || a.sample[r].available > a.capacity[r] {
				a.capacity[r] = a.sample[r].available
			}
		}
		a.sampled, a.pause = now, pauseAt(a.load())
	}
	// Hundreds that start at once would starve each other, and this process.
	if !t.live && now.Sub(a.entered) < a.pause && a.busy() >= a.unpaced {
		return false
	}
	if len(a.running) > 0 && (!a.fits(t, memory) || !a.fits(t, disk)) {
		return false
	}
	a.admitted++
	if t.admitted, t.number, a.running[t] = now, a.admitted, struct{}{}; !t.live {
		a.entered = now
	}
	if t.occupant != nil && len(a.running) > 1 && !a.watching {
		a.watching = true
		go a.watch()
	}
	return true
}

// fits reports whether t fits twice over: in what is free now, less what new forks
// are about to take; and in the whole, should every rollout reach its usual peak.
func (a *Admission) fits(t *ticket, r resource) bool {
	level := a.sample[r]
	var soon, eventually, headroom int64
	if r == memory {
		// Forks are taken to cost no more than all the memory that has gone since they came.
		eventually = forkOverhead + min(forkOverhead*int64(len(a.running)), a.capacity[r]-level.available)
	}
	for other := range a.running {
		expected := a.appetiteOf(other, r)
		eventually += expected.usual
		if young := rampUp - a.sampled.Sub(other.admitted); young > 0 {
			soon += int64(float64(expected.high) * min(1, float64(young)/float64(rampUp)))
		}
		if t.occupant != nil && other.occupant != nil { // with less, it would soon be stopped
			headroom = t.headroom(r, a.capacity[r]) + level.spare/2
		}
	}
	need := a.appetiteOf(t, r)
	return soon+max(need.high, headroom) <= level.free() &&
		eventually+max(need.usual, headroom) <= a.capacity[r]-level.spare
}

func (a *Admission) busy() (count int) {
	for t := range a.running {
		if !t.live && (t.idle == nil || !t.idle()) {
			count++
		}
	}
	return count
}

// pauseAt slows starts and never stops them, since the load may be another's.
func pauseAt(load float64) time.Duration {
	over := max(0, load/easyLoad-1)
	return time.Duration(min(over*over, longestPause.Seconds()) * float64(time.Second))
}

// appetiteOf takes a rollout of a new snapshot to be on its way to its memory limit, until the host's figures say.
// Disks fill slowly, and few rollouts come near that limit.
func (a *Admission) appetiteOf(t *ticket, r resource) appetite {
	seen := a.appetites[t.snapshot][r]
	if r == disk {
		return seen
	}
	if t.crowded {
		seen.usual = max(seen.usual, t.headroom(r, a.capacity[r]))
	}
	return appetite{seen.usual, cmp.Or(seen.high, t.limits[r]) + forkOverhead}
}

func (a *Admission) leave(t *ticket, peaks amounts) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.running, t)
	all, known := a.appetites[t.snapshot]
	if !known && len(a.appetites) >= maxAppetites {
		clear(a.appetites)
	}
	for r, seen := range all {
		if peak := min(peaks[r], t.limits[r]); peak > 0 { // the guest's word, so bounded
			usual := cmp.Or(seen.usual, peak)
			// One glutton is forgotten over the next hundred or so.
			all[r] = appetite{usual + (peak-usual)/8, max(peak, seen.high-seen.high/32)}
		}
	}
	a.appetites[t.snapshot] = all
	select {
	case a.left <- struct{}{}:
	default:
	}
}
