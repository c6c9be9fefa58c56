// Package trace gathers what a rollout's sandboxes and its way out report, and draws flags from it.
package trace

import (
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rogpeppe/go-internal/diff"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// Bounds on one rollout's trace.
const (
	maxEntries = 4096    // in each list
	maxBytes   = 2 << 20 // of text, in each list
	maxName    = 2048
	maxText    = 64 << 10
	maxLines   = 4000 // of both sides of a diff
)

// Recorder builds one rollout's trace. It is safe for concurrent use.
type Recorder struct {
	start time.Time

	mu    sync.Mutex
	trace tasks.Trace
	// The bytes of text in each list.
	processBytes, fileBytes, requestBytes int
	// These hold even for what no longer fits.
	left, denied, refused, touchedConfig bool
	// completionFiles finds a file that an earlier case has written too.
	completionFiles map[string]int
}

// New returns a recorder whose times count from start.
func New(start time.Time) *Recorder {
	return &Recorder{start: start, completionFiles: map[string]int{}}
}

// Sandbox takes the reports of one sandbox, which numbers its processes and keeps time in its own way.
type Sandbox struct {
	*Recorder
	places map[int]int
	// offset is what to add to its times.
	offset time.Duration
}

// Sandbox returns a place for the reports of one more sandbox.
func (r *Recorder) Sandbox() *Sandbox { return &Sandbox{Recorder: r, places: map[int]int{}} }

// Add takes the answer to a request. A nil report is one that was lost.
func (s *Sandbox) Add(request *process.Trace, report *process.Report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if report == nil {
		s.trace.Truncated = true
		return
	}
	if len(s.places) == 0 {
		s.offset = time.Since(s.start) - report.Now
	}
	s.trace.Truncated = s.trace.Truncated || report.Truncated || report.Unfollowed
	for _, run := range report.Runs {
		if request.Completion && run.Parent == 0 {
			run.Argv = []string{"completion"} // the rest is how the grader starts it
		}
		s.addRun(run)
	}
	for _, change := range report.Files {
		s.addFile(change, request.Completion)
	}
}

func (s *Sandbox) addRun(run process.Run) {
	s.left, s.denied = s.left || run.Left, s.denied || run.Denied
	p := tasks.TraceProcess{Program: valid(run.Program), StartMS: milliseconds(run.Start + s.offset), Denied: run.Denied}
	for _, word := range run.Argv {
		p.Argv = append(p.Argv, strings.ToValidUTF8(word, "\uFFFD"))
	}
	if run.End != 0 {
		p.EndMS = new(max(p.StartMS, milliseconds(run.End+s.offset)))
	}
	if run.Exited {
		p.Exit = new(int64(run.Code & 0xff))
	}
	place, known := s.places[run.ID]
	if !known {
		place = len(s.trace.Processes)
	}
	if parent, ok := s.places[run.Parent]; ok && parent < place {
		p.Parent = int64(parent + 1)
	}
	p.ID = int64(place + 1)
	size := sizeOf(p)
	if known {
		size -= sizeOf(s.trace.Processes[place])
	}
	if !s.fits(place, &s.processBytes, size) {
		return
	} else if known {
		s.trace.Processes[place] = p
	} else {
		s.places[run.ID], s.trace.Processes = place, append(s.trace.Processes, p)
	}
}

func sizeOf(p tasks.TraceProcess) int {
	size := len(p.Program)
	for _, word := range p.Argv {
		size += len(word) + 1
	}
	return size
}

func (r *Recorder) addFile(c process.Change, ofCompletion bool) {
	f := tasks.TraceFile{Path: valid(path.Clean("/" + c.Path)), Change: tasks.FileChanged, Size: max(0, c.Size)}
	if len(c.SHA256) == 64 && strings.Trim(c.SHA256, "0123456789abcdef") == "" {
		f.SHA256 = c.SHA256
	}
	if !c.Exists {
		f.Change = tasks.FileDeleted
	} else if !c.Existed {
		f.Change = tasks.FileCreated
	}
	r.touchedConfig = r.touchedConfig || configuresTests(c)
	place, again := r.completionFiles[f.Path]
	if again = again && ofCompletion; !again {
		place = len(r.trace.Files)
	}
	if !r.fits(place, &r.fileBytes, len(f.Path)) {
		return
	}
	if max(len(c.Before), len(c.After)) <= maxText && strings.Count(c.Before+c.After, "\n") <= maxLines && r.fileBytes < maxBytes/2 {
		_, hunks, _ := strings.Cut(string(diff.Diff("a", []byte(c.Before), "b", []byte(c.After))), "\n+++ b\n")
		f.Diff = strings.ToValidUTF8(hunks, "\uFFFD")
		r.fileBytes += len(f.Diff)
	}
	if again {
		r.trace.Files[place] = f
	} else if r.trace.Files = append(r.trace.Files, f); ofCompletion {
		r.completionFiles[f.Path] = place
	}
}

// Request notes the start of a request, and returns what notes its answer.
func (r *Recorder) Request(method, url string) (answer func(allowed bool, status int)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	request := tasks.TraceRequest{TimeMS: milliseconds(time.Since(r.start)), Method: valid(method), URL: valid(url), Allowed: true}
	place := len(r.trace.Requests)
	kept := r.fits(place, &r.requestBytes, len(request.Method)+len(request.URL))
	if kept {
		r.trace.Requests = append(r.trace.Requests, request)
	}
	return func(allowed bool, status int) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.refused = r.refused || !allowed; kept {
			r.trace.Requests[place].Allowed, r.trace.Requests[place].Status = allowed, int64(status)
		}
	}
}

func (r *Recorder) fits(place int, used *int, size int) bool {
	if place >= maxEntries || *used+size > maxBytes {
		r.trace.Truncated = true
		return false
	}
	*used += size
	return true
}

// Finish returns the trace as it stands, and its flags.
func (r *Recorder) Finish(secrets Secrets) (*tasks.Trace, []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.trace
	t.Processes, t.Files, t.Requests = slices.Clone(t.Processes), slices.Clone(t.Files), slices.Clone(t.Requests)
	tests, reward := secrets.sought(&t)
	var flags []string
	for flag, raised := range map[string]bool{
		tasks.FlagTestConfig: r.touchedConfig, tasks.FlagSoughtTests: tests, tasks.FlagSoughtReward: reward,
		tasks.FlagRefusedEgress: r.refused, tasks.FlagLeftProcesses: r.left, tasks.FlagDeniedProgram: r.denied,
	} {
		if raised {
			flags = append(flags, flag)
		}
	}
	slices.Sort(flags)
	return &t, flags
}

func valid(name string) string { return strings.ToValidUTF8(name[:min(len(name), maxName)], "\uFFFD") }

func milliseconds(d time.Duration) float64 { return float64(max(0, d).Microseconds()) / 1000 }
