package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const (
	releases       = "testdata/releases"
	storedRollouts = 20
)

// storedFacts is what a release's stored.tar.gz is known to hold.
type storedFacts struct {
	// These are the marks of the rows that had been committed.
	Finished, Interrupted, OnServer, Running []string

	// Token opens only the stored farm.
	Token                   string
	FinishedJob, RunningJob string
	// Cursor stands after five of FinishedJob's rows.
	Cursor string
}

// marksOf tells each row from any other run of its rollout.
func marksOf(rows []tasks.Result) (marks []string) {
	for _, row := range rows {
		marks = append(marks, fmt.Sprintf("%s %d %d %s %q", row.RolloutID, row.Seed, row.StartedAt.UnixMilli(), row.Verdict, row.Completion))
	}
	return marks
}

func storedCall(step int) object {
	return object{"taskset": "stored", "run": "stored", "step": step, "items": []object{{"task_id": "function", "completion": "def f(): return 42"}}}
}

type resultsPage struct {
	Results []tasks.Result
	Cursor  string
}

func (f *farm) page(id, query string) (page resultsPage) {
	f.t.Helper()
	query += "&columns=rollout_id,seed,started_at,verdict,completion"
	if err := json.Unmarshal(f.wantCall(200, "", "GET", "/v1/jobs/"+id+"/results?"+query, ""), &page); err != nil {
		f.t.Fatal(err)
	}
	return page
}

func eachRelease(t *testing.T, test func(t *testing.T, release string)) {
	t.Parallel()
	folders, _ := filepath.Glob(releases + "/*")
	if len(folders) == 0 {
		t.Fatal("no release is recorded")
	}
	for _, folder := range folders {
		release, _ := filepath.Abs(folder)
		t.Run(filepath.Base(folder), func(t *testing.T) { test(t, release) })
	}
}

func unpack(t *testing.T, release string) (dir string, facts storedFacts) {
	dir = t.TempDir()
	shellIn(t, dir, `cp -r "$1/job" .; tar --no-same-owner -xf "$1/stored.tar.gz"`, release)
	if err := json.Unmarshal([]byte(readText(t, release+"/facts.json")), &facts); err != nil {
		t.Fatal(err)
	}
	return dir, facts
}

// wantWhole checks that the stored job has each of its rows once, with the right reward, and that the kept ones did not run again.
func wantWhole(t *testing.T, rows []tasks.Result, kept []string) {
	t.Helper()
	seen := map[string]bool{}
	for _, row := range rows {
		if seen[row.RolloutID] = true; row.Reward == nil || *row.Reward != float64(1-row.Sample%2) {
			t.Errorf("%s is %s (%s): %s%s", row.RolloutID, row.Status, row.Verdict, row.Error, row.GraderOutput)
		}
	}
	if len(rows) != storedRollouts || len(seen) != storedRollouts || len(kept) == 0 {
		t.Errorf("%d rows for %d rollouts, of which %d were kept", len(rows), len(seen), len(kept))
	}
	marks := marksOf(rows)
	for _, mark := range kept {
		if !slices.Contains(marks, mark) {
			t.Errorf("this row was lost or changed: %s", mark)
		}
	}
}

func TestAReleasesResultsOpen(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		dir, facts := unpack(t, release)
		old, again := filepath.Join(dir, "finished"), filepath.Join(dir, "rescored")
		if said := expectExit(t, 0, runIn(t, dir)("finished")...); !strings.Contains(said, "already finished") {
			t.Errorf("the finished job ran again:\n%s", said)
		}
		wantWhole(t, readRows(t, old), facts.Finished)
		expectExit(t, 0, "results", old)
		expectExit(t, 0, "report", old, "--out", filepath.Join(dir, "report.html"))
		expectExit(t, 0, "rescore", old, "--job", filepath.Join(dir, "job", "job.yaml"), "--out", again, "--runtime", workertest.RuntimeName())
		if rows := readRows(t, again); len(rows) != storedRollouts || passes(rows) != storedRollouts/2 {
			t.Errorf("graded again, %d of %d pass", passes(rows), len(rows))
		}
	})
}

func TestAReleasesInterruptedRunResumes(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		dir, facts := unpack(t, release)
		out := filepath.Join(dir, "interrupted")
		expectExit(t, 0, runIn(t, dir)("interrupted")...)
		wantWhole(t, readRows(t, out), facts.Interrupted)

		// The folder now has old files and new, which readers must be able to join.
		for _, table := range []string{".", "_traces"} {
			parts, _ := filepath.Glob(filepath.Join(out, table, "part-*.parquet"))
			released, _ := filepath.Glob(filepath.Join(dir, "finished", table, "part-*.parquet"))
			if len(parts) < 2 || len(released) == 0 {
				t.Fatalf("%s has the files %v, and had %v", table, parts, released)
			}
			for _, part := range parts {
				has := columnsOf(t, part)
				for _, column := range columnsOf(t, released[0]) {
					if !slices.Contains(has, column) {
						t.Errorf("%s lacks the column %s", part, column)
					}
				}
			}
		}
	})
}

func columnsOf(t *testing.T, path string) (columns []string) {
	data, _ := os.ReadFile(path)
	file, err := parquet.OpenFile(strings.NewReader(string(data)), int64(len(data)))
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range file.Schema().Columns() {
		leaf, _ := file.Schema().Lookup(path...)
		columns = append(columns, fmt.Sprint(path, " ", leaf.Node.Type()))
	}
	return columns
}

func TestAReleasesServerCarriesOn(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		dir, facts := unpack(t, release)
		f := startLaneFarm(t, nil, "--state", filepath.Join(dir, "server"), "--auth")
		f.expect(2, "jobs")
		f.token = facts.Token

		wantWhole(t, f.rows(facts.FinishedJob), facts.OnServer)
		if again := f.submit(filepath.Join(dir, "job", "job.yaml"), "--key", "finished"); again != facts.FinishedJob {
			t.Errorf("its key now stands for %s, not %s", again, facts.FinishedJob)
		}
		if rest := f.page(facts.FinishedJob, "cursor="+facts.Cursor).Results; len(rest) != storedRollouts-5 {
			t.Errorf("the cursor gave %d rows", len(rest))
		}

		if row := f.scoreNow(storedCall(2))[0]; !row.earned(1) {
			t.Errorf("the task set gave %+v", row)
		}
		f.expect(0, "watch", facts.RunningJob)
		wantWhole(t, f.rows(facts.RunningJob), facts.Running)
		runs, _ := filepath.Glob(filepath.Join(dir, "server/results/runs/*/stored"))
		await(t, "both of the run's rows", func() bool { return len(readRows(t, runs[0])) == 2 })
	})
}
