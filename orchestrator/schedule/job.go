package schedule

import (
	"container/heap"
	"slices"
	"sort"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

// state is where a rollout stands.
type state uint8

const (
	// recorded is known to its range's collector.
	recorded state = iota
	pending
	leased
	// retrying follows a farm fault.
	retrying
	// done is in the log by a worker's word; doubted, if the collector has looked and not found it.
	done
	doubted
)

type jobKey struct {
	id         string
	generation int64
}

// job is one generation of a job.
type job struct {
	jobKey
	share
	terms bus.Terms
	plan  string
	owner *share
	// able counts the hosts that may run it.
	able    int
	updated time.Time
	// The first ranges open side by side. So that rollouts start in the job's order, none
	// does while the ranges that are known leave a gap, until patience ends.
	covered, extent int64
	patience        time.Time
	// Until adopting, none starts either: workers hold rollouts that have no lease yet.
	adopting time.Time

	// spans are the open ranges. counts and stalls are by a range's first index.
	spans  []*span
	counts map[int64]tasks.Counts
	stalls map[int64]stall

	// waiting counts the rollouts that are pending or retrying.
	waiting int
	// lots and queue hold the same lots, each of which has or had a pending rollout.
	lots  map[string]*lot
	queue []*lot
	// Rollouts that are retrying move from resting to due.
	resting, due []int64
	troubles     map[int64]*trouble
}

// stall is a collector's failure. It lapses unless it is repeated.
type stall struct {
	reason string
	at     time.Time
}

// span is an open range.
type span struct {
	first     int64
	states    []state
	stretches []bus.Stretch
	opened    time.Time
}

func (s *span) state(index int64) state { return s.states[index-s.first] }

func (s *span) environment(index int64) string {
	i := sort.Search(len(s.stretches), func(i int) bool { return s.stretches[i].First > index })
	if i == 0 {
		return ""
	}
	return s.stretches[i-1].Environment
}

// lot is a heap of a job's rollouts that share an environment. Some may be pending no more.
type lot struct {
	environment string
	indexes     []int64
	// begun says that some host has been given one.
	begun bool
}

func (l *lot) Len() int           { return len(l.indexes) }
func (l *lot) Less(i, j int) bool { return l.indexes[i] < l.indexes[j] }
func (l *lot) Swap(i, j int)      { l.indexes[i], l.indexes[j] = l.indexes[j], l.indexes[i] }
func (l *lot) Push(index any)     { l.indexes = append(l.indexes, index.(int64)) }
func (l *lot) Pop() any           { l.indexes = l.indexes[:len(l.indexes)-1]; return nil }

func newJob(key jobKey, d bus.Demand, owner *share) *job {
	return &job{
		jobKey: key, terms: d.Terms, plan: d.Plan, owner: owner, counts: map[int64]tasks.Counts{}, stalls: map[int64]stall{},
		lots: map[string]*lot{}, troubles: map[int64]*trouble{},
	}
}

func (j *job) spanOf(index int64) *span {
	for _, s := range j.spans {
		if index >= s.first && index-s.first < int64(len(s.states)) {
			return s
		}
	}
	return nil
}

func (j *job) set(s *span, index int64, to state) {
	from := &s.states[index-s.first]
	if *from == pending || *from == retrying {
		j.waiting--
	}
	if *from = to; to == pending || to == retrying {
		j.waiting++
	}
	switch to {
	case recorded:
		delete(j.troubles, index)
	case pending:
		environment := s.environment(index)
		l := j.lots[environment]
		if l == nil {
			l = &lot{environment: environment}
			j.lots[environment], j.queue = l, append(j.queue, l)
		}
		heap.Push(l, index)
	}
}

// update applies a demand, and returns how many results it shows to be lost.
func (j *job) update(d bus.Demand, now time.Time) (lost int) {
	j.updated = now
	s := j.spanOf(d.First)
	_, known := j.counts[d.First]
	if delete(j.stalls, d.First); d.Stall != "" {
		// A collector that fails may have read nothing, or may have been replaced long since.
		if j.stalls[d.First] = (stall{d.Stall, now}); d.Size == 0 || known {
			return 0
		}
	}
	if len(j.counts) == 0 {
		j.patience = now.Add(time.Second)
	}
	if j.counts[d.First] = d.Counts; !known {
		j.covered, j.extent = j.covered+d.Size, max(j.extent, d.First+d.Size)
	}
	isNew := s == nil
	if isNew {
		s = &span{first: d.First, states: make([]state, d.Size), stretches: d.Stretches, opened: now}
		j.spans = append(j.spans, s)
	}
	for i, was := range s.states {
		index, missing := s.first+int64(i), d.Missing.Has(int64(i))
		switch {
		case !missing && was != recorded:
			j.set(s, index, recorded)
		case !missing:
		case isNew:
			j.set(s, index, pending)
		case was == recorded:
			j.set(s, index, done)
		// The first look may have come just before the result.
		case was == done && d.Quiet:
			j.set(s, index, doubted)
		case was == doubted && d.Quiet:
			j.set(s, index, pending)
			lost++
		}
	}
	if len(d.Missing) == 0 {
		j.spans = slices.DeleteFunc(j.spans, func(other *span) bool { return other == s })
	}
	return lost
}

func (j *job) is(index int64, wanted state) bool {
	s := j.spanOf(index)
	return s != nil && s.state(index) == wanted
}

// wake makes due the retries whose backoff is over.
func (j *job) wake(now time.Time) {
	if now.After(j.patience) {
		j.patience = time.Time{}
	}
	if now.After(j.adopting) {
		j.adopting = time.Time{}
	}
	j.resting = slices.DeleteFunc(j.resting, func(index int64) bool {
		t := j.troubles[index]
		if t != nil && now.Before(t.due) {
			return false
		}
		j.due = append(j.due, index)
		return true
	})
}

// stocked reports whether the lot has a pending rollout, which is then its first.
func (j *job) stocked(l *lot) bool {
	for l != nil && l.Len() > 0 {
		if j.is(l.indexes[0], pending) {
			return true
		}
		heap.Pop(l)
	}
	return false
}

// lookAhead bounds the search for a lot or a retry that suits a host.
const lookAhead = 64

// next picks a pending rollout: of an environment that the host holds, or else
// of one that no host does, or else the first.
func (j *job) next(warm []string, warmOnly bool) (int64, bool) {
	for _, environment := range warm {
		if l := j.lots[environment]; j.stocked(l) {
			return l.indexes[0], true
		}
	}
	if warmOnly {
		return 0, false
	}
	var chosen *lot
	for i := 0; i < min(len(j.queue), lookAhead) && (chosen == nil || chosen.begun); {
		l := j.queue[i]
		if !j.stocked(l) {
			delete(j.lots, l.environment)
			copy(j.queue[1:], j.queue[:i])
			j.queue = j.queue[1:]
			continue
		}
		if i++; chosen == nil || !l.begun {
			chosen = l
		}
	}
	if chosen == nil {
		return 0, false
	}
	chosen.begun = true
	return chosen.indexes[0], true
}

// open reports whether the job may have one more slot.
func (j *job) open() bool {
	return j.waiting > 0 && j.able > 0 && len(j.stalls) == 0 && (j.covered == j.extent || j.patience.IsZero()) && j.adopting.IsZero() && !j.capped()
}

func (j *job) capped() bool {
	return reached(j.running, j.terms.Concurrency) || reached(j.owner.running, j.terms.Quota)
}

func reached(running, limit int) bool { return limit > 0 && running >= limit }
