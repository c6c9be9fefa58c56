package bus

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	itemHeader = "Rollfarm-Item"

	rowsPerStrand = 128
	maxStrands    = 64
)

// Strands is the Call.Strands for so many items. NATS keeps each subject in memory for as long as it has
// a message, so rows share them. A subject takes one write at a time, so a large call gets several.
func Strands(items int) int { return min(1+items/rowsPerStrand, maxStrands) }

// CallRows is one call's part of the log. It is safe for concurrent use, also beside another server's.
type CallRows struct {
	js     jetstream.JetStream
	stream jetstream.Stream
	prefix string
	call   Call

	mu      sync.Mutex
	strands map[string]*strand
}

// strand is what is known of one subject. A write names the last row that its writer
// has seen there, so it fails if another server may have added the same item.
type strand struct {
	sync.Mutex
	subject string
	last    uint64
	// rows has each item's sequence.
	rows map[int]uint64
}

// Rows returns those of a call.
func (s *Scores) Rows(call Call) *CallRows {
	stream, prefix := s.place(call.Run)
	return &CallRows{js: s.js, stream: stream, prefix: prefix, call: call, strands: map[string]*strand{}}
}

func (r *CallRows) strandOf(index int) *strand {
	name := strconv.Itoa(index)
	if r.call.Strands > 0 {
		name = "s" + strconv.Itoa(index%r.call.Strands)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.strands[name] == nil {
		r.strands[name] = &strand{subject: r.prefix + r.call.ID + "." + name, rows: map[int]uint64{}}
	}
	return r.strands[name]
}

// Add returns an item's row once that is in the log: the given one, unless it had one before.
func (r *CallRows) Add(ctx context.Context, index int, row tasks.Result, step *int64) (tasks.Result, error) {
	data, size, err := encode(row)
	if err != nil {
		return row, err
	}
	s := r.strandOf(index)
	msg := nats.NewMsg(s.subject)
	msg.Data = data
	msg.Header.Set(itemHeader, strconv.Itoa(index))
	if msg.Header.Set(sizeHeader, strconv.Itoa(size)); step != nil {
		msg.Header.Set(stepHeader, strconv.FormatInt(*step, 10))
	}
	added := false
	if err = storeChunks(ctx, r.js, r.prefix, msg); err == nil {
		added, err = r.publish(ctx, s, index, msg)
	}
	if err != nil {
		return row, fmt.Errorf("add to the log of scores: %w", err)
	} else if !added {
		return r.Get(ctx, index)
	}
	return row, nil
}

func (r *CallRows) publish(ctx context.Context, s *strand, index int, msg *nats.Msg) (added bool, err error) {
	s.Lock()
	defer s.Unlock()
	for s.rows[index] == 0 {
		ack, err := r.js.PublishMsg(ctx, msg, jetstream.WithExpectLastSequencePerSubject(s.last))
		if err == nil {
			s.last, s.rows[index] = ack.Sequence, ack.Sequence
			return true, nil
		} else if !isConflict(err) {
			return false, err
		} else if err := r.catchUp(ctx, s, index); err != nil {
			return false, err
		}
	}
	return false, nil
}

// catchUp reads what others have added to the strand of the item at index.
func (r *CallRows) catchUp(ctx context.Context, s *strand, index int) error {
	newest, err := r.stream.GetLastMsgForSubject(ctx, s.subject)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && newest.Sequence < s.last {
		s.last = 0 // its rows have left the log
		clear(s.rows)
		return nil
	} else if err != nil || newest.Sequence == s.last {
		return err
	}
	return each(ctx, r.stream, s.subject, s.last, func(msg *jetstream.RawStreamMsg) (err error) {
		if r.call.Strands > 0 {
			index, err = strconv.Atoi(msg.Header.Get(itemHeader))
		}
		if err == nil {
			s.last, s.rows[index] = msg.Sequence, msg.Sequence
		}
		return err
	})
}

// Get returns an item's row. If it has none, the error wraps fs.ErrNotExist.
func (r *CallRows) Get(ctx context.Context, index int) (tasks.Result, error) {
	msg, err := r.find(ctx, index)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return tasks.Result{}, fmt.Errorf("read the log of scores: %w", err)
	}
	return Scored{r.stream, r.prefix, msg}.Load(ctx)
}

func (r *CallRows) find(ctx context.Context, index int) (*jetstream.RawStreamMsg, error) {
	s := r.strandOf(index)
	s.Lock()
	defer s.Unlock()
	if s.rows[index] == 0 {
		if err := r.catchUp(ctx, s, index); err != nil {
			return nil, err
		} else if s.rows[index] == 0 {
			return nil, fs.ErrNotExist
		}
	}
	msg, err := r.stream.GetMsg(ctx, s.rows[index])
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && msg.Subject != s.subject {
		delete(s.rows, index) // it has left the log, so the item may be added again
		return nil, fs.ErrNotExist
	}
	return msg, err
}
