// Package sandboxtest is the one conformance suite that every runtime passes.
package sandboxtest

import (
	"archive/tar"
	"bytes"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// Limits are small, so that tests meet them quickly.
var limits = tasks.Limits{CPUs: 1, Memory: 128 << 20, Disk: 256 << 20, Processes: 64}

// Run checks the named runtime against the contract of package sandbox.
func Run(t *testing.T, runtime string) {
	t.Run("Forks", func(t *testing.T) { runForks(t, runtime) })
	t.Run("Destroy", (&suite{runtime: runtime}).destroy)
	t.Run("CaptureClose", (&suite{runtime: runtime}).captureClose)
}

func runForks(t *testing.T, runtime string) {
	h := workertest.Host(t)
	chosen := workertest.Runtime(t, h, runtime)
	s := &suite{runtime: runtime, notes: chosen.Probe(t.Context()).Notes, pool: worker.NewSnapshotPool(chosen, &image.Store{Host: h})}
	t.Cleanup(func() { must(t, s.pool.Close()) })
	s.snapshot = s.acquire(t, s.environment())
	for _, test := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"Exec", s.exec},
		{"Streams", s.streams},
		{"Users", s.users},
		{"Terminal", s.terminal},
		{"WarmPython", s.warmPython},
		{"Background", s.background},
		{"TimeLimits", s.timeLimits},
		{"OutputLimit", s.outputLimit},
		{"MemoryLimit", s.memoryLimit},
		{"ProcessLimit", s.processLimit},
		{"DiskLimit", s.diskLimit},
		{"Rates", s.rates},
		{"KillEverything", s.killEverything},
		{"PutAndGet", s.putAndGet},
		{"Changes", s.changes},
		{"ImageFolders", s.imageFolders},
		{"HostileFiles", s.hostileFiles},
		{"Listen", s.listen},
		{"Identity", s.identity},
		{"Isolation", s.isolation},
		{"Shield", s.shield},
		{"CaptureMemory", s.captureMemory},
		{"CaptureFiles", s.captureFiles},
		{"CaptureServices", s.captureServices},
		{"CaptureProcess", s.captureProcess},
		{"CaptureEpoll", s.captureEpoll},
		{"CaptureLimits", s.captureLimits},
		{"Trace", s.trace},
		{"TraceCompletion", s.traceCompletion},
		{"TraceChangesNothing", s.traceChangesNothing},
		{"TraceDebugger", s.traceDebugger},
		{"TraceRules", s.programRules},
		{"TraceRulesAcrossCommands", s.rulesAcrossCommands},
		{"TraceHashing", s.hashingTakesTime},
		{"TraceCommands", s.traceCommands},
		{"Blame", s.blame},
		{"KernelFault", s.kernelFault},
		{"BadEnvironment", s.badEnvironment},
	} {
		t.Run(test.name, test.run)
	}
}

type suite struct {
	runtime  string
	notes    []string
	pool     *worker.SnapshotPool
	snapshot sandbox.Snapshot
}

func (s *suite) environment() tasks.Environment {
	return tasks.Environment{Limits: limits, Workdir: "/etc/apt", Env: map[string]string{"FROM_JOB": "job"}, Preload: []string{"uuid"}}
}

func (s *suite) acquire(t *testing.T, env tasks.Environment) sandbox.Snapshot {
	t.Helper()
	snapshot, release, err := s.pool.Acquire(t.Context(), env)
	must(t, err)
	t.Cleanup(release)
	return snapshot
}

// box is a fork that lasts for one test, which its helpers fail on any error.
type box struct {
	sandbox.Sandbox
	t *testing.T
}

func (s *suite) fork(t *testing.T) box { return forkOf(t, s.snapshot) }

func forkOf(t *testing.T, snapshot sandbox.Snapshot) box {
	t.Helper()
	return forkWith(t, snapshot, sandbox.ForkOptions{})
}

func forkWith(t *testing.T, snapshot sandbox.Snapshot, options sandbox.ForkOptions) box {
	t.Helper()
	fork, err := snapshot.Fork(t.Context(), options)
	must(t, err)
	t.Cleanup(func() { must(t, fork.Destroy()) })
	return box{fork, t}
}

type outcome struct {
	process.Exit
	stdout, stderr string
}

func shell(script string) process.Command { return process.Command{Argv: []string{"sh", "-c", script}} }

func python(code string) process.Command {
	return process.Command{Python: &process.Python{Args: []string{"-c", code}}}
}

func (b box) run(command process.Command) outcome {
	b.t.Helper()
	var stdout, stderr strings.Builder
	command.Stdout, command.Stderr = &stdout, &stderr
	if command.WallTime == 0 {
		command.WallTime = 2 * time.Minute // so that a hang fails
	}
	exit, err := b.Exec(b.t.Context(), command)
	must(b.t, err)
	return outcome{exit, stdout.String(), stderr.String()}
}

// output runs a command that must succeed.
func (b box) output(command process.Command) string {
	b.t.Helper()
	got := b.run(command)
	if got.Status != process.Exited || got.Code != 0 {
		b.t.Fatalf("%v: %+v", command.Argv, got)
	}
	return strings.TrimSpace(got.stdout)
}

func (b box) expect(command process.Command, want string) {
	b.t.Helper()
	equal(b.t, b.output(command), want)
}

func (b box) expectStatus(command process.Command, want process.Status) outcome {
	b.t.Helper()
	got := b.run(command)
	if got.Status != want {
		b.t.Fatalf("got %+v, stderr %.500q; want the status %s", got.Exit, got.stderr, want)
	}
	return got
}

// entry is a tar entry, and for a file its text.
type entry struct {
	tar.Header
	text string
}

func file(name, text string) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644}, text}
}

func tarOf(t *testing.T, entries ...entry) io.Reader {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, e := range entries {
		e.Size = int64(len(e.text))
		must(t, w.WriteHeader(&e.Header))
		_, err := io.WriteString(w, e.text)
		must(t, err)
	}
	must(t, w.Close())
	return &archive
}

// listing spells a tar as "name", "name=text" or "name->target", in order.
func listing(t *testing.T, archive io.Reader) string {
	t.Helper()
	var names []string
	for r := tar.NewReader(archive); ; {
		header, err := r.Next()
		if err == io.EOF {
			return strings.Join(names, " ")
		}
		must(t, err)
		text, err := io.ReadAll(r)
		must(t, err)
		if len(text) > 0 {
			header.Name += "=" + strings.TrimSpace(string(text))
		} else if header.Linkname != "" {
			header.Name += "->" + header.Linkname
		}
		names = append(names, header.Name)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got  %.2000v\nwant %.2000v", any(got), any(want))
	}
}
