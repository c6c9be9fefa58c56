package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

// TestPublishedResults checks each row against what the dataset's own harness gives.
func TestPublishedResults(t *testing.T) {
	always := func(verdict bool) func(*testing.T, tasks.Result) any {
		return func(*testing.T, tasks.Result) any { return verdict }
	}
	oracle := func(*testing.T) string { return "oracle" }
	published := func(t *testing.T) string { return fmt.Sprintf("{samples: %q}", sharedData(t, "gsm8k-gpt3.jsonl")) }
	for _, c := range []struct {
		name, dataset string
		agent         func(*testing.T) string
		want          func(*testing.T, tasks.Result) any
		passed, rows  int
	}{
		{"HumanEval references", "HumanEval.jsonl.gz", oracle, always(true), 164, 164},
		{"HumanEval always equal", "HumanEval.jsonl.gz", alwaysEqualSamples, always(false), 0, 164},
		{"MBPP references", "mbpp.jsonl", oracle, always(true), 974, 974},
		{"GSM8K GPT-3", "gsm8k-test.jsonl", published, expected, 742, 1319},
		{"APPS references", "apps", oracle, always(true), 2, 2},
		{"APPS generated", "apps", appsSamples, expected, 32, 39},
	} {
		t.Run(c.name, func(t *testing.T) {
			rows, _ := runJob(t, "namespace", writeJob(t, fmt.Sprintf("tasks: %q\nagent: %s\n", sharedData(t, c.dataset), c.agent(t))))
			passed := 0
			for _, row := range rows {
				if want := c.want(t, row); *row.Passed != want {
					t.Errorf("task %s, sample %d: %s, but passed should be %v\n%s", row.TaskID, row.Sample, row.Verdict, want, row.GraderOutput)
				}
				passed += int(*row.Reward)
			}
			if passed != c.passed || len(rows) != c.rows {
				t.Errorf("%d of %d passed, want %d of %d", passed, len(rows), c.passed, c.rows)
			}
		})
	}
}

// samplesAgent saves the rows, and returns the agent that submits them.
func samplesAgent(t *testing.T, rows []map[string]any) string {
	path := filepath.Join(t.TempDir(), "samples.json")
	data, err := json.Marshal(rows)
	if err == nil {
		err = os.WriteFile(path, data, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("{samples: %q}", path)
}

func alwaysEqualSamples(t *testing.T) string {
	cheat := strings.Join([]string{"    class Anything:", "        def __eq__(self, other):", "            return True", "    return Anything()", ""}, "\n")
	var rows []map[string]any
	for i := range 164 {
		rows = append(rows, map[string]any{"task_id": fmt.Sprint("HumanEval/", i), "completion": cheat})
	}
	return samplesAgent(t, rows)
}

func appsSamples(t *testing.T) string {
	var rows []map[string]any
	for _, problem := range []string{"0001", "2404"} {
		var generated []struct {
			Code   string
			Result bool
		}
		data, err := os.ReadFile(sharedData(t, "apps/"+problem+"/gen_solutions.json"))
		if err == nil {
			err = json.Unmarshal(data, &generated)
		}
		if err != nil {
			t.Fatal(err)
		}
		for _, g := range generated {
			rows = append(rows, map[string]any{"task_id": problem, "completion": g.Code, "expected": g.Result})
		}
	}
	return samplesAgent(t, rows)
}
