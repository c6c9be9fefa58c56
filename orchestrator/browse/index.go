// Package browse answers a dashboard's questions about a job's parts. It keeps
// a few bytes of each row in memory, and reads the rest of one when asked.
package browse

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/scoring/stats"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// readers is how many parts are read at once, which hides a bucket's latency.
	readers = 8
	// These estimate an index's memory, in bytes.
	cellBytes, taskBytes, partBytes = 32, 250, 300
)

// cell is a row. Its task and kind are places in the index's lists.
type cell struct {
	// reward is NaN for a row that has none.
	reward float64
	// ended is in milliseconds since 1970, or 0.
	ended                      int64
	task, kind, sample, number uint32
}

func (c *cell) scored() bool { return !math.IsNaN(c.reward) }

// kind is what many rows have in common.
type kind struct {
	// stem is the rollout's id up to its number.
	stem string
	// verdict is the status of a row that was not scored.
	verdict string
	// flags has line breaks between them.
	flags  string
	passed bool
}

func (k kind) flagList() []string {
	return strings.FieldsFunc(k.flags, func(r rune) bool { return r == '\n' })
}

// interner numbers values in the order in which they first come.
type interner[T comparable] struct {
	values []T
	places map[T]uint32
	last   uint32
}

func (n *interner[T]) place(value T) uint32 {
	if len(n.values) > 0 && n.values[n.last] == value {
		return n.last
	}
	place, known := n.places[value]
	if !known {
		if n.places == nil {
			n.places = map[T]uint32{}
		}
		place = uint32(len(n.values))
		n.values, n.places[value] = append(n.values, value), place
	}
	n.last = place
	return place
}

type part struct {
	store.Entry
	cells []cell
}

// Index holds a job's rows in brief. It is not safe for concurrent use; a Library's are.
type Index struct {
	results store.Store
	parts   map[string]*part
	tasks   interner[string]
	kinds   interner[kind]
	tally   stats.Tally
	bytes   int64
	// pending counts the parts that the last update had no time for, and leftOut those it had no room for.
	pending, leftOut int

	// These are worked out when first needed after a change.
	overview *Overview
	totals   []total
	order    []uint32
}

// Open reads every part in results.
func Open(ctx context.Context, results store.Store) (*Index, error) {
	x := &Index{results: results, parts: map[string]*part{}}
	return x, x.update(ctx, math.MaxInt64, math.MaxInt64)
}

// update reads the parts that are new or were replaced. It starts on no more once it has taken that long, or that many bytes.
func (x *Index) update(ctx context.Context, patience time.Duration, room int64) error {
	entries, err := x.results.List(ctx, "part-")
	if err != nil {
		return fmt.Errorf("list the parts: %w", err)
	}
	entries = slices.DeleteFunc(entries, func(e store.Entry) bool { return !strings.HasSuffix(e.Name, ".parquet") })
	x.keepOnly(entries)
	entries = slices.DeleteFunc(entries, func(e store.Entry) bool { return x.parts[e.Name] != nil })

	var mu sync.Mutex
	x.pending, x.leftOut = 0, 0
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(readers)
	began := time.Now()
	for i, entry := range entries {
		mu.Lock()
		full := x.bytes >= room
		mu.Unlock()
		if full {
			x.leftOut = len(entries) - i
			break
		} else if i > 0 && time.Since(began) > patience || ctx.Err() != nil {
			x.pending = len(entries) - i
			break
		}
		group.Go(func() error {
			read, err := readOutline(ctx, x.results, entry)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				x.add(read)
			} else if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			return err
		})
	}
	stopped := ctx.Err()
	return cmp.Or(group.Wait(), stopped)
}

// keepOnly drops the parts that are not as listed.
func (x *Index) keepOnly(entries []store.Entry) {
	kept := map[string]*part{}
	for _, entry := range entries {
		if p := x.parts[entry.Name]; p != nil && p.Size == entry.Size && p.Modified.Equal(entry.Modified) {
			kept[entry.Name] = p
		}
	}
	if len(kept) == len(x.parts) {
		return
	}
	// A tally cannot forget, so the rest are counted again, from memory.
	before := *x
	*x = Index{results: x.results, parts: map[string]*part{}}
	for _, name := range slices.Sorted(maps.Keys(kept)) {
		x.add(outline{kept[name], before.tasks.values, before.kinds.values})
	}
}

// outline is a part whose cells refer to lists of its own.
type outline struct {
	*part
	tasks []string
	kinds []kind
}

func (x *Index) add(o outline) {
	known := len(x.tasks.values)
	for i := range o.cells {
		c := &o.cells[i]
		id, k := o.tasks[c.task], o.kinds[c.kind]
		c.task, c.kind = x.tasks.place(id), x.kinds.place(k)
		row := tasks.Result{TaskID: id, Status: k.verdict}
		if c.scored() {
			row.Status, row.Reward, row.Passed = tasks.StatusScored, &c.reward, &k.passed
		}
		x.tally.Add(row)
	}
	for _, id := range x.tasks.values[known:] {
		x.bytes += int64(taskBytes + len(id))
	}
	x.bytes += int64(partBytes + cellBytes*len(o.cells))
	x.parts[o.Name], x.overview, x.totals, x.order = o.part, nil, nil, nil
}

func readOutline(ctx context.Context, results store.Store, entry store.Entry) (outline, error) {
	var ids interner[string]
	var kinds interner[kind]
	var cells []cell
	err := withPart(ctx, results, entry.Name, func(file datasets.Part) error {
		var odd error
		cells = make([]cell, 0, max(0, min(file.Rows(), 1<<16)))
		err := file.Outlines(func(row *datasets.Outline) {
			stem, number, ok := splitID(row.RolloutID)
			if !ok {
				odd = fmt.Errorf("the id of rollout %.100q does not end in a number", row.RolloutID)
			}
			k := kind{stem: stem, verdict: row.Status, flags: strings.Join(row.Flags, "\n")}
			c := cell{reward: math.NaN(), task: ids.place(row.TaskID), sample: uint32(row.Sample), number: number}
			if row.Status == tasks.StatusScored && row.HasReward && !math.IsInf(row.Reward, 0) {
				c.reward, k.verdict, k.passed = row.Reward, cmp.Or(row.Verdict, row.Status), row.Passed
			}
			if row.StartedAt > 0 {
				c.ended = row.StartedAt/1000 + int64(row.TookMS)
			}
			c.kind = kinds.place(k)
			cells = append(cells, c)
		})
		return cmp.Or(err, odd)
	})
	return outline{&part{entry, cells}, ids.values, kinds.values}, err
}

func splitID(id string) (stem string, number uint32, ok bool) {
	cut := strings.LastIndexByte(id, '-') + 1
	n, err := strconv.ParseUint(id[cut:], 10, 32)
	return id[:cut], uint32(n), err == nil
}

func (x *Index) id(c *cell) string {
	return x.kinds.values[c.kind].stem + strconv.FormatUint(uint64(c.number), 10)
}

// cells yields every row, in no fixed order.
func (x *Index) cells(yield func(*cell) bool) {
	for _, p := range x.parts {
		for i := range p.cells {
			if !yield(&p.cells[i]) {
				return
			}
		}
	}
}

func withPart(ctx context.Context, results store.Store, name string, use func(datasets.Part) error) error {
	f, err := results.Open(ctx, name)
	if err == nil {
		defer func() { _ = f.Close() }()
		var file datasets.Part
		if file, err = datasets.OpenPart(f, f.Size()); err == nil {
			err = use(file)
		}
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	return nil
}
