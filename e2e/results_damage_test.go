package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

func wantAll(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("no %q in:\n%s", text, got)
		}
	}
}

func TestDamageToAFolderIsToldAndMended(t *testing.T) {
	job := writeJob(t, "agent: {command: echo 4}\nrollouts: 2\ntasks: [{id: a, score: {type: answer, expected: 4}}]")
	_, out := runJob(t, workertest.RuntimeName(), job)
	run := []string{"run", job, "--out", out, "--runtime", workertest.RuntimeName()}
	parts, _ := filepath.Glob(filepath.Join(out, "part-*"))

	rewrite(t, filepath.Join(out, "_traces", filepath.Base(parts[0])), "damaged")
	wantAll(t, expectExit(t, 0, run...), "_traces/part-", "keep their rewards", "already finished")

	rewrite(t, parts[0], "damaged")
	wantAll(t, expectExit(t, 2, "results", out), parts[0], "rollfarm run")

	if err := os.Remove(parts[0]); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"results", out}, {"results", out, "--format", "csv"}} {
		wantAll(t, expectExit(t, 0, args...), "of its 2 rows are missing", "rollfarm run")
	}
	if report := jsonOf[object](t, 0, "results", out); report["finished"] != false || report["missing"] == 0.0 {
		t.Errorf("got %v", report)
	}
	expectExit(t, 0, run...)
	if report := jsonOf[object](t, 0, "results", out); report["finished"] != true || report["rollouts"] != 2.0 {
		t.Errorf("got %v", report)
	}
}

func TestSummariesAlsoCountUnscoredRowsAsZero(t *testing.T) {
	job := writeJob(t, `
agent: {samples: samples.jsonl}
tasks:
  - {id: a, score: {type: answer, expected: 4}}
  - {id: b, score: {type: answer, expected: "####"}}
`, "samples.jsonl", strings.Repeat(`{"task_id": "a", "completion": "4"}`+"\n", 3)+`{"task_id": "b", "completion": "4"}`)
	out := filepath.Join(t.TempDir(), "out")
	const key = "mean_reward_unscored_as_zero"
	wantAll(t, expectExit(t, 1, "run", job, "--out", out), "1.0000 (3 of 3 passed)", "0.7500 (3 of 4 passed)")
	wantAll(t, expectExit(t, 0, "results", out), "Mean reward    1.0000", "Mean of all    0.7500")
	summary, report := jsonOf[object](t, 1, "run", job, "--out", out), jsonOf[object](t, 0, "results", out)
	if estimate, _ := report[key].(map[string]any); summary[key] != 0.75 || estimate["value"] != 0.75 {
		t.Errorf("got %v and %v", summary[key], report[key])
	}
}
