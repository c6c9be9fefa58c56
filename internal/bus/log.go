package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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

func newRecord(r Range, sequence uint64, header nats.Header, data []byte) Record {
	index, err := strconv.ParseInt(header.Get(indexHeader), 10, 64)
	if err != nil {
		index = -1
	}
	record := Record{Sequence: sequence, Index: index, tail: data}
	if id := header.Get(chunksHeader); id != "" {
		record.chunks = r.subject(chunkPrefix) + "." + id
	}
	return record
}

// Commit returns once result is in the log. A large result goes in chunks,
// with its record last, so that no reader meets half of one.
func (b *Bus) Commit(ctx context.Context, w Work, result tasks.Result) error {
	data, err := encode(result)
	if err != nil {
		return err
	}
	msg := nats.NewMsg(w.Range.subject(resultPrefix))
	msg.Header.Set(indexHeader, strconv.FormatInt(w.Index, 10))
	if len(data) > chunkSize {
		id := rand.Text()
		msg.Header.Set(chunksHeader, id)
		for ; len(data) > chunkSize && err == nil; data = data[chunkSize:] {
			_, err = b.js.Publish(ctx, w.Range.subject(chunkPrefix)+"."+id, data[:chunkSize])
		}
	}
	if err == nil {
		msg.Data = data
		_, err = b.js.PublishMsg(ctx, msg)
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
	err := b.each(ctx, record.chunks, func(msg *jetstream.RawStreamMsg) error {
		data = append(data, msg.Data...)
		return nil
	})
	if err != nil {
		return tasks.Result{}, 0, err
	}
	return decode(append(data, record.tail...))
}

// Read visits the records that the range has now, in order.
func (b *Bus) Read(ctx context.Context, r Range, visit func(Record) error) error {
	return b.each(ctx, r.subject(resultPrefix), func(msg *jetstream.RawStreamMsg) error {
		return visit(newRecord(r, msg.Sequence, msg.Header, msg.Data))
	})
}

func (b *Bus) each(ctx context.Context, subject string, visit func(*jetstream.RawStreamMsg) error) error {
	for next := uint64(1); ; {
		msg, err := b.results.GetMsg(ctx, next, jetstream.WithGetMsgSubject(subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read the results log: %w", err)
		}
		if err := visit(msg); err != nil {
			return err
		}
		next = msg.Sequence + 1
	}
}

// Follow sends the range's records in order, old and new, until ctx ends.
func (b *Bus) Follow(ctx context.Context, r Range) (<-chan Record, error) {
	consumer, err := b.results.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{
		FilterSubjects: []string{r.subject(resultPrefix)},
	})
	if err != nil {
		return nil, fmt.Errorf("follow the results log: %w", err)
	}
	records := make(chan Record, 16)
	following, err := consumer.Consume(func(msg jetstream.Msg) {
		if meta, err := msg.Metadata(); err == nil {
			select {
			case records <- newRecord(r, meta.Sequence.Stream, msg.Headers(), msg.Data()):
			case <-ctx.Done():
			}
		}
	}, jetstream.PullMaxBytes(8*chunkSize))
	if err != nil {
		return nil, fmt.Errorf("follow the results log: %w", err)
	}
	context.AfterFunc(ctx, following.Stop)
	return records, nil
}

// Logged lists the job's ranges that have records.
func (b *Bus) Logged(ctx context.Context, job string) ([]Range, error) {
	prefix := resultPrefix + job + "."
	counts, err := b.count(ctx, resultsStream, prefix+"*")
	if err != nil {
		return nil, fmt.Errorf("inspect the results log: %w", err)
	}
	var ranges []Range
	for subject := range counts {
		if first, err := strconv.ParseInt(strings.TrimPrefix(subject, prefix), 10, 64); err == nil {
			ranges = append(ranges, Range{Job: job, First: first})
		}
	}
	return ranges, nil
}

// Trim drops records, and all of the range's records before them.
func (b *Bus) Trim(ctx context.Context, r Range, records []Record) error {
	var last uint64
	for _, record := range records {
		last = max(last, record.Sequence)
		if record.chunks != "" {
			if err := b.purge(ctx, record.chunks); err != nil {
				return err
			}
		}
	}
	if last == 0 {
		return nil
	}
	return b.purge(ctx, r.subject(resultPrefix), jetstream.WithPurgeSequence(last+1))
}

// Forget drops what is left of a job in the log: late duplicates, and the
// chunks of writers that died.
func (b *Bus) Forget(ctx context.Context, job string) error {
	return errors.Join(b.purge(ctx, resultPrefix+job+".>"), b.purge(ctx, chunkPrefix+job+".>"))
}

func (b *Bus) purge(ctx context.Context, subject string, options ...jetstream.StreamPurgeOpt) error {
	if err := b.results.Purge(ctx, append(options, jetstream.WithPurgeSubject(subject))...); err != nil {
		return fmt.Errorf("trim the results log: %w", err)
	}
	return nil
}
