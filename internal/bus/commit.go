package bus

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// maxBatch bounds the bytes of results that share a record. A larger result goes alone.
	maxBatch = 128 << 10
	// maxIndexes keeps a record's header within what a worker's tunnel lets through.
	maxIndexes = 768
	// patience is how long a batch waits for the one before it, which may have been lost.
	patience = time.Second
	// linger is how long it then waits for callers who came together before.
	linger = time.Millisecond
)

// committer adds to the results log, which is all that a worker may do with JetStream.
// A message costs far more than its bytes, so results that come together share one.
type committer struct {
	js jetstream.JetStream

	mu sync.Mutex
	// latest is each range's newest batch, until that has been answered.
	latest map[Range]*batch
	// pending counts the rows of unanswered batches, and crowd is about the most that there lately were.
	pending, crowd int
	// gathered, if any sender lingers, is closed once the crowd is back.
	gathered chan struct{}
}

// batch is a record in the making. It is sent by the caller who began it.
type batch struct {
	indexes, rows []byte
	count         int
	sealed        bool

	// Once answered is closed, err is the outcome, unless the sender gave up.
	answered chan struct{}
	err      error
	givenUp  bool
}

func (b *batch) add(index int64, row []byte) {
	if b.count++; b.count == 1 {
		b.indexes, b.rows = strconv.AppendInt(nil, index, 10), row
	} else {
		b.indexes, b.rows = strconv.AppendInt(append(b.indexes, ' '), index, 10), append(b.rows, row...)
	}
}

func newCommitter(conn *nats.Conn) (*committer, error) {
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(callTimeout))
	return &committer{js: js, latest: map[Range]*batch{}}, err
}

// Commit returns once the result of the range's rollout at index is in the log.
func (c *committer) Commit(ctx context.Context, r Range, index int64, result tasks.Result) error {
	row, err := encodeRow(&result)
	if err != nil {
		return err
	}
	if len(row) > maxBatch {
		var alone batch
		alone.add(index, row)
		return c.store(ctx, r, &alone)
	}
	for {
		b, first, after := c.join(r, index, row)
		if first {
			return c.lead(ctx, r, b, after)
		}
		select {
		case <-b.answered:
			if !b.givenUp {
				return b.err
			}
		case <-ctx.Done():
			return fmt.Errorf("add to the results log: %w", ctx.Err())
		}
	}
}

// join puts a row into the range's open batch, or else into a new one, which may have to wait for another.
func (c *committer) join(r Range, index int64, row []byte) (b *batch, first bool, after *batch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if b = c.latest[r]; b != nil && b.sealed {
		after = b
	}
	if first = b == nil || b.sealed || len(b.rows)+len(row) > maxBatch || len(b.indexes) > maxIndexes; first {
		b = &batch{answered: make(chan struct{})}
		c.latest[r] = b
	}
	b.add(index, row)
	if c.pending++; c.gathered != nil && c.pending >= c.crowd {
		close(c.gathered)
		c.gathered = nil
	}
	return b, first, after
}

// lead sends a batch, with what joins it while the one before is on its way. On a quiet host it waits for nothing.
func (c *committer) lead(ctx context.Context, r Range, b, after *batch) error {
	if after != nil {
		select {
		case <-after.answered:
		case <-time.After(patience):
		case <-ctx.Done():
		}
	}
	c.seal(b)

	b.err = c.store(ctx, r, b)
	b.givenUp = b.err != nil && ctx.Err() != nil

	c.mu.Lock()
	defer c.mu.Unlock()
	c.crowd, c.pending = max(c.pending, c.crowd*3/4), c.pending-b.count
	if c.latest[r] == b {
		delete(c.latest, r)
	}
	close(b.answered)
	return b.err
}

func (c *committer) seal(b *batch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending < c.crowd {
		if c.gathered == nil {
			c.gathered = make(chan struct{})
		}
		gathered := c.gathered
		c.mu.Unlock()
		select {
		case <-gathered:
		case <-time.After(linger):
			runtime.Gosched() // on a busy host they may be ready, and a timer goes ahead of them
		}
		c.mu.Lock()
	}
	b.sealed = true
}

func (c *committer) store(ctx context.Context, r Range, b *batch) error {
	key := r.key()
	msg := nats.NewMsg(resultPrefix + key)
	msg.Header.Set(indexHeader, string(b.indexes))
	msg.Data = packRows(b.rows)
	err := storeChunks(ctx, c.js, chunkPrefix+key+".", msg)
	if err == nil {
		_, err = c.js.PublishMsg(bounded(ctx), msg)
	}
	if err != nil {
		return fmt.Errorf("add to the results log: %w", err)
	}
	return nil
}
