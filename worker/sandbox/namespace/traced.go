package namespace

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/kerneltrace"
)

// shared serves every Runtime, for as long as this program runs.
var shared struct {
	opened sync.Once
	tracer *kerneltrace.Tracer
}

// openTracer keeps the offsets until the host restarts, since reading the kernel's types is most of its time.
func openTracer(kept *cache.Cache) *kerneltrace.Tracer {
	key, known := "offsets-"+cache.Digest(sysctl("kernel.random.boot_id"), host.Class()), kerneltrace.Offsets{}
	_ = json.Unmarshal(kept.Recall(key), &known)
	tracer, err := kerneltrace.Open(known)
	if note, _ := json.Marshal(known); err == nil {
		kept.Remember(context.Background(), key, note)
	}
	return tracer
}

// kernelTracer returns nil where guests must trace with ptrace.
func (r *Runtime) kernelTracer() *kerneltrace.Tracer {
	if r.host.Cgroups().Unified == "" {
		return nil
	}
	shared.opened.Do(func() { shared.tracer = openTracer(r.host.Cache) })
	return shared.tracer
}

// traced is what the kernel's tracer knows of one sandbox.
type traced struct {
	runtime *Runtime

	mu        sync.Mutex
	following *kerneltrace.Following
	commands  int
	closed    bool
	// shift turns the kernel's times into the guest's.
	shift time.Duration
}

// Follow implements remote.Follower. A command that it cannot follow is left to the guest.
func (m *machine) Follow(request *wire.Exec) func(*process.Report) *process.Report {
	command := m.traced.begin(m.group.Unified, request)
	return func(report *process.Report) *process.Report {
		if command != nil {
			var outside process.Outside
			if report != nil {
				outside = report.Outside
			}
			var argv []string
			if request.Python != nil && outside.Python != "" && !request.Trace.Completion {
				argv = slices.Concat([]string{"python3"}, request.Python.Args)
			}
			command.End(argv, outside.Python, outside.Ended)
		}
		return m.traced.merge(report)
	}
}

// begin makes the command's cgroup, so that it is followed before anything is in it.
func (t *traced) begin(parent string, request *wire.Exec) *kerneltrace.Command {
	// Rules must stop a program before it runs, and a request for files runs nothing.
	if request.Trace.HasRules() || request.Python == nil && len(request.Argv) == 0 {
		return nil
	}
	tracer := t.runtime.kernelTracer()
	t.mu.Lock()
	defer t.mu.Unlock()
	if tracer == nil || t.closed {
		return nil
	} else if t.following == nil {
		t.following = tracer.Follow()
	}
	t.commands++
	name := "traced-" + strconv.Itoa(t.commands)
	dir := filepath.Join(parent, name)
	var stat unix.Stat_t
	if errors.Join(os.Mkdir(dir, 0o755), t.runtime.delegate(dir, ""), t.runtime.delegate(dir, "cgroup.procs"), t.runtime.delegate(dir, "cgroup.kill"), unix.Stat(dir, &stat)) != nil {
		return nil
	}
	command, err := t.following.Command(stat.Ino, request.Trace.FirstChild)
	if err == nil {
		request.Cgroup = name
	}
	return command
}

// merge adds the kernel's processes to a guest's report, which may be nil.
func (t *traced) merge(report *process.Report) *process.Report {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.following == nil {
		return report
	}
	seen := t.following.Report()
	if report == nil {
		report = &process.Report{Now: seen.Now + t.shift, Truncated: true}
	} else if t.shift == 0 {
		t.shift = report.Now - seen.Now
	}
	const firstID = process.MaxRuns // after any of the guest's own
	for _, run := range seen.Runs {
		if run.ID, run.Start = run.ID+firstID, run.Start+t.shift; run.Parent != 0 {
			run.Parent += firstID
		}
		if run.End != 0 {
			run.End += t.shift
		}
		report.Runs = append(report.Runs, run)
	}
	report.Truncated = report.Truncated || seen.Truncated
	return report
}

func (t *traced) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed = true; t.following != nil {
		t.following.Close()
	}
}
