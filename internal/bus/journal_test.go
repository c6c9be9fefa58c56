package bus

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

// disk is the files of a server with a journal, and what that server has acknowledged.
type disk struct {
	t      *testing.T
	dir    string
	log    bytes.Buffer
	values map[string]int
}

func newDisk(t *testing.T) *disk { return &disk{t: t, dir: t.TempDir(), values: map[string]int{}} }

func (d *disk) journal() string { return filepath.Join(d.dir, "journal") }
func (d *disk) stream() string  { return filepath.Join(d.dir, "jetstream/$G/streams", stateStream) }

func (d *disk) must(errs ...error) {
	d.t.Helper()
	if err := errors.Join(errs...); err != nil {
		d.t.Fatal(err)
	}
}

// serve starts the server, checks that it has every acknowledged value, calls use and stops it.
func (d *disk) serve(journal string, use func(Table[int])) {
	d.t.Helper()
	_ = os.Remove(d.stream() + "/msgs/index.db") // as embedded.StartNATS does
	s, err := server.NewServer(&server.Options{DontListen: true, NoSigs: true, JetStream: true, StoreDir: d.dir})
	d.must(err)
	s.Start()
	defer func() {
		_ = s.ShutdownJetStream()
		s.Shutdown()
		s.WaitForShutdown()
	}()
	conn, err := nats.Connect("", nats.InProcessServer(s), nats.Timeout(time.Minute))
	d.must(err)
	defer conn.Close()
	b, err := Open(d.t.Context(), conn, Config{Journal: journal, Log: slog.New(slog.NewTextHandler(&d.log, nil))})
	d.must(err)
	table, found := NewDurableTable[int](b, "numbers"), map[string]int{}
	d.must(table.Each(d.t.Context(), func(key string, value int, _ Revision) { found[key] = value }))
	if !reflect.DeepEqual(found, d.values) {
		d.t.Fatalf("the table has %v, want %v", found, d.values)
	}
	if use != nil {
		use(table)
	}
}

func (d *disk) set(table Table[int], key string, value int) {
	d.t.Helper()
	_, revision, _ := table.Get(d.t.Context(), key)
	_, err := table.Swap(d.t.Context(), key, value, revision)
	d.must(err)
	d.values[key] = value
}

func TestADurableTableOutlastsDamageToEitherCopy(t *testing.T) {
	d, random := newDisk(t), rand.New(rand.NewPCG(1, 2))
	harms := map[string]func([]byte) []byte{
		"cut by 20 bytes": func(data []byte) []byte { return data[:max(0, len(data)-20)] },
		"cut anywhere":    func(data []byte) []byte { return data[:random.IntN(len(data))] },
		"emptied":         func([]byte) []byte { return nil },
		"ends in zeros":   func(data []byte) []byte { clear(data[random.IntN(len(data)):]); return data },
		"a bit flipped":   func(data []byte) []byte { data[random.IntN(len(data))] ^= 1 << random.IntN(8); return data },
	}
	order := []string{"cut by 20 bytes", "cut anywhere", "emptied", "ends in zeros", "a bit flipped"}
	files := []string{d.stream() + "/msgs/*.blk", d.journal(), d.stream() + "/meta.inf"}
	for round := range 45 {
		d.serve(d.journal(), func(table Table[int]) {
			for i := range 1 + random.IntN(5) {
				d.set(table, fmt.Sprint("key", random.IntN(8)), 10*round+i)
			}
		})
		paths, _ := filepath.Glob(files[round%len(files)])
		for _, path := range paths {
			if data, _ := os.ReadFile(path); len(data) > 0 {
				harm := order[round%len(order)]
				t.Logf("%s: %s", path, harm)
				d.must(os.WriteFile(path, harms[harm](data), 0o600))
			}
		}
	}
	d.must(os.RemoveAll(d.stream()))
	d.serve(d.journal(), nil)
	for _, warning := range []string{"restored from the journal", "damaged lines"} {
		if !strings.Contains(d.log.String(), warning) {
			t.Errorf("the log lacks %q:\n%s", warning, &d.log)
		}
	}
}

func TestADurableTableOutlastsTheSameCutToBothCopies(t *testing.T) {
	d := newDisk(t)
	d.serve(d.journal(), func(table Table[int]) {
		d.set(table, "key", 1)
		d.set(table, "key", 2)
	})
	paths, _ := filepath.Glob(d.stream() + "/msgs/*.blk")
	for _, path := range append(paths, d.journal()) {
		data, err := os.ReadFile(path)
		d.must(errors.Join(err, os.WriteFile(path, data[:len(data)-20], 0o600)))
	}
	d.serve(d.journal(), nil)
}

func TestTheJournalTakesInWhatWasWrittenWithoutIt(t *testing.T) {
	d := newDisk(t)
	d.serve(d.journal(), func(table Table[int]) { d.set(table, "changed", 1) })
	d.serve("", func(table Table[int]) { d.set(table, "changed", 2); d.set(table, "added", 3) })
	if d.serve(d.journal(), nil); d.log.Len() > 0 {
		t.Errorf("nothing was lost, yet: %s", &d.log)
	}
	d.must(os.RemoveAll(d.stream()))
	d.serve(d.journal(), nil)
}

// A caller who tries again finds the change made, and takes that for an acknowledgement.
func TestAValueIsNotShownBeforeItIsInTheJournal(t *testing.T) {
	d := newDisk(t)
	d.serve(d.journal(), func(table Table[int]) {
		d.must(os.Remove(d.journal()), os.Mkdir(d.journal(), 0o700))
		_, errWrite := table.Swap(t.Context(), "key", 1, 0)
		if _, _, errRead := table.Get(t.Context(), "key"); errWrite == nil || errRead == nil {
			t.Errorf("with no journal to write to, the write gave %v and the read %v", errWrite, errRead)
		}
		d.must(os.Remove(d.journal()))
		value, _, err := table.Get(t.Context(), "key")
		d.must(err)
		d.values["key"] = value
	})
	d.must(os.RemoveAll(d.stream()))
	d.serve(d.journal(), nil)
}

func FuzzJournalKeepsALineWhateverPrecedesIt(f *testing.F) {
	entry := journalEntry{statePrefix + "numbers.key", 1 << 63, []byte(`{"a":"b c"}`)}
	line, _ := encodeJournal([]journalEntry{entry})
	f.Add(line[:len(line)/2])
	f.Add([]byte("\x00\x00\n 00000000 \n\xff"))
	f.Fuzz(func(t *testing.T, before []byte) {
		entries, _ := decodeJournal(fmt.Appendf(nil, "%s\n%s", before, line))
		if len(entries) == 0 || !reflect.DeepEqual(entries[len(entries)-1], entry) {
			t.Errorf("it gave %+v", entries)
		}
	})
}
