package e2e

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

var record = flag.String("record", "", "write the fixtures of this program to testdata/releases/`VERSION`, which must have a job")

// TestRecordRelease is a tool: see docs/compatibility.md.
func TestRecordRelease(t *testing.T) {
	if *record == "" {
		t.Skip("it writes fixtures, and runs only with -record VERSION")
	}
	release, _ := filepath.Abs(filepath.Join(releases, *record))
	dir := t.TempDir()
	shellIn(t, dir, `cp -r "$1/job" .`, release)
	var facts storedFacts
	run := runIn(t, dir)

	expectExit(t, 0, run("finished")...)
	facts.Finished = marksOf(readRows(t, filepath.Join(dir, "finished")))

	cmd, _ := rollfarm(t, append(run("interrupted"), "--concurrency", "1")...)
	running := startDaemon(t, cmd.Env, cmd.Args...)
	await(t, "a part", func() bool { return len(readRows(t, filepath.Join(dir, "interrupted"))) > 0 })
	time.Sleep(1500 * time.Millisecond) // for results that only the log has, which nothing outside can see
	running.kill()
	killed := time.Now()
	shellIn(t, dir, "cp -r interrupted resumed")
	expectExit(t, 0, run("resumed")...)
	facts.Interrupted = marksOf(slices.DeleteFunc(readRows(t, filepath.Join(dir, "resumed")), func(row tasks.Result) bool { return row.StartedAt.After(killed) }))
	if inParts := len(readRows(t, filepath.Join(dir, "interrupted"))); len(facts.Interrupted) <= inParts || len(facts.Interrupted) == storedRollouts {
		t.Fatalf("%d rows were in parts and %d in all; try again", inParts, len(facts.Interrupted))
	}

	f := recordServer(t, dir, &facts)
	rewrite(t, filepath.Join(release, "openapi.json"), indented(t, json.RawMessage(f.wantCall(200, "", "GET", "/openapi.json", ""))))
	f.kill()

	rewrite(t, filepath.Join(release, "facts.json"), indented(t, facts))
	rewrite(t, filepath.Join(release, "help.txt"), allHelp(t))
	rewrite(t, filepath.Join(release, "job.schema.json"), expectExit(t, 0, "schema"))
	// The one large blob is Debian's root, which a farm builds again if it is lost.
	shellIn(t, dir, `find server -path '*blobs/*' -size +10M -delete
		tar --owner=0 --group=0 --numeric-owner -czf "$1/stored.tar.gz" finished interrupted server`, release)
}

// recordServer leaves a farm with a finished job, a running one, a token, a task set and a run.
func recordServer(t *testing.T, dir string, facts *storedFacts) *farm {
	job := filepath.Join(dir, "job", "job.yaml")
	f := startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=stored-0123456789abcdef"},
		"--state", filepath.Join(dir, "server"), "--runtime", workertest.RuntimeName(), "--name", "stored")
	facts.Token = f.expect(0, "token", "create", "user", "--role", "user")
	f.token = facts.Token

	facts.FinishedJob = f.submit(job, "--key", "finished")
	f.expect(0, "watch", facts.FinishedJob)
	facts.OnServer = marksOf(f.rows(facts.FinishedJob))
	facts.Cursor = f.page(facts.FinishedJob, "limit=5").Cursor

	f.expect(0, "taskset", "stored", job)
	f.scoreNow(storedCall(1))

	facts.RunningJob = f.submit(job, "--key", "running", "--concurrency", "1")
	var early resultsPage
	await(t, "some results", func() bool { early = f.page(facts.RunningJob, ""); return len(early.Results) >= 6 })
	facts.Running = marksOf(early.Results)
	return f
}

func indented(t *testing.T, value any) string {
	text, err := json.MarshalIndent(value, "", " ")
	if err != nil {
		t.Fatal(err)
	}
	return string(text) + "\n"
}

// runIn gives the arguments that run the job in dir, to a folder beside it.
func runIn(t *testing.T, dir string) func(out string) []string {
	runtime := needRuntime(t, workertest.RuntimeName())
	if _, err := os.Stat(filepath.Join(dir, "job")); err != nil {
		t.Fatal(err)
	}
	return func(out string) []string {
		return []string{"run", filepath.Join(dir, "job", "job.yaml"), "--out", filepath.Join(dir, out), "--runtime", runtime}
	}
}
