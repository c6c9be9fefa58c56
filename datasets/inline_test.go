package datasets

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestInlineTasks(t *testing.T) {
	for _, c := range []struct{ task, defaults, id, scorer, fault string }{
		{task: `{"id": 1.0, "score": {"expected": 4}}`, id: "1", scorer: "answer"},
		{task: `{"id": "a", "prompt": "\ud83d\ude00"}`, defaults: `{"score": {"type": "script", "run": "true"}}`, id: "a", scorer: "script"},
		{task: `{"id": "a", "score": [{"type": "answer", "expected": 1}, {"type": "script", "run": "true"}]}`, id: "a", scorer: "list"},
		{task: `{"id": "a", "metadata": {"x": -Infinity}, "score": {"expected": "NaN"}}`, id: "a", scorer: "answer"},
		{task: `{"task_id": 11, "text": "", "test_list": ["assert f(1)"], "score": 0.5, "x": NaN}`, id: "11", scorer: "function"},
		{task: `{"q": "2+2", "a": 4}`, defaults: `{"columns": {"prompt": "q", "expected": "a"}}`, id: "task-", scorer: "answer"},
		{task: `{"promt": "", "score": {"expected": 4}}`, fault: `task: promt: unknown key; did you mean "prompt"?`},
		{task: `{"question": "", "input_output": "{}"}`, fault: "task: the task has no tests"},
		{task: `{"score": {"run": "true", "files": {"a": {"from": "/a"}}}}`, fault: "cannot name files"},
		{task: `{"score": {"type": "suite", "patch": {"from": "/a"}}}`, fault: "score.patch"},
		{task: `{}`, defaults: `{"environment": {"image": {"dir": "/"}}}`, fault: "cannot name files"},
		{task: `{}`, defaults: `{"scor": {}}`, fault: `did you mean "score"?`},
		{task: `{}`, defaults: `[`, fault: "not valid JSON"},
		{task: ``, fault: "not valid JSON"},
	} {
		task, err := InlineTask(t.Context(), []byte(c.task), []byte(c.defaults))
		if c.fault != "" && (!errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), c.fault)) ||
			c.fault == "" && (err != nil || !strings.HasPrefix(task.ID, c.id) || task.Score.Type != c.scorer) {
			t.Errorf("%+v gave %q, %q and %v", c, task.ID, task.Score.Type, err)
		}
	}
}

func TestASetMeansTheSameHoweverItIsSent(t *testing.T) {
	const yaml = "x-a: &a {type: answer}\nscore: *a\ntasks:\n  - {id: 007, score: {expected: True}}\n  - score: {expected: 1.50, tolerance: 1e-3}\n"
	blobs, path := blob.Dir(t.TempDir()), filepath.Join(t.TempDir(), "job.yaml")
	if err := os.WriteFile(path, []byte(yaml+"agent: {samples: missing.jsonl}\nrollouts: 3\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	want, err := CompileTasks(t.Context(), path, blobs)
	if err != nil || want.Manifest.Rollouts != 2 {
		t.Fatal(want, err)
	}
	first, second := `{"id": "007", "score": {"expected": "True"}}`, `{"score": {"expected": 1.50, "tolerance": 0.001}}`
	for _, body := range []string{yaml, "[" + first + ",\n" + second + "]", first + "\r\n\n" + second, `{"name": "x", "tasks": [` + first + "," + second + "]}"} {
		if got, err := CompileSet(t.Context(), []byte(body), blobs); err != nil || got.Digest != want.Digest {
			t.Errorf("%s gave another plan (%v)", body, err)
		}
	}
	for body, fault := range map[string]string{"": "empty", "[]": "no task", "7": "expected a list", first + "\n" + first: "tasks[1]: duplicate id", first + "\n{": "not valid JSON"} {
		if _, err := CompileSet(t.Context(), []byte(body), blobs); !errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), fault) {
			t.Errorf("%q: %v", body, err)
		}
	}
}

func TestAnUnnamedTaskHasOneIDHoweverItIsSpelled(t *testing.T) {
	id := func(text string) string {
		task, err := InlineTask(t.Context(), []byte(text), nil)
		if err != nil {
			t.Fatal(err)
		}
		return task.ID
	}
	want := id(`{"question":"é?","answer":"#### 4"}`)
	for _, text := range []string{" {\r\n \"question\": \"é?\",\r\n \"answer\": \"#### 4\"\r\n}\n", `{"answer":"#### 4","question":"\u00e9?"}`} {
		if got := id(text); got != want {
			t.Errorf("%q is named %s, not %s", text, got, want)
		}
	}
	if id(`{"question":"é?","answer":"#### 5"}`) == want {
		t.Error("another task has the same id")
	}
}

func TestASetThatWasSentWronglySaysHow(t *testing.T) {
	const row = `{"score": {"expected": 1}}`
	blobs := blob.Dir(t.TempDir())
	for body, fault := range map[string]string{row + row: "--data-binary", row + "\r" + row: "line feeds", "\x1f\x8b\x08": "gzip", "PAR1\x15": "Parquet"} {
		if _, err := CompileSet(t.Context(), []byte(body), blobs); !errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), fault) {
			t.Errorf("%q: %v", body, err)
		}
	}
	path := filepath.Join(t.TempDir(), "missing.jsonl")
	_, err := CompileTasks(t.Context(), path, blobs)
	if fault, ok := errors.AsType[*tasks.InputError](err); !ok || fault.Line != 0 || !strings.Contains(fault.Message, "does not exist") {
		t.Errorf("a missing dataset: %v", err)
	}
	if err := os.WriteFile(path, []byte(`{"question": "1?", "answer": "#### 1"}`), 0o644); err != nil {
		t.Fatal(err)
	}
	if _, err := CompileTasks(t.Context(), filepath.Join(filepath.Dir(path), "*.jsonl"), blobs); err != nil {
		t.Errorf("a pattern is no missing file: %v", err)
	}
}
