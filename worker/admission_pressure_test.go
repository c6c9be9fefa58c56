package worker

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// lodger is a rollout whose growth the test decides.
type lodger struct {
	*ticket
	held                amounts
	stopped, unmeasured bool
}

func (l *lodger) holds(r resource) (int64, bool) { return l.held[r], !l.unmeasured }
func (l *lodger) stop(error)                     { l.stopped = true }

// lodge admits up to n that have yet to grow, oldest first.
func (r *room) lodge(n int, limits amounts) (all []*lodger) {
	for range n {
		l := &lodger{}
		l.ticket = &ticket{limits: limits, occupant: l}
		if r.clock = r.clock.Add(rampUp); r.enter(l.ticket) {
			all = append(all, l)
		}
	}
	return all
}

func (r *room) set(l *lodger, what resource, bytes int64) {
	*[resources]*int64{&r.available, &r.diskAvailable}[what] -= bytes - l.held[what]
	l.held[what] = bytes
}

// settle lets the watch act until it has no more to do, and returns the places of those that it has stopped.
func (r *room) settle(all []*lodger) (stopped []int) {
	for count := -1; count != len(stopped); {
		line, capacity, _ := r.lineUp()
		for what := range resources {
			r.relieve(what, line, capacity[what])
		}
		r.watching, count, stopped = true, len(stopped), nil
		for i, l := range all {
			if l.stopped {
				stopped = append(stopped, i)
				r.set(l, memory, 0)
				r.set(l, disk, 0)
				r.leave(l.ticket, amounts{})
			}
		}
	}
	return stopped
}

func TestTheYoungestMakeRoom(t *testing.T) {
	for what := range resources {
		r := newRoom(4 * gib)
		r.diskAvailable = 4 * gib
		all := r.lodge(6, amounts{gib, gib})
		var stopped []int
		for size := int64(0); size <= gib; size += 16 * mib {
			for _, l := range all {
				if !l.stopped {
					r.set(l, what, size)
				}
			}
			if left := min(r.available, r.diskAvailable); left < 128*mib {
				t.Fatalf("%s: only %d MiB were left", what, left/mib)
			}
			stopped = r.settle(all)
		}
		if !slices.Equal(stopped, []int{3, 4, 5}) {
			t.Errorf("%s: of %d, it stopped %v", what, len(all), stopped)
		}
	}
}

// Invariant 2: whatever the others do, a rollout is stopped with any use of its own limit only if it would be
// with none.
func TestNoRolloutCanHaveItselfStopped(t *testing.T) {
	var stops int
	for seed := range uint64(500) {
		play := func(scheming bool) (stopped bool) {
			others, own := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, 1))
			r := newRoom(4 * gib)
			var all []*lodger
			for range 2 + others.IntN(6) {
				all = append(all, r.lodge(1, amounts{memory: 256 * mib << others.IntN(4)})...)
			}
			agent := all[others.IntN(len(all))]
			for range 200 {
				l := all[others.IntN(len(all))]
				size := min(l.limits[memory], l.held[memory]+others.Int64N(64*mib))
				if l != agent && !l.stopped {
					r.set(l, memory, size)
				}
				if scheming && !agent.stopped {
					size := agent.held[memory] + own.Int64N(128*mib) - 32*mib
					r.set(agent, memory, min(max(size, 0), agent.limits[memory]))
				}
				r.clock = r.clock.Add(resample)
				if r.settle(all); r.available <= 0 {
					t.Fatalf("seed %d: the host ran out", seed)
				}
			}
			return agent.stopped
		}
		honest := play(false)
		if honest {
			stops++
		} else if play(true) {
			t.Errorf("seed %d: the agent earned a second try", seed)
		}
	}
	if stops < 20 {
		t.Errorf("only %d of the hosts were crowded", stops)
	}
}

func TestOneWhoseLimitIsTheWholeHostDoesNotGoForItsOwnGrowth(t *testing.T) {
	r := newRoom(4 * gib)
	r.leave(&ticket{limits: oneGiB}, amounts{memory: 100 * mib}) // so its kind is taken to be small
	all := r.lodge(2, amounts{memory: 64 * gib})
	r.set(all[0], memory, 500*mib)
	r.set(all[1], memory, 3500*mib)
	if stopped := r.settle(all); !slices.Equal(stopped, []int{0}) {
		t.Errorf("it stopped %v", stopped)
	}
}

func TestOneThatCannotBeMeasuredIsNotStopped(t *testing.T) {
	r := newRoom(2 * gib)
	all := r.lodge(2, oneGiB)
	all[1].unmeasured, r.available = true, 500*mib
	if stopped := r.settle(all); len(all) != 2 || stopped != nil {
		t.Errorf("of %d, it stopped %v", len(all), stopped)
	}
}

func TestAdmissionCountsDisk(t *testing.T) {
	r, limits := newRoom(7*gib), amounts{64 * mib, 4 * gib}
	r.diskAvailable = 20 * gib
	first := r.lodge(2, limits)
	if r.diskAvailable = 3 * gib; len(first) != 2 || len(r.lodge(1, limits)) != 0 {
		t.Fatal("one was admitted with no room for its limit")
	}
	for _, l := range first {
		r.leave(l.ticket, amounts{disk: 3 * gib})
	}
	r.diskAvailable = 20 * gib
	if n := len(r.lodge(20, limits)); n != 6 {
		t.Errorf("%d were admitted to 20 GiB, of a kind that writes 3", n)
	}
}
