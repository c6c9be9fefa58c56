package process

import (
	"slices"
	"strings"
	"time"
)

// Bounds on what a tracer records of one sandbox.
const (
	MaxRuns      = 4096
	MaxArgv      = 4 << 10
	maxArgvTotal = 1 << 20
)

// Ledger numbers the Runs of one sandbox and keeps them within bounds, whichever tracer sees them.
type Ledger struct {
	Truncated            bool
	runs, refunded, text int
}

// Entry is a Run that a tracer may learn more of.
type Entry struct {
	Run
	// Over says that no more will be seen of it.
	Over     bool
	reported bool
}

// Add returns nil past the bounds.
func (l *Ledger) Add(parent int, argv []string, program string, start time.Duration) *Entry {
	if l.runs-l.refunded >= MaxRuns {
		l.Truncated = true
		return nil
	}
	l.runs++
	e := &Entry{Run: Run{ID: l.runs, Parent: parent, Start: start}}
	l.Name(e, argv, program)
	return e
}

// Refund makes up for a nameless entry that will never be reported.
func (l *Ledger) Refund() { l.refunded++ }

// Name says what an entry runs.
func (l *Ledger) Name(e *Entry, argv []string, program string) {
	l.text -= e.size()
	e.Argv, e.Program, e.reported = argv, program, false
	if l.text+e.size() > maxArgvTotal {
		e.Argv, e.Program, l.Truncated = nil, strings.Clone(program[:min(len(program), 128)]), true
	}
	l.text += e.size()
}

// SplitArgv takes up to MaxArgv bytes of a command line as the kernel keeps it.
func (l *Ledger) SplitArgv(line []byte) []string {
	l.Truncated = l.Truncated || len(line) >= MaxArgv
	return strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
}

func (e *Entry) size() int {
	size := len(e.Program)
	for _, word := range e.Argv {
		size += len(word) + 1
	}
	return size
}

// Finish notes that its process has gone on to another program.
func (e *Entry) Finish(at time.Duration) { e.End, e.Over, e.reported = at, true, false }

// Exit notes the end of its process.
func (e *Entry) Exit(code int, at time.Duration) {
	e.Exited, e.Code = true, code
	e.Finish(at)
}

// Leave notes that it has outlived its command.
func (e *Entry) Leave() { e.Left, e.reported = true, false }

// AddNews adds those of entries that have changed since they were last in a report.
func (r *Report) AddNews(entries []*Entry) {
	for _, e := range entries {
		if !e.reported {
			r.Runs, e.reported = append(r.Runs, e.Run), true
		}
	}
	slices.SortFunc(r.Runs, func(a, b Run) int { return a.ID - b.ID })
}
