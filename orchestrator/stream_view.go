package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"sync"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// The caches of a Stream are emptied when they reach these sizes.
const (
	maxLabels = 4096
	maxTails  = 64
)

// errMoved means that a row left the place where it was seen.
var errMoved = errors.New("the job's results keep changing while they are read")

// place is where a rollout's row is: in a part, or else in the log.
type place struct {
	generation int64
	part       string
	sequence   uint64
}

// tail remembers the first record of each rollout in a range's log.
type tail struct {
	sync.Mutex
	through uint64
	firsts  map[int64]uint64
}

type labelledPart struct {
	job string
	store.Entry
}

// view is where a job's rows were at one time.
type view struct {
	stream  *Stream
	record  record
	results store.Store
	// These three are by a range's first index.
	logged map[int64]map[int64]uint64
	parts  map[int64][]store.Entry
	places map[int64]map[int64]place
}

// look reads the log before the parts. A record is trimmed only once its part is
// out, so a rollout's first result is then in one or the other, and the part's wins.
func (s *Stream) look(ctx context.Context, id string) (*view, error) {
	v := &view{
		stream: s, results: s.results(id),
		logged: map[int64]map[int64]uint64{}, parts: map[int64][]store.Entry{}, places: map[int64]map[int64]place{},
	}
	ranges, err := s.bus.Logged(ctx, id)
	logs := map[bus.Range]map[int64]uint64{}
	for _, r := range ranges {
		if err == nil {
			logs[r], err = s.readTail(ctx, r)
		}
	}
	if err == nil {
		v.record, err = s.record(ctx, id)
	}
	if err != nil {
		return nil, err
	}
	for r, firsts := range logs {
		// A result that comes after a job is cancelled may not count.
		if r.Generation == v.record.Job.Generation && !v.record.Cancelled && v.record.Summary == nil {
			v.logged[r.First] = firsts
		}
	}
	entries, err := v.results.List(ctx, "part-")
	for _, entry := range entries {
		if first, _, ok := parsePartName(entry.Name); ok {
			v.parts[first] = append(v.parts[first], entry)
		}
	}
	return v, err
}

func (s *Stream) readTail(ctx context.Context, r bus.Range) (map[int64]uint64, error) {
	s.mu.Lock()
	t := s.tails[r]
	if t == nil {
		if len(s.tails) >= maxTails {
			clear(s.tails)
		}
		t = &tail{firsts: map[int64]uint64{}}
		s.tails[r] = t
	}
	s.mu.Unlock()
	t.Lock()
	defer t.Unlock()
	err := s.bus.Read(ctx, r, t.through, func(record bus.Record) error {
		t.through = record.Sequence
		for _, index := range record.Indexes {
			if t.firsts[index] == 0 {
				t.firsts[index] = record.Sequence
			}
		}
		return nil
	})
	return maps.Clone(t.firsts), err
}

func (v *view) label(ctx context.Context, entry store.Entry) (l label, err error) {
	s, key := v.stream, labelledPart{v.record.Job.ID, entry}
	s.mu.Lock()
	l, known := s.labels[key]
	s.mu.Unlock()
	if known {
		return l, nil
	}
	if l, err = readPart(ctx, v.results, entry.Name, nil); err != nil {
		return l, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.labels) >= maxLabels {
		clear(s.labels)
	}
	s.labels[key] = label{Generation: l.Generation, Indexes: l.Indexes}
	return l, nil
}

// placesOf says where the latest row of each of a range's rollouts is.
func (v *view) placesOf(ctx context.Context, first int64) (map[int64]place, error) {
	if places, known := v.places[first]; known {
		return places, nil
	}
	job, places := v.record.Job, map[int64]place{}
	for index, sequence := range v.logged[first] {
		if index >= first && index < min(first+job.RangeSize, job.Rollouts) {
			places[index] = place{generation: job.Generation, sequence: sequence}
		}
	}
	for _, entry := range v.parts[first] {
		l, err := v.label(ctx, entry)
		if err != nil {
			return nil, err
		}
		for index := range l.indexes() {
			if l.Generation >= places[index].generation {
				places[index] = place{generation: l.Generation, part: entry.Name}
			}
		}
	}
	if len(v.places) > window {
		clear(v.places)
	}
	v.places[first] = places
	return places, nil
}

// load passes on the rows at the places, which are by index, until visit fails.
func (v *view) load(ctx context.Context, places map[int64]place, visit func(int64, tasks.Result) error) error {
	parts, records := map[string]int{}, map[uint64][]int64{}
	for index, p := range places {
		if p.part != "" {
			parts[p.part]++
		} else {
			records[p.sequence] = append(records[p.sequence], index)
		}
	}
	for sequence, indexes := range records {
		if err := v.loadRecord(ctx, sequence, indexes, visit); err != nil {
			return err
		}
	}
	for name, wanted := range parts {
		var failure error
		_, err := readPart(ctx, v.results, name, func(index int64, row tasks.Result) {
			if places[index].part == name && failure == nil {
				wanted, failure = wanted-1, visit(index, row)
			}
		})
		if failure != nil {
			return failure
		} else if err != nil {
			return fmt.Errorf("%w: %v", errMoved, err)
		} else if wanted != 0 {
			return errMoved
		}
	}
	return nil
}

func (v *view) loadRecord(ctx context.Context, sequence uint64, indexes []int64, visit func(int64, tasks.Result) error) error {
	job := v.record.Job
	span := job.span(indexes[0] - indexes[0]%job.RangeSize)
	rows, err := v.stream.bus.LoadAt(ctx, span, sequence)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, bus.ErrBadResult) {
		return err
	}
	for _, index := range indexes {
		row, found := rows[index]
		if !found {
			v.stream.mu.Lock()
			delete(v.stream.tails, span)
			v.stream.mu.Unlock()
			return errMoved
		}
		if err := visit(index, row); err != nil {
			return err
		}
	}
	return nil
}
