package orchestrator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// maxGroup is the most rollouts of a task that can be read as a group.
	maxGroup = 1 << 14
	// maxPageBytes bounds a page of several rows or groups, and maxGroupBytes one of a single one.
	maxPageBytes  = 32 << 20
	maxGroupBytes = 512 << 20
)

// ErrGroupTooLarge marks a task whose rows do not fit a page.
var ErrGroupTooLarge = errors.New("a task's rows are too many or too large for one answer; read them singly, or name fewer columns")

// ErrRowsLost follows the number of a finished job's rows whose parts have gone.
var ErrRowsLost = errors.New("of the job's rows are missing from the farm's results")

var errPageFull = errors.New("the page is full")

// Stream reads jobs' results by cursor, from the log and the parts alike. It is safe for concurrent use.
type Stream struct {
	bus     *bus.Bus
	plans   *plan.Reader
	results func(id string) store.Store
	record  func(ctx context.Context, id string) (record, error)

	mu     sync.Mutex
	tails  map[bus.Range]*tail
	labels map[labelledPart]label
}

// Query asks for the rows that came after a cursor.
type Query struct {
	// Cursor is empty at first.
	Cursor string
	// Groups asks for all of a task's rows at once, when the last has come.
	Groups bool
	// Limit bounds the rows, though never to less than one group.
	Limit int
	// Wait is how long to wait if there are none yet.
	Wait time.Duration
	// Encode gives a row's form on the page. It supersedes if it was made by a retry.
	Encode func(row tasks.Result, supersedes bool) (*io.SectionReader, error)
	// Hold, if set, waits until there is memory to read rows.
	Hold func() (release func(), err error)
}

// Page is the answer to a Query.
type Page struct {
	// Groups have one row each, unless groups were asked for.
	Groups []Group
	Cursor string
	// Done says that the job has ended, and that the cursor is past all of its rows.
	Done bool
}

// Group is rows of one task, by sample.
type Group struct {
	TaskID  string
	Results []*io.SectionReader
	// Supersedes says that a retry has replaced some of its rows.
	Supersedes bool
}

// Read returns the next page of a job's results. Asking again with the same cursor is harmless.
func (s *Stream) Read(ctx context.Context, id string, q Query) (Page, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	news, err := s.bus.Notice(ctx, id)
	if err != nil {
		return Page{}, err
	}
	deadline := time.After(q.Wait)
	for moves := 0; ; {
		began := time.Now()
		page, err := s.readNow(ctx, id, q)
		if errors.Is(err, errMoved) && moves < 5 {
			moves++
			continue
		} else if err != nil || len(page.Groups) > 0 || page.Done {
			return page, err
		}
		pause(ctx, time.Since(began)) // so that no reader takes more than half a core
		select {
		case <-news:
		case <-time.After(250 * time.Millisecond): // a seal or a cancelled row makes no news
		case <-deadline:
			return page, nil
		case <-ctx.Done():
			return page, ctx.Err()
		}
	}
}

func (s *Stream) readNow(ctx context.Context, id string, q Query) (Page, error) {
	v, err := s.look(ctx, id)
	if err != nil {
		return Page{}, err
	}
	had, err := decodeCursor(q.Cursor, v.record.Job)
	if err != nil {
		return Page{}, err
	}
	units, more, err := v.choose(ctx, had, q)
	if err != nil {
		return Page{}, err
	}
	if len(units) > 0 && q.Hold != nil {
		release, err := q.Hold()
		if err != nil {
			return Page{}, err
		}
		defer release()
	}
	groups, err := v.render(ctx, units, q)
	for ; errors.Is(err, errPageFull); groups, err = v.render(ctx, units, q) {
		units, more = units[:(len(units)+3)/4], true
	}
	for _, u := range units {
		for i, p := range u.places {
			had[p.generation] = had[p.generation].with(u.first + int64(i))
		}
	}
	done := v.record.Summary != nil && !more
	if done && err == nil {
		err = v.checkWhole(ctx)
	}
	if errors.Is(err, ErrRowsLost) && len(groups) > 0 { // the next read tells of it
		done, err = false, nil
	}
	return Page{Groups: groups, Cursor: had.encode(id), Done: done}, err
}

// checkWhole fails if a job that has ended no longer has all the rows that its summary counts.
func (v *view) checkWhole(ctx context.Context) error {
	job, lost := v.record.Job, int64(0)
	for _, rows := range v.record.Summary.Statuses {
		lost += rows
	}
	for first := int64(0); first < job.Rollouts; first += job.RangeSize {
		places, err := v.placesOf(ctx, first)
		if err != nil {
			return err
		}
		lost -= int64(len(places))
	}
	if lost > 0 {
		return fmt.Errorf("%d %w; put their parts back from a backup, or submit the job again", lost, ErrRowsLost)
	}
	return nil
}

// unit is the rows of consecutive rollouts, which go out together.
type unit struct {
	first  int64
	places []place
}

// choose picks what the reader lacks, the lowest indexes first, which keeps its cursor short.
func (v *view) choose(ctx context.Context, had delivered, q Query) (units []unit, more bool, err error) {
	job, rows, next := v.record.Job, 0, int64(0)
	for first := int64(0); first < job.Rollouts; first += job.RangeSize {
		if job.Generation == 0 && had[0].covers(first, min(first+job.RangeSize, job.Rollouts)-1) {
			continue
		}
		places, err := v.placesOf(ctx, first)
		if err != nil {
			return nil, false, err
		}
		for _, index := range slices.Sorted(maps.Keys(places)) {
			if index < next || had[places[index].generation].covers(index, index) {
				continue
			}
			u := unit{index, []place{places[index]}}
			if q.Groups {
				if u, next, err = v.groupOf(ctx, index); err != nil {
					return nil, false, err
				} else if u.places == nil {
					continue
				}
			}
			if rows += len(u.places); rows > q.Limit && units != nil {
				return units, true, nil
			}
			units = append(units, u)
		}
	}
	return units, false, nil
}

// groupOf returns the rows of a rollout's task if it has them all, and the index after its last.
func (v *view) groupOf(ctx context.Context, index int64) (u unit, end int64, err error) {
	job := v.record.Job
	if u.first, end, err = v.stream.plans.Extent(ctx, job.Plan, index, maxGroup); err != nil {
		return u, 0, fmt.Errorf("%v", err) // a missing plan is no missing job
	} else if end-u.first > maxGroup {
		return u, 0, ErrGroupTooLarge
	}
	for index := u.first; index < end; index++ {
		places, err := v.placesOf(ctx, index-index%job.RangeSize)
		p, present := places[index]
		if !present {
			return unit{}, end, err
		}
		u.places = append(u.places, p)
	}
	return u, end, nil
}

func (v *view) render(ctx context.Context, units []unit, q Query) ([]Group, error) {
	groups, places := make([]Group, len(units)), map[int64]place{}
	for n, u := range units {
		groups[n].Results = make([]*io.SectionReader, len(u.places))
		for i, p := range u.places {
			places[u.first+int64(i)] = p
		}
	}
	size := int64(0)
	return groups, v.load(ctx, places, func(index int64, row tasks.Result) error {
		n, exact := slices.BinarySearchFunc(units, index, func(u unit, index int64) int { return cmp.Compare(u.first, index) })
		if !exact {
			n--
		}
		supersedes := places[index].generation > 0
		encoded, err := q.Encode(row, supersedes)
		if err != nil {
			return err
		}
		g := &groups[n]
		g.TaskID, g.Supersedes, g.Results[index-units[n].first] = row.TaskID, g.Supersedes || supersedes, encoded
		if size += encoded.Size(); size > maxPageBytes && len(units) > 1 {
			return errPageFull
		} else if size > maxGroupBytes {
			return ErrGroupTooLarge
		}
		return nil
	})
}
