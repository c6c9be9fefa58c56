package orchestrator

import (
	"context"
	"errors"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

// partSize is how many bytes of results, before compression, end a part.
const partSize = 32 << 20

// partAge is how long a row may wait for a range's nth part. It doubles every
// ten parts, so that a job of many hours leaves hundreds of files, not tens of thousands.
func partAge(n int) time.Duration { return 2 * time.Second << min(n/10, 7) }

// ErrPublish marks a failure to write a part. The rows are still in the log.
var ErrPublish = errors.New("write results")

// collector turns one range's records into parts, keeping the first for each rollout.
type collector struct {
	*ledger
	bus    *bus.Bus
	span   bus.Range
	onPart func(rows int)

	// What the next part will hold, and the records that can go once it is out.
	rows    []tasks.Result
	indexes []int64
	size    int
	seen    []bus.Record
	// due fires when the oldest of rows has waited long enough.
	due <-chan time.Time
}

func newCollector(b *bus.Bus, job Job, first int64) (*collector, error) {
	names, err := listParts(job.Dir)
	if err != nil {
		return nil, err
	}
	l, err := readLedger(job, first, names[first])
	if err != nil {
		return nil, err
	}
	return &collector{ledger: l, bus: b, span: bus.Range{Job: job.ID, First: first}, onPart: func(int) {}}, nil
}

// Flush publishes whatever results of the job are in the log. It needs no
// Temporal, and is for a job that no Server is running.
func Flush(ctx context.Context, b *bus.Bus, job Job) error {
	ranges, err := b.Logged(ctx, job.ID)
	for _, r := range ranges {
		c, rangeErr := newCollector(b, job, r.First)
		if rangeErr == nil {
			// Keep what can be read even if the rest cannot.
			rangeErr = errors.Join(c.catchUp(ctx), c.cut(ctx))
		}
		err = errors.Join(err, rangeErr)
	}
	return err
}

// catchUp adds all that the log holds now.
func (c *collector) catchUp(ctx context.Context) error {
	return c.bus.Read(ctx, c.span, func(record bus.Record) error { return c.add(ctx, record) })
}

func (c *collector) add(ctx context.Context, record bus.Record) error {
	if c.lacks(record.Index) {
		row, size, err := c.bus.Load(ctx, record)
		if err == nil {
			if len(c.rows) == 0 {
				c.due = time.After(partAge(c.nextPart))
			}
			c.mark(record.Index)
			c.counts.add(row)
			c.rows, c.indexes, c.size = append(c.rows, row), append(c.indexes, record.Index), c.size+size
		} else if !errors.Is(err, bus.ErrBadResult) { // a damaged record is a gap like any other
			return err
		}
	}
	c.seen = append(c.seen, record)
	if c.size >= partSize {
		return c.cut(ctx)
	}
	return nil
}

// cut publishes the waiting rows, and only then trims the log.
func (c *collector) cut(ctx context.Context) error {
	if len(c.rows) > 0 {
		if err := writePart(c.job, c.first, c.nextPart, c.rows, c.indexes); err != nil {
			return err
		}
		c.onPart(len(c.rows))
		c.nextPart++
		c.rows, c.indexes, c.size, c.due = nil, nil, 0, nil
	}
	seen := c.seen
	c.seen = nil
	return c.bus.Trim(ctx, c.span, seen)
}

// missing returns first attempts at the rollouts that have no result.
func (c *collector) missing() []bus.Work {
	var work []bus.Work
	now := time.Now()
	for index := c.first; index < c.first+int64(len(c.done)); index++ {
		if c.lacks(index) {
			work = append(work, bus.Work{Range: c.span, Plan: c.job.Plan, Index: index, Attempt: 1, Due: now})
		}
	}
	return work
}
