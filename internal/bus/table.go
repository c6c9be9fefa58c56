package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// ErrConflict means that a table's entry is no longer as it was read.
var ErrConflict = errors.New("changed by someone else meanwhile")

var keyPattern = regexp.MustCompile(`^[\w-]{1,128}$`)

// Table holds small JSON values that all servers share. Unlike a JetStream bucket, it
// never reads from a replica that lags. Keys are letters, digits, '-' and '_'.
type Table[T any] struct {
	bus    *Bus
	prefix string
	// journal is nil unless the table is durable.
	journal *journal
}

// Revision says which write of an entry was read. That of a missing entry is 0.
type Revision = uint64

// NewTable returns the table of that name. A power cut may undo its latest writes.
func NewTable[T any](b *Bus, name string) Table[T] {
	return Table[T]{bus: b, prefix: statePrefix + name + "."}
}

// NewDurableTable returns a table whose values are in the bus's journal before Swap, Get or Each returns.
// Reads count too, since a caller who finds a change already made takes it for acknowledged.
// Its entries cannot be deleted.
func NewDurableTable[T any](b *Bus, name string) Table[T] {
	t := NewTable[T](b, name)
	t.journal = b.journal
	return t
}

// Get returns an entry. If there is none, the error wraps fs.ErrNotExist.
func (t Table[T]) Get(ctx context.Context, key string) (value T, revision Revision, err error) {
	if !keyPattern.MatchString(key) {
		return value, 0, fs.ErrNotExist
	}
	msg, err := t.bus.state.GetLastMsgForSubject(bounded(ctx), t.prefix+key)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return value, 0, fs.ErrNotExist
	} else if err == nil {
		err = json.Unmarshal(msg.Data, &value)
	}
	if err != nil {
		return value, 0, fmt.Errorf("read %s from NATS: %w", t.prefix+key, err)
	}
	return value, msg.Sequence, t.journal.keep(entryOf(msg))
}

// Swap writes an entry that is still at a revision, and otherwise fails with ErrConflict.
func (t Table[T]) Swap(ctx context.Context, key string, value T, old Revision) (Revision, error) {
	if !keyPattern.MatchString(key) {
		return 0, fmt.Errorf("%q cannot be a key", key)
	}
	data, err := json.Marshal(value)
	if err != nil {
		return 0, err
	}
	ack, err := t.bus.js.Publish(bounded(ctx), t.prefix+key, data, jetstream.WithExpectLastSequencePerSubject(old))
	if isConflict(err) {
		return 0, ErrConflict
	} else if err != nil {
		return 0, fmt.Errorf("write %s to NATS: %w", t.prefix+key, err)
	}
	return ack.Sequence, t.journal.keep(journalEntry{t.prefix + key, ack.Sequence, data})
}

// Update changes an entry that exists. change may be called again, and its error is returned as it is.
func (t Table[T]) Update(ctx context.Context, key string, change func(*T) error) (T, error) {
	for {
		value, revision, err := t.Get(ctx, key)
		if err == nil {
			err = change(&value)
		}
		if err == nil {
			_, err = t.Swap(ctx, key, value, revision)
		}
		if !errors.Is(err, ErrConflict) {
			return value, err
		}
	}
}

// Delete removes an entry, unseen by Watch.
func (t Table[T]) Delete(ctx context.Context, key string) error {
	if t.journal != nil {
		return fmt.Errorf("%s cannot be deleted, since the journal would restore it", t.prefix+key)
	}
	if !keyPattern.MatchString(key) {
		return nil
	}
	return purge(ctx, t.bus.state, t.prefix+key)
}

// Each visits every entry, the least recently written first.
func (t Table[T]) Each(ctx context.Context, visit func(key string, value T, revision Revision)) error {
	var unsynced []journalEntry
	err := each(ctx, t.bus.state, t.prefix+"*", 0, func(msg *jetstream.RawStreamMsg) error {
		if entry := entryOf(msg); t.journal.lacks(entry) {
			unsynced = append(unsynced, entry)
		}
		return t.pass(msg, visit)
	})
	if err != nil {
		return err
	}
	return t.journal.keep(unsynced...)
}

// Watch is Each, after which it visits later writes, from one goroutine, until ctx ends.
func (t Table[T]) Watch(ctx context.Context, visit func(key string, value T, revision Revision)) error {
	var last Revision
	err := t.Each(ctx, func(key string, value T, revision Revision) {
		last = revision
		visit(key, value, revision)
	})
	if err != nil {
		return err
	}
	return follow(ctx, t.bus.state, t.prefix+"*", last, func(msg *jetstream.RawStreamMsg) { _ = t.pass(msg, visit) })
}

func (t Table[T]) pass(msg *jetstream.RawStreamMsg, visit func(string, T, Revision)) error {
	var value T
	if err := json.Unmarshal(msg.Data, &value); err != nil {
		return fmt.Errorf("read %s from NATS: %w", msg.Subject, err)
	}
	visit(strings.TrimPrefix(msg.Subject, t.prefix), value, msg.Sequence)
	return nil
}
