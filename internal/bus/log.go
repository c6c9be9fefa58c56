package bus

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

const indexHeader = "Rollfarm-Index"

// Record is one entry of the results log, with the results of one or more rollouts.
// A rollout may have several; its first in the record with the lowest Sequence counts.
type Record struct {
	Sequence uint64
	// Indexes are the rollouts', and none if the record is damaged.
	Indexes []int64

	chunks string // the subject that holds all but the tail of a large result
	tail   []byte
}

func newRecord(r Range, msg *jetstream.RawStreamMsg) Record {
	record := Record{Sequence: msg.Sequence, tail: msg.Data}
	for word := range strings.FieldsSeq(msg.Header.Get(indexHeader)) {
		index, err := strconv.ParseInt(word, 10, 64)
		if err != nil {
			record.Indexes = nil
			break
		}
		record.Indexes = append(record.Indexes, index)
	}
	if id := msg.Header.Get(chunksHeader); id != "" {
		record.chunks = chunkPrefix + r.key() + "." + id
	}
	return record
}

// Spent is what Trim needs of some records, which is little. The zero value has none.
type Spent struct {
	last   uint64
	chunks []string
}

// Add takes in a record.
func (s *Spent) Add(record Record) {
	if s.last = max(s.last, record.Sequence); record.chunks != "" && !slices.Contains(s.chunks, record.chunks) {
		s.chunks = append(s.chunks, record.chunks)
	}
}

// Load returns a result for each of the record's Indexes, and roughly the bytes that they take up.
func (b *Bus) Load(ctx context.Context, record Record) ([]tasks.Result, int, error) {
	data, err := joinChunks(ctx, b.results, record.chunks, record.tail)
	if err != nil {
		return nil, 0, err
	}
	return unpackRows(data, len(record.Indexes))
}

// LoadAt returns the results of a range's record, by index. If that has been trimmed, the error wraps fs.ErrNotExist.
func (b *Bus) LoadAt(ctx context.Context, r Range, sequence uint64) (map[int64]tasks.Result, error) {
	msg, err := b.results.GetMsg(bounded(ctx), sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && msg.Subject != resultPrefix+r.key() {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, fmt.Errorf("read the results log: %w", err)
	}
	record := newRecord(r, msg)
	rows, _, err := b.Load(ctx, record)
	if err != nil {
		return nil, err
	}
	byIndex := map[int64]tasks.Result{}
	for i, index := range slices.Backward(record.Indexes) { // so that the first wins
		byIndex[index] = rows[i]
	}
	return byIndex, nil
}

// Notice signals when a result of the job is on its way into the log, until ctx ends. It may miss some.
func (b *Bus) Notice(ctx context.Context, job string) (<-chan struct{}, error) {
	news := make(chan struct{}, 1)
	subscription, err := b.conn.Subscribe(resultPrefix+job+".>", func(*nats.Msg) {
		select {
		case news <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return nil, fmt.Errorf("listen on NATS: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = subscription.Unsubscribe() })
	return news, nil
}

// Read visits the records that the range has now after a sequence, in order.
func (b *Bus) Read(ctx context.Context, r Range, after uint64, visit func(Record) error) error {
	return each(ctx, b.results, resultPrefix+r.key(), after, func(msg *jetstream.RawStreamMsg) error { return visit(newRecord(r, msg)) })
}

// Follow sends the range's records after a sequence in order, old and new, until ctx ends.
func (b *Bus) Follow(ctx context.Context, r Range, after uint64) (<-chan Record, error) {
	records := make(chan Record, 64)
	return records, follow(ctx, b.results, resultPrefix+r.key(), after, func(msg *jetstream.RawStreamMsg) {
		select {
		case records <- newRecord(r, msg):
		case <-ctx.Done():
		}
	})
}

// Logged lists the ranges that have records: a job's, or every job's if job is "*".
func (b *Bus) Logged(ctx context.Context, job string) ([]Range, error) {
	return b.ranges(ctx, resultsStream, resultPrefix, job)
}

func (b *Bus) ranges(ctx context.Context, stream, prefix, job string) ([]Range, error) {
	subjects, err := b.subjects(ctx, stream, prefix+job+".*.*")
	if err != nil {
		return nil, fmt.Errorf("inspect %s: %w", stream, err)
	}
	var ranges []Range
	for subject := range subjects {
		var r Range
		if _, err := fmt.Sscan(strings.ReplaceAll(strings.TrimPrefix(subject, prefix), ".", " "), &r.Job, &r.Generation, &r.First); err == nil {
			ranges = append(ranges, r)
		}
	}
	return ranges, nil
}

// Trim drops records, and all of the range's records before them.
func (b *Bus) Trim(ctx context.Context, r Range, records Spent) error {
	if records.last == 0 {
		return nil
	}
	if err := purge(ctx, b.results, resultPrefix+r.key(), jetstream.WithPurgeSequence(records.last+1)); err != nil {
		return err
	}
	var errs []error
	for _, subject := range records.chunks {
		errs = append(errs, purge(ctx, b.results, subject))
	}
	return errors.Join(errs...)
}

// Forget drops what is left of one generation of a job: its demands, late
// duplicates, and the chunks of writers that died.
func (b *Bus) Forget(ctx context.Context, job string, generation int64) error {
	all := fmt.Sprintf("%s.%d.>", job, generation)
	return errors.Join(purge(ctx, b.work, workPrefix+all), purge(ctx, b.results, resultPrefix+all), purge(ctx, b.results, chunkPrefix+all))
}
