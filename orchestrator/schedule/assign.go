package schedule

import (
	"cmp"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// assign fills every slot for which there is work.
func (b *board) assign() {
	if len(b.hungry) == 0 || b.now.Before(b.opens) {
		return
	}
	var jobs []*job
	for _, j := range b.jobs {
		if j.open() {
			jobs = append(jobs, j)
		}
	}
	if jobs == nil {
		return
	}
	hosts := slices.SortedFunc(maps.Keys(b.hungry), func(x, y *host) int { return cmp.Or(len(x.leases)-len(y.leases), cmp.Compare(x.id, y.id)) })
	orders := map[*host][]bus.Work{}
	// Hosts take one each in turn, which spreads a small job. Those that hold its snapshot go first.
	for _, warmOnly := range []bool{true, false} {
		for taking := slices.Clone(hosts); len(taking) > 0; {
			taking = slices.DeleteFunc(taking, func(h *host) bool {
				if !b.weigh(h) || len(h.leases) >= h.room {
					return true
				}
				work, found := b.pick(jobs, h, warmOnly)
				if found {
					orders[h] = append(orders[h], work)
				}
				return !found
			})
		}
	}
	// Backlogs come after all free slots. Each is filled in one go, so that its results can share records.
	for _, h := range hosts {
		for b.weigh(h) {
			work, found := b.pick(jobs, h, false)
			if !found {
				break
			}
			orders[h] = append(orders[h], work)
		}
	}
	for h, start := range orders {
		for some := range slices.Chunk(start, 1024) { // to fit a message
			b.order(h.id, bus.Orders{Start: some})
		}
	}
}

// pick leases to a host a rollout of the job whose turn it is.
func (b *board) pick(jobs []*job, h *host, warmOnly bool) (bus.Work, bool) {
	var passed []*job
	for {
		var j *job
		for _, other := range jobs {
			if other.open() && (j == nil || precedes(other, j)) && h.able(other) && !slices.Contains(passed, other) {
				j = other
			}
		}
		if j == nil {
			return bus.Work{}, false
		}
		index, found := b.nextRetry(j, h)
		if !found {
			index, found = j.next(h.warm, warmOnly)
		}
		if found {
			s, ref := j.spanOf(index), bus.Ref{Job: j.id, Generation: j.generation, Index: index}
			b.grant(h, j, s, ref)
			work := b.work(j, s, ref)
			h.use(work.Environment)
			return work, true
		}
		if warmOnly { // a snapshot at hand is no reason to go out of turn
			return bus.Work{}, false
		}
		passed = append(passed, j)
	}
}

// precedes reports whether the next slot is x's rather than y's. Owners get equal shares,
// whatever their priorities. Among one owner's jobs, those of the highest priority do.
func precedes(x, y *job) bool {
	return cmp.Or(
		x.owner.compare(y.owner), cmp.Compare(x.terms.Owner, y.terms.Owner), cmp.Compare(y.terms.Priority, x.terms.Priority),
		x.compare(&y.share), x.terms.Submitted.Compare(y.terms.Submitted),
	) < 0
}

func (s *share) compare(other *share) int {
	return cmp.Or(cmp.Compare(s.running, other.running), cmp.Compare(s.last, other.last))
}

func (b *board) work(j *job, s *span, ref bus.Ref) bus.Work {
	work := bus.Work{
		Ref: ref, First: s.first, Plan: j.plan, Environment: s.environment(ref.Index),
		Attempt: 1, Owner: j.terms.Owner, Waited: b.now.Sub(s.opened),
	}
	if t := j.troubles[ref.Index]; t != nil && t.attempts > 0 {
		work.Attempt, work.Waited = t.attempts+1, max(0, b.now.Sub(t.due))
	}
	return work
}
