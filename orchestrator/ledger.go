package orchestrator

import (
	"context"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// ledger knows which rollouts of one range have a result.
type ledger struct {
	job      Job
	first    int64
	done     []bool
	counts   tasks.Counts
	nextPart int
	// published describes the parts that the ledger was read from, and generation is their latest.
	published  Tally
	generation int64
}

// readLedger, with strip, first takes the unscored rows of earlier generations out of the parts.
func readLedger(ctx context.Context, results store.Store, job Job, first int64, parts []int, strip bool) (*ledger, error) {
	l := &ledger{job: job, first: first, done: make([]bool, max(0, min(job.RangeSize, job.Rollouts-first)))}
	for _, n := range parts {
		name := partName(first, n)
		part, err := readPart(ctx, results, name, nil)
		if err == nil && part.Identity != job.Identity {
			err = fmt.Errorf("%s belongs to another job (%s); move it away", pathOf(results, name), part.ID)
		}
		if err == nil && strip && part.Generation < job.Generation && part.Tally.Scored < part.Tally.Rows {
			part, err = stripPart(ctx, results, name)
		}
		if err == nil && strip && part.Generation < job.Generation {
			err = stripTables(ctx, results, name, part)
		}
		if err != nil {
			return nil, err
		}
		for index := range part.indexes() {
			if !l.lacks(index) {
				return nil, fmt.Errorf("%s is a copy of another part, or was renamed; move it away", pathOf(results, name))
			}
			l.mark(index)
		}
		l.published.merge(part.Tally)
		l.nextPart, l.generation = max(l.nextPart, n+1), max(l.generation, part.Generation)
	}
	l.counts = l.published.Counts
	return l, nil
}

// lacks reports whether index is in the range and has no result.
func (l *ledger) lacks(index int64) bool {
	return index >= l.first && index-l.first < int64(len(l.done)) && !l.done[index-l.first]
}

func (l *ledger) mark(index int64) { l.done[index-l.first] = true }

func (l *ledger) complete() bool { return l.counts.Rows == int64(len(l.done)) }

func (l *ledger) missing() (missing bus.Bits) {
	for i, done := range l.done {
		if !done {
			missing.Add(int64(i))
		}
	}
	return missing
}

// Published describes the parts that a job has so far.
type Published struct {
	Tally
	// Ranges holds the counts of each range, by its first index.
	Ranges map[int64]tasks.Counts
	// Generation is the latest that made a part.
	Generation int64

	job        Job
	results    store.Store
	unfinished []int64
}

// Survey reads the footers of the job's parts, and checks that no rollout has two rows.
func Survey(ctx context.Context, results store.Store, job Job) (*Published, error) {
	if job.RangeSize < 1 {
		return nil, fmt.Errorf("job %s has range size %d; it must be at least 1", job.ID, job.RangeSize)
	}
	parts, err := listParts(ctx, results, "part-")
	if err != nil {
		return nil, err
	}
	p := &Published{job: job, results: results, Ranges: map[int64]tasks.Counts{}}
	for first := int64(0); first < job.Rollouts; first += job.RangeSize {
		l, err := readLedger(ctx, results, job, first, parts[first], false)
		if err != nil {
			return nil, err
		}
		delete(parts, first)
		p.merge(l.published)
		p.Ranges[first], p.Generation = l.counts, max(p.Generation, l.generation)
		if !l.complete() {
			p.unfinished = append(p.unfinished, first)
		}
	}
	for first, numbers := range parts {
		return nil, fmt.Errorf("%s is no part of this job; move it away", pathOf(results, partName(first, numbers[0])))
	}
	return p, nil
}

// Unfinished returns the first index of each range that lacks rows, in order.
func (p *Published) Unfinished() []int64 { return p.unfinished }
