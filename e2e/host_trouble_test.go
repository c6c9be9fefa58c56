package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// homeToDelete is a ROLLFARM_HOME that has the default image, so that none need be built.
func homeToDelete(t *testing.T) string {
	root, err := (&image.Store{Host: workertest.Host(t)}).Open(t.Context(), tasks.Image{})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = root.Close() }()
	home := filepath.Join(t.TempDir(), "home")
	command := exec.Command("sh", "-c", `mkdir -p "$1/cache" && cp -a "$2" "$1/cache"`, "sh", home, root.CacheDir())
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return home
}

// gate is an endpoint that keeps agents waiting until open is closed.
type gate struct {
	*httptest.Server
	arrivals atomic.Int32
	open     chan struct{}
}

const passGate = `import os, urllib.request as r; r.urlopen(os.environ["ROLLFARM_ENDPOINT_GATE"])`

func newGate(t *testing.T) *gate {
	g := &gate{open: make(chan struct{})}
	g.Server = serve(t, func(_ http.ResponseWriter, r *http.Request) {
		g.arrivals.Add(1)
		select {
		case <-g.open:
		case <-r.Context().Done():
		}
	})
	return g
}

func (g *gate) awaitArrivals(t *testing.T, n int32) {
	await(t, "the agents", func() bool { return g.arrivals.Load() >= n })
}

func TestAWorkerBuildsItsDeletedCacheAgain(t *testing.T) {
	// Each agent waits until its files are gone, and then needs a program that it has yet to load.
	gate := newGate(t)
	job := writeJob(t, `
agent:
  command: python3 -c '`+passGate+`'; expr 6 \* 7
  endpoints: {gate: `+gate.URL+`}
rollouts: 2
tasks: [{id: t, prompt: p, metadata: {expected: 1}, score: {type: answer, expected: "42"}}]`)
	home := homeToDelete(t)
	f := startLiveFarm(t, workertest.RuntimeName(), []string{"ROLLFARM_HOME=" + home}, "--allow-private",
		gate.Listener.Addr().String())
	health := func() string {
		response, body := f.visitor(t).try("GET /healthz", nil)
		return fmt.Sprint(response.StatusCode, " ", string(body))
	}
	finish := func(id string) {
		t.Helper()
		await(t, "the job", func() bool { return f.status(id).State == "finished" })
		wantEachOnce(t, f.rows(id), 2)
	}

	id := f.submit(job)
	gate.awaitArrivals(t, 2)
	if err := os.RemoveAll(home); err != nil {
		t.Fatal(err)
	}
	close(gate.open)
	finish(id)

	cache := filepath.Join(home, "cache")
	if err := os.RemoveAll(cache); err != nil || os.WriteFile(cache, nil, 0o600) != nil {
		t.Fatal(err)
	}
	if got := health(); !strings.HasPrefix(got, "503") || !strings.Contains(got, "the cache cannot be written") {
		t.Fatalf("with a file in the cache's place, /healthz says %s", got)
	}
	id = f.submit(job)
	f.awaitLog("taking no work")
	if err := os.Remove(cache); err != nil {
		t.Fatal(err)
	}
	if finish(id); !strings.HasPrefix(health(), "200") {
		t.Errorf("once it is mended, /healthz says %s", health())
	}
}

func TestARunOutlivesItsDeletedBlobs(t *testing.T) {
	t.Parallel()
	for name, deleteJob := range map[string]bool{"they are stored again": false, "the job has gone too": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			gate, home, out := newGate(t), homeToDelete(t), filepath.Join(t.TempDir(), "out")
			job := writeJob(t, `
agent:
  command: python3 -c '`+passGate+`'; wc -c < data
  endpoints: {gate: `+gate.URL+`}
rollouts: 3
tasks: [{files: {data: {from: data}}, score: {type: answer, expected: "300000"}}]`,
				"data", strings.Repeat("a", 300_000))
			cmd, output := rollfarm(t, "run", job, "--out", out, "--concurrency", "1",
				"--runtime", needRuntime(t, workertest.RuntimeName()))
			cmd.Env = append(cmd.Env, "ROLLFARM_HOME="+home)
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			gate.awaitArrivals(t, 1)
			if shellIn(t, home, "rm -r blobs"); deleteJob {
				shellIn(t, filepath.Dir(job), "rm data")
			}
			close(gate.open)
			err := cmd.Wait()
			if !deleteJob && err != nil || deleteJob && !strings.Contains(output.String(), "to resume") {
				t.Fatalf("%v\n%s", err, output)
			}
			for _, row := range readRows(t, out) {
				if row.Reward == nil || *row.Reward != 1 {
					t.Errorf("rollout %s did not pass: %s", row.RolloutID, row.Error)
				}
			}
		})
	}
}

// A long answer waits on the worker's disk, and this scorer needs no snapshot, whose use would mend the home.
func TestAWorkerScoresALongCompletionOnceItsHomeIsDeleted(t *testing.T) {
	t.Parallel()
	home := filepath.Join(t.TempDir(), "home")
	f := startLiveFarm(t, workertest.RuntimeName(), []string{"ROLLFARM_HOME=" + home})
	if err := os.RemoveAll(home); err != nil {
		t.Fatal(err)
	}
	item := object{"task": object{"expected": 4}, "completion": strings.Repeat("so ", 100_000) + "4"}
	f.wantCall(200, `"reward":1`, "POST", "/v1/score", object{"items": []object{item}})
}

func TestRolloutsThatOutgrowTheHostAreRunAgain(t *testing.T) {
	h := workertest.Host(t)
	if needRuntime(t, "namespace"); !h.Cgroups().Legacy("memory") {
		t.Skip("only under cgroup v1 do a run's sandboxes lie below its own cgroup")
	}
	small, err := h.Cgroups().NewGroup(host.GroupLimits{Memory: 1500 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = small.Remove() }()
	// They stay small until all have been let in, and then need 2 GB between them.
	const rollouts = 6
	gate := newGate(t)
	job := writeJob(t, fmt.Sprintf(`
environment: {limits: {memory: 400MiB}}
agent: {command: 'test $ROLLFARM_SAMPLE = 0 || python3 grow.py; echo $?', endpoints: {gate: %s}}
rollouts: %d
tasks: [{id: t, prompt: p, files: {grow.py: {from: grow.py}}, score: {type: answer, expected: "0"}}]
`, gate.URL, 1+rollouts), "grow.py", passGate+`
import time
held = []
for _ in range(33):
    held.append(b"x" * (10 << 20))
    time.sleep(0.02)
time.sleep(2)
`)
	out := filepath.Join(t.TempDir(), "out")
	run, output := rollfarm(t, "run", job, "--out", out, "--runtime", "namespace", "--concurrency", "6")
	enter := `echo $$ > "$0/cgroup.procs" && exec "$@"`
	run.Path, run.Args = "/bin/sh", slices.Concat([]string{"sh", "-c", enter, filepath.Dir(small.MemoryEvents)},
		run.Args)
	if err := run.Start(); err != nil {
		t.Fatal(err)
	}
	gate.awaitArrivals(t, rollouts)
	close(gate.open)
	if err := run.Wait(); err != nil || strings.Contains(output.String(), "ran out of memory") {
		t.Errorf("%v: %s", err, output)
	}
	var again []int64
	rows := readRows(t, out)
	for _, row := range rows {
		if expectRow(t, row, "scored passed", ""); row.Attempt > 1 {
			again = append(again, row.Sample)
		}
	}
	t.Logf("run again: %v; the peak was %d MiB", again, small.Peak()>>20)
	if len(rows) != 1+rollouts || len(again) == 0 || len(again) == rollouts {
		t.Errorf("of %d rollouts, %v ran again:\n%s", len(rows), again, output)
	}
}
