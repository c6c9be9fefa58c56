package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

// microVM is the runtime for jobs whose floor is a microVM.
func microVM() string {
	if workertest.RuntimeName() == "firecracker" {
		return "firecracker"
	}
	return "qemu"
}

func TestDemo(t *testing.T) {
	rows, _ := runJob(t, microVM(), "../examples/demo/job.yaml")
	if len(rows) != 11 {
		t.Errorf("got %d rows, want 11", len(rows))
	}
	for _, row := range rows {
		if row.Verdict != expected(t, row) || row.Runtime != microVM() {
			t.Errorf("%s on %s: %s, for the sample %s\n%s", row.TaskID, row.Runtime, row.Verdict, row.Metadata, row.GraderOutput)
		}
	}
}

func TestHumanEval(t *testing.T) {
	problems, samples := sharedData(t, "HumanEval.jsonl.gz"), sharedData(t, "humaneval-gpt4.jsonl")
	for _, runtime := range workertest.RuntimeNames() {
		t.Run(runtime, func(t *testing.T) {
			size := 164
			if runtime != workertest.RuntimeName() { // the others take minutes; ROLLFARM_TEST_RUNTIME gives one them all
				size = 12
			}
			rows, out := runJob(t, runtime, writeJob(t, fmt.Sprintf("tasks: {from: %q, limit: %d}\nagent: {samples: %q}\n", problems, size, samples)))
			passed := 0
			for _, row := range rows {
				if *row.Passed != expected(t, row) {
					t.Errorf("%s: %s, but OpenAI's harness says %v\n%s", row.TaskID, row.Verdict, expected(t, row), row.GraderOutput)
				}
				passed += int(*row.Reward)
			}
			if len(rows) != size || size == 164 && passed != 140 {
				t.Errorf("%d of %d passed, want %d rows, and 140 of 164", passed, len(rows), size)
			}
			t.Run("readers", func(t *testing.T) { readWithPython(t, out, fmt.Sprintf("%d %d.0 (%[1]d, %[2]d.0)", size, passed)) })
		})
	}
}

func readWithPython(t *testing.T, dir, want string) {
	const python = "../.tools/venv/bin/python"
	if _, err := os.Stat(python); err != nil {
		t.Skip("pyarrow and DuckDB are not here; `make test` installs them")
	}
	got, err := exec.Command(python, "-c", `
import sys, duckdb, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1])
print(table.num_rows, sum(table["reward"].to_pylist()), duckdb.sql(f"select count(*), sum(reward) from '{sys.argv[1]}/*.parquet'").fetchall()[0])`, dir).CombinedOutput()
	if err != nil || strings.TrimSpace(string(got)) != want {
		t.Errorf("got %s (%v), want %s", got, err, want)
	}
}

func TestCommandAgent(t *testing.T) {
	job := writeJob(t, `
tasks:
  - id: answer
    prompt: "42"
    files: {notes.txt: seen}
    score: {type: script, run: cmp answer.txt expected.txt, files: {expected.txt: "42 seen\n"}}
agent:
  command: sh /agent/run
  files: {/agent: {from: ./harness}}
rollouts: 2
`, "harness/run", `[ $ROLLFARM_SAMPLE = 0 ] && echo "$(cat $ROLLFARM_PROMPT_FILE) $(cat notes.txt)" >answer.txt; printf 'said \377\000'`)
	rows, out := runJob(t, workertest.RuntimeName(), job)
	for _, row := range rows {
		if *row.Passed != (row.Sample == 0) || !strings.HasPrefix(row.Completion, "said \uFFFD") {
			t.Errorf("sample %d: %s, with the completion %q\n%s%s", row.Sample, row.Verdict, row.Completion, row.Stderr, row.GraderOutput)
		}
	}
	t.Run("readers", func(t *testing.T) { readWithPython(t, out, "2 1.0 (2, 1.0)") })
}

func TestBadInputStartsNothing(t *testing.T) {
	job := writeJob(t, "tasks:\n  - id: a\n    scroe: {type: script, run: 'true'}\nagent: nop\n")
	out := filepath.Join(t.TempDir(), "out")
	for _, args := range [][]string{{"validate", job}, {"run", job, "--out", out}} {
		if got := expectExit(t, 2, args...); !strings.Contains(got, "job.yaml:3:") || !strings.Contains(got, `"score"`) {
			t.Errorf("%v said: %s", args, got)
		}
	}
	expectExit(t, 2, "run", "../examples/demo/job.yaml", "--out", out, "--runtime", "kvm")
	if _, err := os.Stat(out); err == nil {
		t.Error("bad input made the output folder")
	}
}

// Invariant 7.
func TestEmulationNeedsLeave(t *testing.T) {
	needRuntime(t, microVM())
	var found struct {
		Runtimes []struct {
			Isolation, Problem string
			Emulated           bool
		}
	}
	doctor, _ := rollfarm(t, "doctor", "--json")
	doctor.Stdout = nil
	report, err := doctor.Output()
	if err != nil || json.Unmarshal(report, &found) != nil {
		t.Fatalf("doctor: %v\n%s", err, report)
	}
	for _, health := range found.Runtimes {
		if health.Isolation == "microvm" && health.Problem == "" && !health.Emulated {
			t.Skip("microVMs run at hardware speed here")
		}
	}
	if got := expectExit(t, 1, "run", "../examples/demo/job.yaml", "--out", filepath.Join(t.TempDir(), "out")); !strings.Contains(got, "--allow-emulation") {
		t.Errorf("got: %s", got)
	}
}
