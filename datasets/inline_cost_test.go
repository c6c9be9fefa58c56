package datasets_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget/budgettest"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

func numbered(unit string, count int) string {
	var all strings.Builder
	for i := range count {
		fmt.Fprintf(&all, unit, i)
	}
	return all.String()
}

func TestASetThatWouldTakeMuchMemoryIsRefused(t *testing.T) {
	const answer = `"score": {"type": "answer", "expected": 1}`
	ones, large := strings.Repeat("1,", 200_000)+"1", strings.Repeat("x", 1<<20)
	for name, set := range map[string]string{
		"a list":             `[{"score": {"type": "suite", "pass_to_pass": [` + ones + `]}}]`,
		"a list in defaults": `{"environment": {"setup": [` + ones + `]}, "tasks": [{` + answer + `}]}`,
		"a list in a text": `[{"question": "", "input_output": "{\"inputs\": [` + ones + `], \"outputs\": [` +
			ones + `]}"}]`,
		"copies for scorers": `{"score": {"run": "` + large + `"}, "tasks": [{"score": [` +
			numbered(`{"type": "script", "name": "%d"},`, 100) + `{"type": "script"}]}]}`,
		"environments": `{"environment": {"env": {"A": "` + large + `"}}, ` + answer + `, "tasks": [` +
			numbered(`{"environment": {"workdir": "/%d"}},`, 100) + `{}]}`,
		"empty tasks":    `{` + answer + `, "tasks": [` + strings.Repeat("{},", 200_000) + `{}]}`,
		"YAML's values":  "- metadata: {x: [" + ones + "]}",
		"YAML's aliases": "x-a: &a " + large + "\ntasks: [{metadata: {x: [" + strings.Repeat("*a,", 10) + "]}}]",
	} {
		budgettest.AtMost(t, name, 24<<20, func() {
			_, err := datasets.CompileSet(t.Context(), []byte(set), blob.Dir(t.TempDir()))
			if !errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), "rollfarm taskset") {
				t.Errorf("%s: got %.300v", name, err)
			}
		})
	}
}

func TestTextThatWouldGrowIsRefused(t *testing.T) {
	const answer = `"score": {"type": "answer", "expected": 1`
	for keys, want := range map[string]string{
		answer + `, "extract": "` + strings.Repeat("a{999}", 1000) + `"}`:   "longer than",
		answer + `}, "files": {"` + strings.Repeat("a/", 1<<20) + `b": ""}`: "longer than",
		`"expected": 1, "note": "` + strings.Repeat(`\b`, 1<<20) + `"`:      "backspaces",
	} {
		_, err := datasets.InlineTask(t.Context(), []byte("{"+keys+"}"), nil)
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%.80s: got %.300v", keys, err)
		}
	}
}

// A plan is stored with six bytes for each of these characters.
func TestEscapesTakeNoMemory(t *testing.T) {
	prompt, blobs := strings.Repeat(`<&>\`, 1<<19), blob.Dir(t.TempDir())
	set := fmt.Appendf(nil, `[{"expected": "<"}, {"prompt": %q, "expected": 1}, {"expected": ">"}]`, prompt)
	budgettest.AtMost(t, "a prompt of 2 MiB", 20<<20, func() {
		compiled, err := datasets.CompileSet(t.Context(), set, blobs)
		must(t, err)
		_, err = plan.Check(t.Context(), blobs, compiled.Digest)
		must(t, err)
		index, err := plan.NewIndex(t.Context(), blobs, compiled.Digest)
		must(t, err)
		for id, want := range map[string]string{"0": "<", "1": prompt + "1", "2": ">"} {
			if task, err := index.Task(t.Context(), id); err != nil || task.Prompt+task.Score.Expected != want {
				t.Errorf("task %s came back changed: %v", id, err)
			}
		}
	})
}
