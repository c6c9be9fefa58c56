package datasets_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

type files = map[string]string

// folder writes the files and returns the path of job.yaml among them.
func folder(t *testing.T, sets ...files) string {
	t.Helper()
	dir := t.TempDir()
	for _, set := range sets {
		for name, content := range set {
			must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
			must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
		}
	}
	return filepath.Join(dir, "job.yaml")
}

type compiled struct {
	datasets.Compiled
	blobs    blob.Dir
	rollouts []tasks.Rollout
}

func compile(t *testing.T, jobPath string) compiled {
	t.Helper()
	c := compiled{blobs: blob.Dir(t.TempDir())}
	var err error
	c.Compiled, err = datasets.Compile(t.Context(), jobPath, c.blobs)
	must(t, err)
	_, err = plan.Check(t.Context(), c.blobs, c.Digest) // a server takes whatever compiles
	must(t, err)
	reader := plan.NewReader(c.blobs)
	for i := range c.Manifest.Rollouts {
		r, err := reader.Rollout(t.Context(), c.Digest, "job", i)
		must(t, err)
		c.rollouts = append(c.rollouts, r)
	}
	return c
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func problem(id string) string {
	return `{"task_id": ` + id + `, "prompt": "def f():\n", "entry_point": "f", "test": "def check(c): pass", "canonical_solution": " pass", "level": 1}` + "\n"
}

var sampled = files{
	"job.yaml":    "name: |\n  é\ntasks: {from: tasks.jsonl, limit: 3}\nagent: {samples: samples.jsonl}\nrollouts: 2\n",
	"tasks.jsonl": problem(`"a"`) + problem("1.0") + problem("null") + problem(`"late"`),
	"samples.jsonl": `{"task_id": "1.0", "completion": "x é", "expected": true}
{"task_id": "a", "completion": "NaN", "logprob": -Infinity}
{"task_id": "late", "completion": ""}
{"task_id": 1.0, "completion": "", "level": 2}
`,
}

func TestSamplesMeetTheirTasks(t *testing.T) {
	c := compile(t, folder(t, sampled))
	var got []string
	for _, r := range c.rollouts {
		got = append(got, fmt.Sprintf("%s %d %s %s", r.Task.ID, r.Sample, r.Completion, r.Task.Metadata))
	}
	equal(t, "rollouts", got, []string{
		`a 0 NaN {"level":1,"logprob":null}`, `a 1 NaN {"level":1,"logprob":null}`,
		`1 0 x é {"expected":true,"level":1}`, `1 1 x é {"expected":true,"level":1}`,
		`1 2  {"level":2}`, `1 3  {"level":2}`,
	})
	task := c.rollouts[0].Task
	equal(t, "texts", []string{task.Prompt, task.Solution}, []string{"def f():\n", " pass"})
	equal(t, "score", task.Score, tasks.Score{
		Type: "function", EntryPoint: "f", Prelude: "def f():\n", Tests: "def check(c): pass\ncheck(f)\n",
		CPUTime: 3 * time.Second, WallTime: 30 * time.Second,
	})
	if w := c.Warnings; len(w) != 2 || !strings.HasSuffix(w[0], "1 task without a sample: 2") || !strings.HasSuffix(w[1], "beyond tasks.limit: late") {
		t.Errorf("warnings = %q", w)
	}
	slower := compile(t, folder(t, sampled, files{"job.yaml": sampled["job.yaml"] + "score: {cpu_time: 7}"}))
	equal(t, "the job's cpu_time", slower.rollouts[0].Task.Score.CPUTime, 7*time.Second)
}

func gzipped(s string) string {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	_, _ = io.WriteString(w, s) // a buffer cannot fail
	_ = w.Close()
	return buf.String()
}

func TestHowFilesAreSavedDoesNotChangeTheJob(t *testing.T) {
	utf16 := func(order unicode.Endianness, bom unicode.BOMPolicy) func(string) string {
		return func(s string) string {
			out, err := unicode.UTF16(order, bom).NewEncoder().String(s)
			must(t, err)
			return out
		}
	}
	want := compile(t, folder(t, sampled)).Digest
	for name, save := range map[string]func(string) string{
		"BOM":          func(s string) string { return "\uFEFF" + s },
		"CRLF":         strings.NewReplacer("\n", "\r\n").Replace,
		"CR":           strings.NewReplacer("\n", "\r").Replace,
		"blank lines":  func(s string) string { return "\n" + strings.ReplaceAll(s, "}\n", "}\n  \n") },
		"no last LF":   strings.TrimSpace,
		"UTF-16LE":     utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE":     utf16(unicode.BigEndian, unicode.UseBOM),
		"UTF-16, bare": utf16(unicode.LittleEndian, unicode.IgnoreBOM),
	} {
		saved := maps.Clone(sampled)
		for file, content := range saved {
			saved[file] = save(content)
		}
		saved["tasks.jsonl"] = gzipped(saved["tasks.jsonl"])
		c := compile(t, folder(t, saved))
		equal(t, name, c.Digest, want)
		equal(t, name+" source", string(c.Source), saved["job.yaml"])
	}
}

func TestBadFilesAreInputErrors(t *testing.T) {
	const row = `{"task_id": "a", "completion": ""}` + "\r\n"
	packed := gzipped(sampled["tasks.jsonl"])
	image := func(s string) string { return sampled["job.yaml"] + "environment: {image: " + s + "}" }
	for _, c := range []struct{ file, content, want string }{
		{"samples.jsonl", row + "\n" + `{"task_id": "11", "completion": ""}`, `samples.jsonl:3:1: task_id: no task .*"1"\?`},
		{"samples.jsonl", row + `{"task_id": "a", "completions": ""}`, `samples.jsonl:2:1: completion: .*"completions"\?`},
		{"samples.jsonl", `{"task_id": "a", "completion": null}`, `:1:1: completion: expected text`},
		{"samples.jsonl", `{"task_id": "a", "task_id": "b"}`, `:1:1: task_id: duplicate key`},
		{"samples.jsonl", row + "{\"a\" 1}\n" + row + "{\"a\": \"\xe9\"}", `(?s):2:6: not valid JSON.*:4:8: byte 0xe9`},
		{"samples.jsonl", `{"a": ` + strings.Repeat("[", 20000), `:1:\d+: .*nested more than 200`},
		{"samples.jsonl", "[\n" + row + row + "]", `:3:1: not valid JSON: found '{' where ','`},
		{"samples.jsonl", "\n", `job.yaml:4:18: agent.samples: .*no samples`},
		{"samples.jsonl", `{"task_id": "late", "completion": ""}`, `beyond tasks.limit`},
		{"samples.jsonl", strings.Repeat(gzipped(strings.Repeat("x", 1<<20)), 257), `:1:1: .*larger than 256 MiB`},
		{"tasks.jsonl", problem("1") + problem(`"1"`), `tasks.jsonl:2:1: task_id: duplicate id "1", first used on line 1`},
		{"tasks.jsonl", `{"question": "?"}`, `:1:1: no known format has the columns question`},
		{"tasks.jsonl", "", `job.yaml:3:15: tasks.from: .*no tasks`},
		{"tasks.jsonl", packed[:len(packed)-30], `tasks.jsonl:\d:1: .*cut short`},
		{"job.yaml", "tasks: {from: task.jsonl}\nagent: nop", `job.yaml:1:15: tasks.from: .*does not exist; did you mean "tasks.jsonl"\?`},
		{"job.yaml", "tasks: {from: x*.csv}\nagent: nop", `job.yaml:1:15: .*no file matches`},
		{"job.yaml", strings.Repeat("#", 33<<20), `larger than 32 MiB`},
		{"job.yaml", image("{archive: tasks.jsonl}"), `image.archive: .*not a tar`},
		{"job.yaml", image("{dir: tasks.jsonl}"), `image.dir: .*not a folder`},
		{"job.yaml", image("{dockerfile: .}"), `image.dockerfile: .*Dockerfile does not exist`},
	} {
		_, err := datasets.Compile(t.Context(), folder(t, sampled, files{c.file: c.content}), blob.Dir(t.TempDir()))
		if !errors.As(err, new(*tasks.InputError)) || !regexp.MustCompile(c.want).MatchString(err.Error()) {
			t.Errorf("%s %.60q:\n got %v\nwant %s", c.file, c.content, err, c.want)
		}
	}
}

type fullDisk struct{}

func (fullDisk) Put(context.Context, io.Reader) (string, int64, error) { return "", 0, syscall.ENOSPC }

func TestAFailingStoreIsNotBadInput(t *testing.T) {
	for _, extra := range []string{"", "environment: {image: {dir: .}}"} {
		_, err := datasets.Compile(t.Context(), folder(t, sampled, files{"job.yaml": sampled["job.yaml"] + extra}), fullDisk{})
		if !errors.Is(err, syscall.ENOSPC) || errors.As(err, new(*tasks.InputError)) {
			t.Errorf("%q: %v", extra, err)
		}
	}
}

func TestPublishedHumanEval(t *testing.T) {
	data, err := filepath.Abs("../../shared/data")
	must(t, err)
	if _, err := os.Stat(data + "/humaneval-gpt4.jsonl"); err != nil {
		t.Skip("needs HumanEval and its samples in ../shared/data")
	}
	job := fmt.Sprintf("tasks: {from: %q}\nagent: {samples: %q}", data+"/HumanEval.jsonl.gz", data+"/humaneval-gpt4.jsonl")
	c := compile(t, folder(t, files{"job.yaml": job}))
	expected := 0
	for _, r := range c.rollouts {
		expected += strings.Count(r.Task.Metadata, `"expected":true`)
	}
	equal(t, "rollouts, expected passes and warnings", []int{len(c.rollouts), expected, len(c.Warnings)}, []int{164, 140, 0})
}
