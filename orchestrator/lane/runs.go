package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/lru"
	"github.com/rollfarm/rollfarm/internal/store"
)

// A run's last part is written again with more rows, until it reaches one of these.
const (
	partRows  = 4096
	partBytes = 32 << 20
	partAge   = time.Hour
)

const (
	// sweepEvery is how often every run is looked at, since the server that scored a row may have died.
	sweepEvery = 15 * time.Second
	// lastKey is where a part's footer says up to which row of the log it goes.
	lastKey = "rollfarm.last_sequence"
)

// runRecord says which rows of the log belong in which part. It changes before a part does, and
// a part's content follows from it, so any server may write any part at any time.
type runRecord struct {
	Owner string `json:"owner"`
	Name  string `json:"name"`
	// Last is the last row that has a part. Parts are those whose rows are still in the log.
	Last  uint64    `json:"last"`
	Parts []runPart `json:"parts,omitempty"`
}

type runPart struct {
	After   uint64    `json:"after"`
	Last    uint64    `json:"last"`
	Rows    int       `json:"rows"`
	Bytes   int       `json:"bytes"`
	Opened  time.Time `json:"opened"`
	Changed time.Time `json:"changed"`
}

// name is unique even if the log has been lost, and counts from 1 again.
func (p runPart) name() string {
	return fmt.Sprintf("part-%d-%d.parquet", p.Opened.UnixMicro(), p.After)
}

func (p runPart) full() bool { return p.Rows >= partRows || p.Bytes >= partBytes }

// runs writes the log's rows to Parquet.
type runs struct {
	table      bus.Table[runRecord]
	scores     *bus.Scores
	folder     store.Store
	log        *slog.Logger
	registered *lru.Cache[bool]

	mu sync.Mutex
	// fresh are the runs that this server has added rows to.
	fresh map[string]bool
}

func newRuns(config Config, scores *bus.Scores) *runs {
	return &runs{
		table: bus.NewTable[runRecord](config.Bus, "runs"), scores: scores, folder: config.Runs, log: config.Log,
		registered: lru.New[bool](4096), fresh: map[string]bool{},
	}
}

func (r *runs) register(ctx context.Context, owner, name string) (key string, err error) {
	key = keyOf(owner, name)
	if _, known := r.registered.Get(key); known {
		return key, nil
	}
	if _, err = r.table.Swap(ctx, key, runRecord{Owner: owner, Name: name}, 0); err != nil && !errors.Is(err, bus.ErrConflict) {
		return "", err
	}
	r.registered.Add(key, true, 1)
	return key, nil
}

func (r *runs) touch(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if key != "" {
		r.fresh[key] = true
	}
}

// keepCollecting spends a small part of its time working.
func (r *runs) keepCollecting(ctx context.Context) {
	for nextSweep := time.Now(); ctx.Err() == nil; {
		if began := time.Now(); !began.Before(nextSweep) {
			r.report(ctx, r.table.Each(ctx, func(key string, _ runRecord, _ bus.Revision) { r.report(ctx, r.collect(ctx, key)) }))
			nextSweep = time.Now().Add(max(sweepEvery, 10*time.Since(began)))
		}
		began := time.Now()
		r.collectFresh(ctx)
		select {
		case <-time.After(min(max(500*time.Millisecond, 10*time.Since(began)), 10*time.Second)):
		case <-ctx.Done():
		}
	}
}

func (r *runs) collectFresh(ctx context.Context) {
	r.mu.Lock()
	fresh := r.fresh
	r.fresh = map[string]bool{}
	r.mu.Unlock()
	for key := range fresh {
		if r.report(ctx, r.collect(ctx, key)); ctx.Err() != nil {
			r.touch(key)
		}
	}
}

func (r *runs) report(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		r.log.Warn("a run's rows wait in NATS, and will be written later", "error", err)
	}
}

// collect reads the record again after every write, so one that was overtaken is put right.
func (r *runs) collect(ctx context.Context, key string) error {
	for caughtUp := false; ; {
		run, revision, err := r.table.Get(ctx, key)
		if err != nil {
			return err
		}
		folder, wrote := r.folder.Sub(run.Owner).Sub(run.Name), false
		for _, part := range slices.Backward(run.Parts[max(0, len(run.Parts)-2):]) {
			if err == nil && !wrote {
				wrote, err = r.ensure(ctx, key, folder, part)
			}
		}
		if err == nil && wrote {
			continue
		} else if err != nil || caughtUp {
			return err
		}
		changed, err := r.extend(ctx, key, &run)
		var old *runPart
		if !changed && err == nil && len(run.Parts) > 0 && time.Since(run.Parts[0].Changed) > bus.ScoresLast {
			old, run.Parts = &run.Parts[0], run.Parts[1:]
			_, err = r.ensure(ctx, key, folder, *old)
		}
		if err != nil || !changed && old == nil {
			return err
		}
		if _, err = r.table.Swap(ctx, key, run, revision); err == nil && old != nil {
			chunks := old.After
			if len(run.Parts) == 0 {
				chunks = old.Last
			}
			err = r.scores.Trim(ctx, key, old.Last, chunks)
		}
		if err != nil && !errors.Is(err, bus.ErrConflict) {
			return err
		}
		caughtUp = err == nil && changed && !run.Parts[len(run.Parts)-1].full()
	}
}

// extend gives the log's new rows to the last part, or to a new one, as far as they fit.
func (r *runs) extend(ctx context.Context, key string, run *runRecord) (changed bool, err error) {
	part, closed := runPart{After: run.Last, Opened: time.Now()}, run.Parts
	if n := len(closed); n > 0 && !closed[n-1].full() && time.Since(closed[n-1].Opened) < partAge {
		part, closed = closed[n-1], closed[:n-1]
	}
	err = r.scores.Read(ctx, key, run.Last, func(row bus.Scored) bool {
		part.Last, part.Rows, part.Bytes, part.Changed, changed = row.Sequence(), part.Rows+1, part.Bytes+row.Size(), time.Now(), true
		return !part.full()
	})
	if changed {
		run.Last, run.Parts = part.Last, append(closed, part)
	}
	return changed, err
}

// ensure writes a part, unless its file is up to date.
func (r *runs) ensure(ctx context.Context, key string, folder store.Store, part runPart) (wrote bool, err error) {
	if f, err := folder.Open(ctx, part.name()); err == nil {
		defer func() { _ = f.Close() }()
		if file, err := datasets.OpenPart(f, f.Size()); err == nil {
			if last, _ := strconv.ParseUint(file.Metadata(lastKey), 10, 64); last >= part.Last {
				return false, nil
			}
		}
	}
	return true, folder.Replace(ctx, part.name(), func(w io.Writer) (failed error) {
		file, rows := datasets.NewRunPartWriter(w, map[string]string{lastKey: strconv.FormatUint(part.Last, 10)}), 0
		err := r.scores.Read(ctx, key, part.After, func(scored bus.Scored) bool {
			if scored.Sequence() > part.Last {
				return false
			}
			row, err := scored.Load(ctx)
			if rows, failed = rows+1, err; failed == nil {
				failed = file.Write(row, scored.Step())
			}
			return failed == nil
		})
		if err = cmp.Or(err, failed); err == nil && rows != part.Rows {
			err = fmt.Errorf("the log has %d of the %d rows of %s in %s", rows, part.Rows, part.name(), folder)
		}
		return cmp.Or(err, file.Close())
	})
}
