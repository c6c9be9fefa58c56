package e2e

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// startHost adds a worker with one slot, and waits until the farm knows of it.
func startHost(f *farm, name string, env []string, args ...string) *daemon {
	f.t.Helper()
	d := f.startWorker(env, append([]string{"--name", name, "--concurrency", "1", "--runtime", needRuntime(f.t, workertest.RuntimeName())}, args...)...)
	d.awaitLog("working")
	await(f.t, "the farm to list "+name, func() bool { return strings.Contains(f.expect(0, "workers"), name) })
	return d
}

// commandJob has one rollout, which passes if the command ends well.
func commandJob(t *testing.T, command string) string {
	return writeJob(t, "tasks: [{id: t, score: {type: answer, expected: '42'}}]\nagent: {command: '"+command+" && echo 42'}\n")
}

// passedRows waits for a job whose every rollout must pass at its first attempt.
func passedRows(f *farm, id string) []tasks.Result {
	f.t.Helper()
	await(f.t, "the job to end", func() bool { return f.status(id).State == "finished" })
	rows := f.rows(id)
	for _, row := range rows {
		if row.Verdict != tasks.VerdictPassed || row.Attempt != 1 {
			f.t.Fatalf("got %+v", row)
		}
	}
	return rows
}

func TestHostsWithNoSharedDiskRunTheSameBytes(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	old := startHost(f, "seasoned", nil)
	passedRows(f, f.submit(commandJob(t, "true"))) // gives the farm the Debian image that the tests' home has
	fresh := startHost(f, "newcomer", []string{"ROLLFARM_HOME=" + t.TempDir()}, "--metrics", "127.0.0.1:0")

	id := f.submit(writeJob(t, `
environment: {setup: ["head -c 64 /dev/urandom > /random"]}
tasks: [{id: t, files: {big: {from: big}}, score: {type: script, run: "test $(wc -c < big) = 2600000"}}]
agent: {command: "sleep 0.2; cat /random big | sha256sum"}
rollouts: 8
`, "big", strings.Repeat(rand.Text(), 100_000)))
	rows := passedRows(f, id)
	if said := f.expect(0, "results", id); !strings.Contains(said, " seasoned") || !strings.Contains(said, " newcomer") {
		t.Errorf("the summary does not name both workers:\n%s", said)
	}
	workers := map[string]bool{}
	for _, row := range rows {
		if workers[row.Worker] = true; len(row.Completion) < 64 || row.Completion != rows[0].Completion || row.Snapshot != rows[0].Snapshot {
			t.Errorf("%s had %q in %s, and %s had %q in %s", row.Worker, row.Completion, row.Snapshot, rows[0].Worker, rows[0].Completion, rows[0].Snapshot)
		}
	}
	if builds := strings.Count(old.output()+fresh.output(), "building: setup"); len(rows) != 8 || len(workers) != 2 || builds > 1 || strings.Contains(fresh.output(), "building a Debian") {
		t.Errorf("%d rows came from %v, after %d runs of the setup", len(rows), workers, builds)
	}

	response, err := http.Get(fresh.awaitLog(`(http://\S+/metrics)`))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	metrics, _ := io.ReadAll(response.Body)
	for _, kind := range []string{"snapshot", "layer", "blob"} {
		if !regexp.MustCompile(`rollfarm_cache_misses_total{kind="` + kind + `"} [1-9]`).Match(metrics) {
			t.Errorf("the newcomer counts no miss of a %s", kind)
		}
	}
}

func TestHostsShareAHomeAndDrain(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	steady := startHost(f, "steady", nil, "--drain", "5m")
	passedRows(f, f.submit(commandJob(t, "true")))
	id := f.submit(commandJob(t, "sleep 6"))
	await(t, "the rollout to start", func() bool { return f.status(id).Running == 1 })
	steady.signal(syscall.SIGTERM)
	steady.awaitLog("draining")

	// Its successor clears up after the one that was killed, in the home that all three use.
	startHost(f, "killed", nil).kill()
	last := startHost(f, "successor", nil, "--drain", "5m")
	if rows := passedRows(f, id); rows[0].Worker != "steady" {
		t.Errorf("the rollout ended on %s", rows[0].Worker)
	}
	if <-steady.ended; steady.cmd.ProcessState.ExitCode() != 0 {
		t.Errorf("the drained worker gave %v", steady.cmd.ProcessState)
	}

	await(t, "the killed worker to be dropped", func() bool { return !strings.Contains(f.expect(0, "workers"), "killed") })
	id = f.submit(commandJob(t, "sleep 600"))
	await(t, "the rollout to start", func() bool { return f.status(id).Running == 1 })
	last.signal(syscall.SIGTERM)
	last.awaitLog("draining")
	last.stop() // the second signal, which fails the test unless it ends the worker
}

func TestHostsNeedAToken(t *testing.T) {
	t.Parallel()
	f := startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=" + rand.Text() + rand.Text()})
	var token struct{ ID, Token string }
	if err := json.Unmarshal([]byte(f.expect(0, "token", "create", "hosts", "--role", "worker", "--json")), &token); err != nil {
		t.Fatal(err)
	}
	revoked := startHost(f, "revoked", []string{"ROLLFARM_TOKEN=" + token.Token}, "--drain", "5m")
	id := f.submit(commandJob(t, "sleep 600"))
	await(t, "the rollout to start", func() bool { return f.status(id).Running == 1 })
	f.expect(0, "token", "revoke", token.ID)
	for _, d := range []*daemon{revoked, f.startWorker([]string{"ROLLFARM_TOKEN=wrong"})} {
		select {
		case <-d.ended:
		case <-time.After(time.Minute):
			t.Fatal("a worker goes on without a valid token")
		}
		if d.cmd.ProcessState.ExitCode() != 2 || !strings.Contains(d.output(), "needs a token with the role worker") {
			t.Errorf("got %v:\n%s", d.cmd.ProcessState, d.output())
		}
	}
}
