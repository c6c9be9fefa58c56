package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

var liveAdmin = []string{"ROLLFARM_ADMIN_TOKEN=the-admin-of-the-live-tests"}

func (f *farm) newVisitor(user string, args ...string) visitor {
	return visitor{f.t, f.url, f.expect(0, append([]string{"token", "create", user}, args...)...)}
}

func TestLiveSandboxesHaveOwnersAndBounds(t *testing.T) {
	t.Parallel()
	f := startLiveFarm(t, workertest.RuntimeName(), liveAdmin, "--sandboxes", "5", "--snapshot-space", "1MiB", "--rate", "5")
	ann, bob, viewer := f.newVisitor("ann", "--quota", "3"), f.newVisitor("bob"), f.newVisitor("vic", "--role", "viewer")
	b := ann.create(nil)
	for range 50 { // twice what the rate would allow
		b.sh("true")
	}
	for _, route := range []string{"GET", "DELETE", "POST /exec", "POST /fork", "POST /snapshot", "POST /score", "GET /file?path=x"} {
		bob.refused(b.route(route), nil, 404, "sandbox_not_found")
		if route != "GET" {
			viewer.refused(b.route(route), nil, 403, "")
		}
	}
	for who, want := range map[visitor]int{ann: 1, bob: 0, viewer: 1} {
		if got := answerOf[livewire.SandboxList](who, "GET /v1/sandboxes", nil); len(got.Sandboxes) != want {
			t.Errorf("%+v", got)
		}
	}
	if b.Carries == livewire.CarriesFiles { // memory would not fit
		saved := b.snapshot(nil)
		bob.refused("POST /v1/sandboxes", object{"snapshot": saved}, 404, "snapshot_not_found")
		bob.refused("DELETE /v1/snapshots/"+saved, nil, 404, "snapshot_not_found")
	}
	b.sh("head -c 2M /dev/urandom > large")
	ann.refused(b.route("POST /fork"), object{"count": 2}, 413, "too_large")
	ann.refused(b.route("POST /fork"), object{"count": 3}, 429, "quota")

	var made atomic.Int32
	var creating sync.WaitGroup
	for range 8 {
		creating.Go(func() {
			if response, _ := ann.try("POST /v1/sandboxes", nil); response.StatusCode == 201 {
				made.Add(1)
			}
		})
	}
	if creating.Wait(); made.Load() != 2 {
		t.Errorf("%d were made where the quota had room for 2", made.Load())
	}
	b.destroy()
	ann.create(nil)
	first := bob.create(nil)
	bob.refused(first.route("POST /fork"), object{"count": 2}, 503, "no_room")
	bob.create(nil)
	bob.refused("POST /v1/sandboxes", nil, 503, "no_room")

	audit, _ := os.ReadFile(filepath.Join(f.state, "audit.jsonl"))
	done := map[string]bool{}
	for line := range strings.Lines(string(audit)) {
		if _, action, _ := strings.Cut(line, `"action":"`); strings.Contains(line, b.ID) && strings.Contains(line, `"done"`) {
			done[action[:strings.IndexByte(action, '"')]] = true
		}
	}
	if len(done) != 2 || !done["POST /v1/sandboxes"] || !done["DELETE /v1/sandboxes/{id}"] {
		t.Errorf("the audit log has %v", done)
	}
	if metrics := string(viewer.do("GET /metrics", nil)); !strings.Contains(metrics, "\nrollfarm_live_sandboxes 5\n") {
		t.Error("the metrics do not count five sandboxes")
	}
}

func TestLiveSandboxesOutlastTheServerAndNotTheirWorker(t *testing.T) {
	t.Parallel() // it mostly waits
	f := startFarm(t)
	v := f.visitor(t)
	v.refused("POST /v1/sandboxes", nil, 503, "no_room")
	workers := []*daemon{f.startWorker(nil), f.startWorker(nil)}
	f.awaitReady(2)
	byWorker := map[string]liveBox{}
	await(t, "a sandbox on each worker", func() bool {
		b := v.create(nil)
		byWorker[b.Worker] = b
		return len(byWorker) == 2
	})
	kept, lost := byWorker[workers[0].awaitLog(`working .*id=(\S+)`)], byWorker[workers[1].awaitLog(`working .*id=(\S+)`)]
	kept.sh("echo kept > n; sleep 1007 &")

	workers[1].kill()
	f.kill()
	f.start()
	f.awaitLog("listening")
	await(t, "the server", func() bool { response, _ := v.try("GET /healthz", nil); return response.StatusCode == 200 })
	kept.prints("cat n; "+sleepers("1007"), "kept\n1")
	v.refused(lost.route("POST /exec"), object{"command": "true"}, 410, "sandbox_lost")
	lost.destroy()
	if made := v.create(nil); made.Worker != kept.Worker {
		t.Errorf("%+v", made.Sandbox)
	}
	if status := workers[0].stop(); status != 0 {
		t.Errorf("a worker with sandboxes exited with %d", status)
	}
	v.refused(kept.route("GET"), nil, 410, "sandbox_lost")
}
