package e2e

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/scoring/stats"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func rewrite(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

// jsonOf decodes what a command prints on standard output.
func jsonOf[T any](t *testing.T, status int, args ...string) (value T) {
	t.Helper()
	cmd, stderr := rollfarm(t, append(args, "--json")...)
	var stdout bytes.Buffer
	cmd.Stdout = &stdout
	_ = cmd.Run()
	if err := json.Unmarshal(stdout.Bytes(), &value); err != nil || cmd.ProcessState.ExitCode() != status {
		t.Fatalf("rollfarm %v: %v, %v:\n%s%s", args, cmd.ProcessState, err, stderr, &stdout)
	}
	return value
}

func contentsOf(dir string) map[string]string {
	contents := map[string]string{}
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		data, _ := os.ReadFile(path)
		contents[path] = string(data)
		return nil
	})
	return contents
}

func TestAnswersNeedNoRuntimeAndCanBeSummarisedRescoredAndCompared(t *testing.T) {
	const jobText = `
agent: {samples: samples.jsonl}
tasks:
  - {id: "a\u202e", score: {type: answer, expected: "4"}}
  - {id: b, score: {type: answer, expected: "WRONG"}}
`
	job := writeJob(t, strings.Replace(jobText, "WRONG", "7", 1), "samples.jsonl", `{"task_id": "a\u202e", "completion": "=2+2 is 4"}
{"task_id": "a\u202e", "completion": "5"}
{"task_id": "b", "completion": "9"}
{"task_id": "b", "completion": "9"}
`)
	before, after := filepath.Join(t.TempDir(), "before"), filepath.Join(t.TempDir(), "after")
	// With this flag and no PATH, no runtime can work.
	cmd, output := rollfarm(t, "run", job, "--out", before, "--runtime", "qemu")
	if cmd.Env = append(cmd.Env, "PATH=/nonexistent", "ROLLFARM_GUEST=/nonexistent"); cmd.Run() != nil {
		t.Fatal(output)
	}
	report := jsonOf[stats.Report](t, 0, "results", before)
	if report.MeanReward.Value != 0.25 || report.PassAt[1].Value != 0.5 || len(report.EqualGroups) != 1 {
		t.Errorf("got %+v", report)
	}
	if text := expectExit(t, 0, "results", before, "--format", "csv"); !strings.Contains(text, "'=2+2 is 4") || strings.Contains(text, "\u202e") {
		t.Errorf("the CSV is not safe:\n%q", text)
	}
	expectExit(t, 2, "results", before, "--k", "3")
	expectExit(t, 2, "results", before, "--export", filepath.Join(before, "rows.csv"))
	exported := filepath.Join(t.TempDir(), "rows.csv")
	expectExit(t, 0, "results", before, "--export", exported)
	expectExit(t, 2, "results", before, "--export", exported)
	expectExit(t, 0, "results", before, "--export", exported, "--force")
	expectExit(t, 2, "results", filepath.Dir(job))

	rewrite(t, job, strings.Replace(jobText, "WRONG", "9", 1))
	expectExit(t, 2, "rescore", before, "--out", filepath.Join(before, "inside"))
	expectExit(t, 0, "rescore", before, "--out", after)
	c := jsonOf[stats.Comparison](t, 0, "compare", before, after)
	if c.Difference.Value != 0.5 || !reflect.DeepEqual(c.Better, []stats.Change{{TaskID: "b", A: 0, B: 1, Flipped: true}}) {
		t.Errorf("got %+v", c)
	}
	if text := expectExit(t, 0, "compare", after, before); !strings.Contains(text, "b: 1 to 0 (flipped)") {
		t.Errorf("got:\n%s", text)
	}
}

func TestRescoreGradesPatchesWithoutTheAgent(t *testing.T) {
	const agent = `
agent: {command: 'echo $ROLLFARM_SEED; date +%N >&2; case $ROLLFARM_TASK_ID in idle) ;; *) echo 42 > answer.txt; rm old; esac; exit 3'}
rollouts: 2
tasks:
`
	job := writeJob(t, agent+`
  - {id: mended, files: {old: x}, score: {type: script, run: no-such-grader}}
  - {id: idle, score: {type: script, run: "true"}}
  - {id: gone, score: {type: script, run: "true"}}
  - {id: shared, score: {type: script, run: "true"}}
  - {id: unkept, score: {type: answer, expected: "1"}}
`)
	runtime := needRuntime(t, workertest.RuntimeName())
	before, after := filepath.Join(t.TempDir(), "before"), filepath.Join(t.TempDir(), "after")
	expectExit(t, 1, "run", job, "--out", before, "--runtime", runtime)
	untouched := contentsOf(before)
	rewrite(t, job, agent+`
  - {id: unkept, score: {type: script, run: "true"}}
  - {id: shared, score: {type: script, run: "true", sandbox: same}}
  - {id: idle, score: {type: script, run: test -f answer.txt}}
  - {id: mended, files: {old: x}, score: {type: script, run: grep -q 42 answer.txt && test ! -e old}}
`)
	expectExit(t, 1, "rescore", before, "--out", after, "--runtime", runtime)
	parts, _ := filepath.Glob(filepath.Join(after, "part-*"))
	if err := os.Remove(parts[0]); err != nil {
		t.Fatal(err)
	}
	expectExit(t, 1, "rescore", before, "--out", after, "--runtime", runtime) // resumes

	agentsColumns := func(rows []tasks.Result) map[string][]any {
		columns := map[string][]any{}
		for _, r := range rows {
			columns[r.RolloutID] = []any{r.TaskID, r.Sample, r.Seed, r.Completion, r.Stderr, r.ExitCode, r.Patch, r.AgentStatus, r.AgentMS}
		}
		return columns
	}
	rows := readRows(t, after)
	if len(rows) != 10 || !reflect.DeepEqual(agentsColumns(rows), agentsColumns(readRows(t, before))) {
		t.Errorf("the agent's columns changed: %+v", rows)
	}
	want := map[string]string{"mended": "passed", "idle": "failed", "gone": "no longer has", "shared": "sandbox: same", "unkept": "no patch"}
	for _, row := range rows {
		if !strings.Contains(row.Verdict+row.Error, want[row.TaskID]) {
			t.Errorf("%s: got %s %s, want %s", row.TaskID, row.Verdict, row.Error, want[row.TaskID])
		}
	}
	if !maps.Equal(contentsOf(before), untouched) {
		t.Error("rescore changed the old folder")
	}
}
