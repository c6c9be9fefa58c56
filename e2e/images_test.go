package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestAFailedBuildFailsOnlyItsOwnTasks(t *testing.T) {
	job := writeJob(t, `
agent: nop
rollouts: 2
score: {type: script, run: python3 -c 'import greeting'}
tasks:
  - id: plain
  - id: prepared
    environment:
      setup: [echo pass > greeting.py]
  - id: bad-setup
    environment:
      setup: [echo pass > greeting.py, echo no such wheel; exit 4]
  - id: bad-dockerfile
    environment:
      image: {dockerfile: build/Dockerfile}
`, "build/Dockerfile", "FROM scratch\nCOPY absent /\n")
	out := filepath.Join(t.TempDir(), "out")
	t.Log(expectExit(t, 1, "run", job, "--out", out, "--runtime", needRuntime(t, workertest.RuntimeName())))
	failures := map[string]string{"bad-setup": "exit status 4\nno such wheel", "bad-dockerfile": "Dockerfile:2 (COPY absent /)"}
	rows := readRows(t, out)
	for _, row := range rows {
		if want := failures[row.TaskID]; want != "" {
			if row.Status != tasks.StatusError || row.Reward != nil || !strings.Contains(row.Error, want) {
				t.Errorf("%s: %s with %q, want an error with %q", row.TaskID, row.Status, row.Error, want)
			}
		} else if row.Passed == nil || *row.Passed != (row.TaskID == "prepared") {
			t.Errorf("%s: %s %s\n%s", row.TaskID, row.Verdict, row.Error, row.GraderOutput)
		}
	}
	if len(rows) != 8 {
		t.Errorf("got %d rows, want 8", len(rows))
	}
}

func TestGCSparesWhatIsInUse(t *testing.T) {
	home := filepath.Dir(writeJob(t, "", "cache/idle/file", "x", "cache/held/file", "x", "blobs/plan", "x"))
	gc := func(wantCache, wantBlobs int, args ...string) {
		t.Helper()
		cmd, output := rollfarm(t, append([]string{"gc", "--json"}, args...)...)
		cmd.Env = append(cmd.Env, "ROLLFARM_HOME="+home)
		var report struct{ Cache, Blobs cache.Usage }
		if err := cmd.Run(); err != nil || json.Unmarshal(output.Bytes(), &report) != nil {
			t.Fatalf("gc %v: %v\n%s", args, err, output)
		}
		entries, _ := os.ReadDir(filepath.Join(home, "cache"))
		blobs, _ := os.ReadDir(filepath.Join(home, "blobs"))
		if len(entries) != wantCache || report.Cache.Kept != wantCache || len(blobs) != wantBlobs || report.Blobs.Kept != wantBlobs {
			t.Errorf("gc %v left %v and %v, and said %s", args, entries, blobs, output)
		}
	}
	gc(2, 1, "--keep", "1.5GiB")

	var holds []*os.File // as a running job has them
	for _, name := range []string{"cache/held", "blobs"} {
		f, err := os.Open(filepath.Join(home, name))
		if err != nil || syscall.Flock(int(f.Fd()), syscall.LOCK_SH) != nil {
			t.Fatalf("hold %s: %v", name, err)
		}
		holds = append(holds, f)
	}
	gc(1, 1, "--all")
	for _, f := range holds {
		_ = f.Close()
	}
	gc(0, 0, "--all")
	expectExit(t, 2, "gc", "--keep", "lots")
}
