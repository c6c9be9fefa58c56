package orchestrator

import "fmt"

// ledger knows which rollouts of one range have a result.
type ledger struct {
	job      Job
	first    int64
	done     []bool
	counts   Counts
	nextPart int
	// published describes the parts that the ledger was read from.
	published Tally
}

func readLedger(job Job, first int64, parts []int) (*ledger, error) {
	l := &ledger{job: job, first: first, done: make([]bool, max(0, min(job.RangeSize, job.Rollouts-first)))}
	for _, n := range parts {
		path := partPath(job.Dir, first, n)
		part, err := readLabel(path)
		if err != nil {
			return nil, err
		}
		if part.Identity != job.Identity {
			return nil, fmt.Errorf("%s belongs to another job (%s); move it away", path, part.ID)
		}
		for _, run := range part.Indexes {
			for index := run[0]; index <= run[1]; index++ {
				if !l.lacks(index) {
					return nil, fmt.Errorf("%s is a copy of another part, or was renamed; move it away", path)
				}
				l.mark(index)
			}
		}
		l.published.merge(part.Tally)
		l.nextPart = max(l.nextPart, n+1)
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

// Published describes the parts that a job has so far.
type Published struct {
	Tally
	// Ranges holds the counts of each range, by its first index.
	Ranges map[int64]Counts

	job        Job
	unfinished []int64
}

// Survey reads the footers of the job's parts, and checks that no rollout has two rows.
func Survey(job Job) (*Published, error) {
	if job.RangeSize < 1 {
		return nil, fmt.Errorf("job %s has range size %d; it must be at least 1", job.ID, job.RangeSize)
	}
	parts, err := listParts(job.Dir)
	if err != nil {
		return nil, err
	}
	p := &Published{job: job, Ranges: map[int64]Counts{}}
	for first := int64(0); first < job.Rollouts; first += job.RangeSize {
		l, err := readLedger(job, first, parts[first])
		if err != nil {
			return nil, err
		}
		delete(parts, first)
		p.merge(l.published)
		p.Ranges[first] = l.counts
		if !l.complete() {
			p.unfinished = append(p.unfinished, first)
		}
	}
	for first, numbers := range parts {
		return nil, fmt.Errorf("%s is no part of this job; move it away", partPath(job.Dir, first, numbers[0]))
	}
	return p, nil
}

// Unfinished returns the first index of each range that lacks rows, in order.
func (p *Published) Unfinished() []int64 { return p.unfinished }
