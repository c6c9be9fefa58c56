package worker

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// Rollouts are admitted by what they usually take, so together they can outgrow the host. The
// youngest are then stopped and run again. That must never be an agent's own choice, or one that
// saw itself failing would fill its memory to get a second try. So a rollout is not stopped when
// the host is short. It is stopped when the rollouts older than it, and the host's other programs,
// no longer leave room for its whole limit. Nothing that it takes or frees enters that sum. And while
// the youngest has room for its limit, the host is not short.

const (
	// alertInterval is how often the host is looked at while some rollout's room is in doubt.
	alertInterval = 10 * time.Millisecond
	// afterglow is how long a rollout is credited with what it has freed.
	// The host's figures may show it later than its own.
	afterglow = 2 * time.Second
)

// errCrowdedOut is why a rollout was stopped. It is the farm's fault.
var errCrowdedOut = errors.New("older rollouts have left no room for its limit")

// occupant is a rollout that can be stopped and run again. It is safe for concurrent use.
type occupant interface {
	// holds is what its sandboxes take of the host now, if that can be known.
	holds(resource) (bytes int64, known bool)
	stop(cause error)
}

// holding is the most that a rollout has lately been seen to take.
type holding struct {
	bytes int64
	seen  time.Time
}

// watch runs for as long as there is a rollout that could be stopped for another.
func (a *Admission) watch() {
	for wait := resample; ; {
		time.Sleep(wait)
		line, capacity, needed := a.lineUp()
		if !needed {
			return
		}
		wait = resample
		for r := range resources {
			if a.relieve(r, line, capacity[r]) {
				wait = alertInterval
			}
		}
	}
}

// lineUp lists the rollouts, youngest first. With fewer than two, the watch is not needed.
func (a *Admission) lineUp() (line []*ticket, capacity amounts, needed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for t := range a.running {
		if t.occupant != nil {
			line = append(line, t)
		}
	}
	a.watching = len(line) > 1
	slices.SortFunc(line, func(x, y *ticket) int { return cmp.Compare(y.number, x.number) })
	return line, a.capacity, a.watching
}

// relieve stops the rollouts that have lost their room, and reports whether any is near to that.
func (a *Admission) relieve(r resource, line []*ticket, capacity int64) (alert bool) {
	var most int64
	for _, t := range line {
		most = max(most, t.headroom(r, capacity))
	}
	level := a.gauges[r]()
	if level.free() >= most {
		return level.free() < 2*most
	}
	// What a rollout holds is read before and after the host's figure,
	// so that no change between the two counts against it.
	a.crowdedOut(r, line, level, capacity, most)
	for _, t := range a.crowdedOut(r, line, a.gauges[r](), capacity, most) {
		t.stopped = true
		t.occupant.stop(fmt.Errorf("%w on %s", errCrowdedOut, r))
	}
	return true
}

// crowdedOut never lists the oldest while the host has anything to spare, so work always goes on.
func (a *Admission) crowdedOut(r resource, line []*ticket, level level, capacity, most int64) (losers []*ticket) {
	room, now := level.free(), a.now()
	var staying []*ticket
	for i, t := range line {
		if room >= most && level.available >= level.spare/2 {
			break
		}
		held, known := t.occupant.holds(r)
		if recent := &t.recent[r]; held >= recent.bytes || now.Sub(recent.seen) > afterglow {
			*recent = holding{held, now}
		}
		// One whose own share cannot be told from the rest would be stopped by its own growth.
		switch room += t.recent[r].bytes; {
		case t.stopped, !known, t.recent[r].bytes == 0 && r == disk:
		case room < t.headroom(r, capacity) && i < len(line)-1:
			losers = append(losers, t)
		default:
			staying = append(staying, t)
		}
	}
	// Only one that has grown past its headroom can bring this about. It is not the one to go.
	leaving := len(losers) > 0 || slices.ContainsFunc(line, func(t *ticket) bool { return t.stopped })
	if level.available < level.spare/2 && len(staying) > 1 && !leaving {
		return []*ticket{slices.MinFunc(staying, func(x, y *ticket) int {
			return cmp.Compare(x.recent[r].bytes, y.recent[r].bytes)
		})}
	}
	return losers
}

// headroom is the room that is kept for a rollout. Where its limit is most of the host, that would have it run alone.
func (t *ticket) headroom(r resource, capacity int64) int64 { return min(t.limits[r], capacity/2) }
