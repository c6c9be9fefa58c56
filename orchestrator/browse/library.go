package browse

import (
	"context"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rollfarm/rollfarm/internal/store"
)

const (
	// patience is how long a question waits for parts to be read. Its answer says how many are pending.
	patience = time.Second
	// A running job's index rests for restFactor times as long as it worked, so that watchers take little of a server.
	restFactor, leastRest = 4, 500 * time.Millisecond
	// rowReaders bounds the memory that whole rows take.
	rowReaders = 4
)

// Job says where a job's parts are, and whether they can change.
type Job struct {
	ID         string
	Results    store.Store
	Generation int64
	Sealed     bool
}

// Library keeps the indexes of the jobs that were looked at last. It is safe for concurrent use.
type Library struct {
	room    int64
	reading *semaphore.Weighted

	mu      sync.Mutex
	shelves map[string]*shelf
}

type shelf struct {
	// turn guards index, asOf, restUntil and slowest.
	turn  *semaphore.Weighted
	index *Index
	// asOf is the job as it was when all its parts were last read.
	asOf      Job
	restUntil time.Time
	// slowest is the longest that an answer took, apart from reading parts.
	slowest time.Duration

	// The Library's lock guards these.
	bytes int64
	used  time.Time
}

// NewLibrary returns one whose indexes take about room bytes together. One job may take half.
func NewLibrary(room int64) *Library {
	return &Library{room: room, reading: semaphore.NewWeighted(rowReaders), shelves: map[string]*shelf{}}
}

// Overview describes a job as a whole.
func (l *Library) Overview(ctx context.Context, job Job) (o Overview, err error) {
	err = l.with(ctx, job, func(x *Index) error { o = x.Overview(); return nil })
	return o, err
}

// Grid returns a page of a job's tasks.
func (l *Library) Grid(ctx context.Context, job Job, query Query) (g Grid, err error) {
	err = l.with(ctx, job, func(x *Index) error { g = x.Grid(query); return nil })
	return g, err
}

// Compare pairs two jobs by task.
func (l *Library) Compare(ctx context.Context, a, b Job) (c Pairing, err error) {
	err = l.withBoth(ctx, a, b, func(x, y *Index) { c = compare(x, y) })
	return c, err
}

// Rollout reads one row and its side tables. If there is none, the error wraps fs.ErrNotExist.
func (l *Library) Rollout(ctx context.Context, job Job, id string) (Detail, error) {
	var name string
	for pending := true; name == "" && pending; {
		if err := l.with(ctx, job, func(x *Index) error { name, pending = x.partOf(id), x.pending > 0; return nil }); err != nil {
			return Detail{}, err
		}
	}
	if name == "" {
		return Detail{}, fs.ErrNotExist
	}
	if err := l.reading.Acquire(ctx, 1); err != nil {
		return Detail{}, err
	}
	defer l.reading.Release(1)
	details, err := readDetails(ctx, job.Results, name, []string{id}, servedBytes)
	if err != nil {
		return Detail{}, err
	} else if len(details) == 0 { // a retry has just taken it out
		return Detail{}, fs.ErrNotExist
	}
	return details[0], nil
}

// withBoth takes turns in the order of the ids, so that two comparisons never wait for each other.
func (l *Library) withBoth(ctx context.Context, a, b Job, use func(x, y *Index)) error {
	if a.ID > b.ID {
		return l.withBoth(ctx, b, a, func(y, x *Index) { use(x, y) })
	}
	return l.with(ctx, a, func(x *Index) error {
		if a.ID == b.ID {
			use(x, x)
			return nil
		}
		return l.with(ctx, b, func(y *Index) error { use(x, y); return nil })
	})
}

// with lends out a job's index, brought up to date.
func (l *Library) with(ctx context.Context, job Job, use func(*Index) error) error {
	s := l.shelf(job)
	if err := s.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.turn.Release(1)
	began := time.Now()
	if s.asOf.ID != "" && s.asOf.Generation == job.Generation && s.asOf.Sealed == job.Sealed && (job.Sealed || began.Before(s.restUntil)) {
		return use(s.index)
	}
	s.asOf = Job{}
	// Where answers are slow to work out, fewer of them are made from half an index.
	err := s.index.update(ctx, max(patience, restFactor*s.slowest), l.room/2)
	l.weigh(s, s.index.bytes)
	if err != nil {
		return err
	} else if s.index.pending == 0 {
		s.asOf = job
	}
	updated := time.Now()
	err = use(s.index)
	s.slowest = max(s.slowest, time.Since(updated))
	s.restUntil = time.Now().Add(max(leastRest, restFactor*time.Since(began)))
	return err
}

func (l *Library) shelf(job Job) *shelf {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.shelves[job.ID]
	if s == nil {
		s = &shelf{turn: semaphore.NewWeighted(1), index: &Index{results: job.Results, parts: map[string]*part{}}}
		l.shelves[job.ID] = s
	}
	s.used = time.Now()
	return s
}

// weigh notes a shelf's size, and drops those that have been unused longest until all fit.
func (l *Library) weigh(grown *shelf, bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	grown.bytes, grown.used = bytes+partBytes, time.Now()
	room := l.room
	for _, id := range slices.SortedFunc(maps.Keys(l.shelves), func(a, b string) int { return l.shelves[b].used.Compare(l.shelves[a].used) }) {
		if room -= l.shelves[id].bytes; room < 0 && l.shelves[id] != grown {
			delete(l.shelves, id)
		}
	}
}
