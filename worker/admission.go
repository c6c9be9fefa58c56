package worker

import (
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

// Admission lets rollouts start, in order, as the host's memory and CPUs allow.
// A rollout is admitted once, for all of its forks, and one is always admitted.
type Admission struct {
	measure func() host.Memory
	load    func() float64
	now     func() time.Time
	// unpaced is how many may be busy before load counts.
	unpaced int
	// turn is held by the first in line, whom left wakes.
	turn, left chan struct{}
	// queued counts the rollouts in admit, and refused says that the first has found no room.
	queued  atomic.Int64
	refused atomic.Bool

	mu       sync.Mutex
	sample   host.Memory
	pause    time.Duration // between starts, at the sampled load
	entered  time.Time
	sampled  time.Time
	capacity int64 // what would be available with nothing running
	running  map[*ticket]struct{}
	// appetites are by snapshot.
	appetites map[string]appetite
}

type ticket struct {
	snapshot string
	limit    int64
	admitted time.Time
	live     bool
	// idle, which may be nil, reports that it only waits for a server.
	idle func() bool
}

// appetite is what recent rollouts have peaked at, in bytes.
type appetite struct{ usual, high int64 }

// NewAdmission returns an Admission that watches this host, and this process's cgroup.
func NewAdmission() *Admission { return newAdmission(host.MemoryGauge(), host.Load, time.Now) }

func newAdmission(measure func() host.Memory, load func() float64, now func() time.Time) *Admission {
	return &Admission{
		measure: measure, load: load, now: now, unpaced: 8 * runtime.GOMAXPROCS(0),
		turn: make(chan struct{}, 1), left: make(chan struct{}, 1),
		running: map[*ticket]struct{}{}, appetites: map[string]appetite{},
	}
}

// admit waits for room. The caller calls leave with the rollout's peak, once its forks are gone.
func (a *Admission) admit(ctx context.Context, snapshot string, limit int64, idle func() bool) (leave func(peak int64), err error) {
	a.queued.Add(1)
	defer a.queued.Add(-1)
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
		defer a.refused.Store(false)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	t := &ticket{snapshot: snapshot, limit: limit, idle: idle}
	for !a.enter(t) {
		a.refused.Store(true)
		select {
		case <-a.left:
		case <-time.After(resample):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return func(peak int64) { a.leave(t, peak) }, nil
}

// admitLive is admit for a sandbox whose caller waits: it passes the line, and only memory holds it back.
func (a *Admission) admitLive(ctx context.Context, snapshot string, limit int64) (leave func(peak int64), err error) {
	t := &ticket{snapshot: snapshot, limit: limit, live: true}
	for !a.enter(t) {
		select {
		case <-time.After(resample):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return func(peak int64) { a.leave(t, peak) }, nil
}

// waiting counts the rollouts that wait for memory. A nil Admission has none.
func (a *Admission) waiting() int {
	if a == nil || !a.refused.Load() {
		return 0
	}
	return int(a.queued.Load())
}

// enter admits t if it fits twice over: in what is free now, less what new forks
// are about to take; and in the whole, should every rollout reach its usual peak.
func (a *Admission) enter(t *ticket) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.now()
	if now.Sub(a.sampled) >= resample {
		a.sample, a.sampled = a.measure(), now
		if len(a.running) == 0 || a.sample.Available > a.capacity {
			a.capacity = a.sample.Available
		}
		a.pause = pauseAt(a.load())
	}
	// Hundreds that start at once would starve each other, and this process.
	if !t.live && now.Sub(a.entered) < a.pause && a.busy() >= a.unpaced {
		return false
	}
	need := a.appetiteOf(t)
	// Forks are taken to cost no more than all the memory that has gone since they came.
	overheads := min(forkOverhead*int64(len(a.running)), a.capacity-a.sample.Available)
	soon, eventually := need.high, need.usual+forkOverhead+overheads
	for other := range a.running {
		expected := a.appetiteOf(other)
		eventually += expected.usual
		if young := rampUp - a.sampled.Sub(other.admitted); young > 0 {
			soon += int64(float64(expected.high) * min(1, float64(young)/float64(rampUp)))
		}
	}
	spare := max(a.sample.Total/20, 128<<20)
	if len(a.running) > 0 && (soon > a.sample.Available-spare || eventually > a.capacity-spare) {
		return false
	}
	if t.admitted, a.running[t] = now, struct{}{}; !t.live {
		a.entered = now
	}
	return true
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

// appetiteOf takes a rollout of a new snapshot to be on its way to its limit, until the host's figures say.
func (a *Admission) appetiteOf(t *ticket) appetite {
	seen, ok := a.appetites[t.snapshot]
	if !ok {
		seen.high = t.limit
	}
	return appetite{seen.usual, seen.high + forkOverhead}
}

func (a *Admission) leave(t *ticket, peak int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.running, t)
	if peak = min(peak, t.limit); peak > 0 { // the guest's word, so bounded
		seen, ok := a.appetites[t.snapshot]
		if !ok {
			seen.usual = peak
			if len(a.appetites) >= maxAppetites {
				clear(a.appetites)
			}
		}
		// One glutton is forgotten over the next hundred or so.
		a.appetites[t.snapshot] = appetite{seen.usual + (peak-seen.usual)/8, max(peak, seen.high-seen.high/32)}
	}
	select {
	case a.left <- struct{}{}:
	default:
	}
}
