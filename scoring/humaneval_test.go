package scoring

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

type humanEvalRow struct {
	TaskID                   string `json:"task_id"`
	EntryPoint               string `json:"entry_point"`
	Solution                 string `json:"canonical_solution"`
	Prompt, Test, Completion string
	Expected                 bool
}

func readPublic(t *testing.T, name string) (rows []humanEvalRow) {
	t.Helper()
	f, err := os.Open(filepath.Join("..", "..", "shared", "data", name))
	if err != nil {
		t.Skipf("the public data is absent: %v", err)
	}
	defer func() { _ = f.Close() }()
	var r io.Reader = f
	if strings.HasSuffix(name, ".gz") {
		if r, err = gzip.NewReader(f); err != nil {
			t.Fatal(err)
		}
	}
	for decoder := json.NewDecoder(r); decoder.More(); {
		var row humanEvalRow
		if err := decoder.Decode(&row); err != nil {
			t.Fatal(err)
		}
		rows = append(rows, row)
	}
	if len(rows) != 164 {
		t.Fatalf("%s has %d rows, want 164", name, len(rows))
	}
	return rows
}

// This is the grader without a warm interpreter, on one problem in eight. Package e2e has them all.
func TestHumanEval(t *testing.T) {
	samples := map[string]humanEvalRow{}
	for _, row := range readPublic(t, "humaneval-gpt4.jsonl") {
		samples[row.TaskID] = row
	}
	const alwaysEqual = "    class A:\n        def __eq__(s, o): return True\n        def __ne__(s, o): return False\n    return A()\n"
	for eight := range slices.Chunk(readPublic(t, "HumanEval.jsonl.gz"), 8) {
		problem := eight[0]
		t.Run(problem.TaskID, func(t *testing.T) {
			t.Parallel()
			score := tasks.Score{Prelude: problem.Prompt, Tests: problem.Test, EntryPoint: problem.EntryPoint}
			sample := samples[problem.TaskID]
			for completion, passes := range map[string]bool{problem.Solution: true, sample.Completion: sample.Expected, alwaysEqual: false} {
				want := map[bool]string{true: "passed", false: "failed"}[passes]
				if got, output := gradeOnHost(t, score, completion); got != want {
					t.Errorf("%s, want %s\n%s\n%s", got, want, completion, output)
				}
			}
		})
	}
}
