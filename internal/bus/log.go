package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// chunkSize fits NATS's default payload limit even as base64, which is how
	// the server returns a single message.
	chunkSize = 512 << 10

	indexHeader  = "Rollfarm-Index"
	chunksHeader = "Rollfarm-Chunks"
)

// Record is one entry of the results log. A rollout may have several; the one
// with the lowest Sequence counts.
type Record struct {
	Sequence uint64
	// Index is the rollout's, or -1 if the record is damaged.
	Index int64

	chunks string // the subject that holds all but the tail of a large result
	tail   []byte
}

func newRecord(r Range, msg *jetstream.RawStreamMsg) Record {
	index, err := strconv.ParseInt(msg.Header.Get(indexHeader), 10, 64)
	if err != nil {
		index = -1
	}
	record := Record{Sequence: msg.Sequence, Index: index, tail: msg.Data}
	if id := msg.Header.Get(chunksHeader); id != "" {
		record.chunks = chunkPrefix + r.key() + "." + id
	}
	return record
}

// Stub returns what Trim needs of a record, which is little.
func (r Record) Stub() Record {
	r.tail = nil
	return r
}

// committer adds to the results log, which is all that a worker may do with JetStream.
type committer struct{ js jetstream.JetStream }

func newCommitter(conn *nats.Conn) (committer, error) {
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(callTimeout))
	return committer{js}, err
}

// Commit returns once the result of the range's rollout at index is in the log. A large
// result goes in chunks, with its record last, so that no reader meets half of one.
func (c committer) Commit(ctx context.Context, r Range, index int64, result tasks.Result) error {
	data, err := encode(result)
	if err != nil {
		return err
	}
	msg := nats.NewMsg(resultPrefix + r.key())
	msg.Header.Set(indexHeader, strconv.FormatInt(index, 10))
	if len(data) > chunkSize {
		id := rand.Text()
		msg.Header.Set(chunksHeader, id)
		for ; len(data) > chunkSize && err == nil; data = data[chunkSize:] {
			// The id keeps a chunk that is sent twice from being stored twice.
			_, err = c.js.Publish(bounded(ctx), chunkPrefix+r.key()+"."+id, data[:chunkSize], jetstream.WithMsgID(id+strconv.Itoa(len(data))))
		}
	}
	if err == nil {
		msg.Data = data
		_, err = c.js.PublishMsg(bounded(ctx), msg)
	}
	if err != nil {
		return fmt.Errorf("add to the results log: %w", err)
	}
	return nil
}

// Load returns the record's result, and roughly the bytes that it takes up.
func (b *Bus) Load(ctx context.Context, record Record) (tasks.Result, int, error) {
	if record.chunks == "" {
		return decode(record.tail)
	}
	var data []byte
	err := each(ctx, b.results, record.chunks, 0, func(msg *jetstream.RawStreamMsg) error {
		data = append(data, msg.Data...)
		return nil
	})
	if err != nil {
		return tasks.Result{}, 0, err
	}
	return decode(append(data, record.tail...))
}

// LoadAt returns the result of a rollout's record. If that has been trimmed, the error wraps fs.ErrNotExist.
func (b *Bus) LoadAt(ctx context.Context, r Range, sequence uint64, index int64) (tasks.Result, error) {
	msg, err := b.results.GetMsg(bounded(ctx), sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && (msg.Subject != resultPrefix+r.key() || newRecord(r, msg).Index != index) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return tasks.Result{}, fmt.Errorf("read the results log: %w", err)
	}
	result, _, err := b.Load(ctx, newRecord(r, msg))
	return result, err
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
	records := make(chan Record, 16)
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
func (b *Bus) Trim(ctx context.Context, r Range, records iter.Seq[Record]) error {
	var last uint64
	var errs []error
	for record := range records {
		last = max(last, record.Sequence)
	}
	if last == 0 {
		return nil
	}
	if err := purge(ctx, b.results, resultPrefix+r.key(), jetstream.WithPurgeSequence(last+1)); err != nil {
		return err
	}
	for record := range records {
		if record.chunks != "" {
			errs = append(errs, purge(ctx, b.results, record.chunks))
		}
	}
	return errors.Join(errs...)
}

// Forget drops what is left of one generation of a job: its demands, late
// duplicates, and the chunks of writers that died.
func (b *Bus) Forget(ctx context.Context, job string, generation int64) error {
	all := fmt.Sprintf("%s.%d.>", job, generation)
	return errors.Join(purge(ctx, b.work, workPrefix+all), purge(ctx, b.results, resultPrefix+all), purge(ctx, b.results, chunkPrefix+all))
}
