package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// partSize is how many bytes of results, before compression, end a part.
const partSize = 32 << 20

// partAge is how long a row may wait for a range's nth part. It doubles every
// ten parts, so that a job of many hours leaves hundreds of files, not tens of thousands.
func partAge(n int) time.Duration { return 2 * time.Second << min(n/10, 7) }

// collector turns one range's records into parts, keeping the first for each rollout.
type collector struct {
	*ledger
	bus     *bus.Bus
	results store.Store
	span    bus.Range
	onPart  func(rows map[int64]tasks.Result)

	// What the next part will hold, by index, and the records that can go once it is out.
	rows map[int64]tasks.Result
	size int
	seen bus.Spent
	// through is the sequence of the last record.
	through uint64
	// due fires when the oldest of rows has waited long enough.
	due <-chan time.Time
}

func newCollector(ctx context.Context, b *bus.Bus, results store.Store, job Job, first int64) (*collector, error) {
	prefix := fmt.Sprintf(rangePattern, first)
	if err := settleTables(ctx, results, prefix); err != nil {
		return nil, err
	}
	names, err := listParts(ctx, results, prefix)
	if err != nil {
		return nil, err
	}
	l, err := readLedger(ctx, results, job, first, names[first], true)
	if err != nil {
		return nil, err
	}
	return &collector{
		ledger: l, bus: b, results: results, span: job.span(first), onPart: func(map[int64]tasks.Result) {},
		rows: map[int64]tasks.Result{},
	}, nil
}

// Flush publishes whatever results of the job are in the log. It needs no
// Temporal, and is for a job that no Server is running.
func Flush(ctx context.Context, b *bus.Bus, results store.Store, job Job) error {
	ranges, err := b.Logged(ctx, job.ID)
	for _, r := range ranges {
		if r.Generation != job.Generation {
			continue
		}
		c, rangeErr := newCollector(ctx, b, results, job, r.First)
		if rangeErr == nil {
			// Keep what can be read even if the rest cannot.
			rangeErr = errors.Join(c.catchUp(ctx), c.cut(ctx))
		}
		err = errors.Join(err, rangeErr)
	}
	return err
}

// catchUp adds all that the log holds now. It starts over, since a log that lost its end numbers anew.
func (c *collector) catchUp(ctx context.Context) error {
	return c.bus.Read(ctx, c.span, 0, func(record bus.Record) error { return c.add(ctx, record) })
}

func (c *collector) add(ctx context.Context, record bus.Record) error {
	if slices.ContainsFunc(record.Indexes, c.lacks) {
		rows, size, err := c.bus.Load(ctx, record)
		if err != nil && !errors.Is(err, bus.ErrBadResult) { // a damaged record is a gap like any other
			return err
		}
		for i := 0; err == nil && i < len(rows); i++ {
			if c.lacks(record.Indexes[i]) {
				c.keep(record.Indexes[i], rows[i], size/len(rows))
			}
		}
	}
	c.seen.Add(record)
	c.through = record.Sequence
	return c.cutIfFull(ctx)
}

func (c *collector) keep(index int64, row tasks.Result, size int) {
	if len(c.rows) == 0 {
		c.due = time.After(partAge(c.nextPart))
	}
	c.mark(index)
	c.counts.Add(row)
	c.rows[index] = row
	c.size += size
}

func (c *collector) cutIfFull(ctx context.Context) error {
	if c.size >= partSize {
		return c.cut(ctx)
	}
	return nil
}

// cut publishes the waiting rows, and only then trims the log.
func (c *collector) cut(ctx context.Context) error {
	if len(c.rows) > 0 {
		if err := writePart(ctx, c.results, c.job, c.first, c.nextPart, c.rows); err != nil {
			return err
		}
		c.onPart(c.rows)
		c.nextPart++
		c.rows, c.size, c.due = map[int64]tasks.Result{}, 0, nil
	}
	defer func() { c.seen = bus.Spent{} }()
	return c.bus.Trim(ctx, c.span, c.seen)
}
