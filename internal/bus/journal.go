package bus

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

// journal is a second copy of the durable tables, in a file that is synced before a write is acknowledged.
// JetStream can sync each write only for all of a server's streams, which would slow the results log. And it
// drops a damaged message in silence, which brings back the value before it.
//
// A nil journal keeps nothing. It is safe for concurrent use.
type journal struct {
	path string

	mu sync.Mutex
	// synced has each subject's highest sequence in the file.
	synced map[string]uint64
}

// journalEntry is a message of the state stream. Of those with one subject, the highest sequence counts.
type journalEntry struct {
	Subject  string          `json:"subject"`
	Sequence uint64          `json:"sequence"`
	Value    json.RawMessage `json:"value"`
}

func entryOf(msg *jetstream.RawStreamMsg) journalEntry {
	return journalEntry{msg.Subject, msg.Sequence, msg.Data}
}

// openJournal gives the state stream whatever the journal has and the stream has lost. It then writes the
// journal anew, which drops old values, mends damage, and takes up the restored messages' new sequences.
func (b *Bus) openJournal(ctx context.Context, path string, log *slog.Logger) (*journal, error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	entries, damaged := decodeJournal(data)
	if damaged > 0 {
		log.Warn("skipped damaged lines of the journal; if NATS lost those changes too, they are undone, "+
			"so check `rollfarm token list` and `rollfarm jobs`", "file", path, "lines", damaged)
	}
	j := &journal{path: path, synced: map[string]uint64{}}
	var restored []string
	for i, entry := range entries {
		var lost bool
		if entries[i], lost, err = b.restore(ctx, entry); err != nil {
			return nil, fmt.Errorf("restore %s: %w", entry.Subject, err)
		}
		if lost {
			restored = append(restored, strings.TrimPrefix(entry.Subject, statePrefix))
		}
		j.synced[entry.Subject] = entries[i].Sequence
	}
	if len(restored) > 0 {
		log.Warn("NATS had lost changes, to a power cut or a damaged file; they were restored from the journal",
			"count", len(restored), "latest", restored[max(0, len(restored)-10):])
	}
	if data, err = encodeJournal(entries); err != nil {
		return nil, err
	}
	return j, atomicfile.WriteBytes(path, 0o600, data)
}

// restore publishes an entry again if the stream has lost it, and returns what the stream then holds.
func (b *Bus) restore(ctx context.Context, entry journalEntry) (current journalEntry, lost bool, err error) {
	msg, err := b.state.GetLastMsgForSubject(bounded(ctx), entry.Subject)
	if err == nil && (msg.Sequence > entry.Sequence || bytes.Equal(msg.Data, entry.Value)) {
		return entryOf(msg), false, nil
	}
	if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
		return entry, false, err
	}
	ack, err := b.js.Publish(bounded(ctx), entry.Subject, entry.Value)
	if err != nil {
		return entry, false, err
	}
	entry.Sequence = ack.Sequence
	return entry, true, nil
}

// lacks reports whether the entry has yet to be synced.
func (j *journal) lacks(entry journalEntry) bool {
	if j == nil {
		return false
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	return entry.Sequence > j.synced[entry.Subject]
}

// keep returns once the entries are on disk.
func (j *journal) keep(entries ...journalEntry) error {
	if !slices.ContainsFunc(entries, j.lacks) {
		return nil
	}
	lines, err := encodeJournal(entries)
	if err == nil {
		// The newline ends whatever a failed write has left.
		err = appendAndSync(j.path, append([]byte{'\n'}, lines...))
	}
	if err != nil {
		return fmt.Errorf("write to the journal: %w", err)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, entry := range entries {
		j.synced[entry.Subject] = max(j.synced[entry.Subject], entry.Sequence)
	}
	return nil
}

func appendAndSync(path string, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Sync(), f.Close())
}

// encodeJournal gives each entry a line: a checksum, a space and JSON. The last stands twice,
// since what cuts the end off the stream's file may cut it off this one too.
func encodeJournal(entries []journalEntry) (lines []byte, err error) {
	for _, entry := range slices.Concat(entries, entries[max(0, len(entries)-1):]) {
		text, err := json.Marshal(entry)
		if err != nil {
			return nil, err
		}
		lines = fmt.Appendf(lines, "%s %s\n", checksum(text), text)
	}
	return lines, nil
}

// decodeJournal returns each subject's last entry, the oldest first, and counts the lines that it cannot read.
func decodeJournal(data []byte) (entries []journalEntry, damaged int) {
	last := map[string]journalEntry{}
	for line := range bytes.FieldsFuncSeq(data, func(r rune) bool { return r == '\n' }) {
		sum, text, _ := bytes.Cut(line, []byte(" "))
		var entry journalEntry
		if string(sum) != checksum(text) || json.Unmarshal(text, &entry) != nil {
			damaged++
		} else if entry.Sequence > last[entry.Subject].Sequence {
			last[entry.Subject] = entry
		}
	}
	bySequence := func(a, b journalEntry) int { return cmp.Compare(a.Sequence, b.Sequence) }
	return slices.SortedFunc(maps.Values(last), bySequence), damaged
}

func checksum(data []byte) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE(data)) }
