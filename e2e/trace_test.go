package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

const tracedJob = `
tasks:
  - id: peek
    score: {type: script, run: "true", files: {expected.txt: "42"}}
agent: {command: "cat expected.txt; exit 0"}
`

func TestTraceQueryInTheDocs(t *testing.T) {
	const python = "../.tools/venv/bin/python"
	if _, err := os.Stat(python); err != nil {
		t.Skip("DuckDB is not here; `make test` installs it")
	}
	page, err := os.ReadFile("../docs/traces.md")
	if err != nil {
		t.Fatal(err)
	}
	_, query, _ := strings.Cut(string(page), "```sql")
	query, _, _ = strings.Cut(query, "```")
	_, out := runJob(t, workertest.RuntimeName(), writeJob(t, tracedJob))
	got, err := exec.Command(python, "-c", "import sys, duckdb; print(duckdb.sql(sys.argv[1]).fetchall())",
		strings.ReplaceAll(query, "'out/", "'"+out+"/")).CombinedOutput()
	const want = `[('peek', 0, 1.0, ['sh', '-c', 'cat expected.txt; exit 0'], 0), ('peek', 0, 1.0, ['cat', 'expected.txt'], 1)]`
	if err != nil || strings.TrimSpace(string(got)) != want {
		t.Errorf("got %s (%v), want %s", got, err, want)
	}
}

func TestTraceOff(t *testing.T) {
	rows, out := runJob(t, workertest.RuntimeName(), writeJob(t, tracedJob+"trace: false\n"))
	if files, _ := filepath.Glob(filepath.Join(out, "_traces", "*")); len(files) > 0 || len(rows) != 1 || len(rows[0].Flags) > 0 {
		t.Errorf("got the files %v and the rows %+v", files, rows)
	}
}

func TestTraceRulesAreValidated(t *testing.T) {
	digest := strings.Repeat("aB", 32)
	for agent, want := range map[string]string{
		"{command: x, programs: {deny: [/usr/bin/curl]}}":           "SHA-256",
		"{command: x, programs: {allow: []}}":                       "nothing run",
		"{command: x, programs: {}}":                                "0 digests",
		"{samples: s.jsonl, programs: {deny: [" + digest + "]}}":    "only a command or a model",
		"{command: x, programs: {deny: ['sha256:" + digest + "']}}": "",
	} {
		job := writeJob(t, "tasks: [{id: a, score: {type: answer, expected: '1'}}]\nagent: "+agent+"\n", "s.jsonl", `{"task_id": "a", "completion": "1"}`)
		if want == "" {
			expectExit(t, 0, "validate", job)
		} else if output := expectExit(t, 2, "validate", job); !strings.Contains(output, want) {
			t.Errorf("%s: got %s, want %q", agent, output, want)
		}
	}
}
