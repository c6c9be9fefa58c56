package datasets_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

const oneTask = "tasks: [{id: a, score: {type: answer, expected: 1}}]\n"

func TestTextCompilesAsItsFileDoes(t *testing.T) {
	t.Setenv("HOST_VARIABLE", "of the host")
	job := "\ufeff" + oneTask + "agent: {command: x, env: {A: '${HOST_VARIABLE}'}}\nrollouts: 2\n"
	got, err := datasets.CompileText(t.Context(), "sent.yaml", []byte(job), blob.Dir(t.TempDir()))
	must(t, err)
	equal(t, "digest", got.Digest, compile(t, folder(t, files{"job.yaml": job})).Digest)
	equal(t, "variable", got.Manifest.Agent.Env["A"], "${HOST_VARIABLE}")
}

func TestTextNamesNoFile(t *testing.T) {
	here := filepath.Dir(folder(t, files{"rows.jsonl": problem("1"), "Dockerfile": "FROM scratch"}))
	nop := "agent: nop\n"
	for _, job := range []string{
		nop + "tasks: PATH/rows.jsonl",
		nop + "tasks: {from: PATH/*.jsonl, format: humaneval, image: {dir: PATH}}",
		nop + "tasks: [{files: {a: {from: PATH}}, score: {type: answer, expected: 1}}]",
		nop + "tasks: [{score: [{type: script, run: x, files: {a: {from: PATH}}}]}]",
		nop + "tasks: [{score: {type: suite, patch: {from: PATH/Dockerfile}}}]",
		nop + "tasks: [{score: {type: stdio, cases: [{input: {from: PATH/Dockerfile}}]}}]",
		nop + "environment: {image: {dir: PATH}}\n" + oneTask,
		nop + "environment: {image: {archive: PATH}}\n" + oneTask,
		nop + "overrides: {environment: {image: {dockerfile: PATH, context: PATH}}}\n" + oneTask,
		oneTask + "agent: {samples: PATH/rows.jsonl}",
		oneTask + "agent: {command: x, files: {a: {from: PATH}}}",
		oneTask + "agent: {command: x, image: {dir: PATH}}",
	} {
		// The answer must not tell what exists.
		for _, path := range []string{here, here + "/absent"} {
			blobs := t.TempDir()
			_, err := datasets.CompileText(t.Context(), "sent.yaml", []byte(strings.ReplaceAll(job, "PATH", path)), blob.Dir(blobs))
			fault, ok := errors.AsType[*tasks.InputError](err)
			if stored, _ := os.ReadDir(blobs); !ok || fault.Line != 2 || !strings.Contains(fault.Message, "rollfarm submit") || len(stored) > 0 {
				t.Errorf("%s\ngave %v and stored %v", job, err, stored)
			}
		}
	}
}

func TestCostlyTextIsRefused(t *testing.T) {
	laughs := "x-0: &a0 [a, a, a, a, a, a, a, a, a, a]\n"
	for i := range 9 {
		laughs += fmt.Sprintf("x-%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 10))
	}
	large, many := strings.Repeat("x", 1<<20), "["+strings.Repeat("{},", 100)+"]"
	for name, job := range map[string]string{
		"aliases":  laughs + oneTask,
		"cycle":    "tasks: &a [*a]",
		"text":     "x-text: &t " + large + "\ntasks: [" + strings.Repeat("{prompt: *t},", 100) + "]",
		"defaults": "score: {type: script, run: " + large + "}\ntasks: " + many,
		"parts":    "score: {run: " + large + "}\ntasks: [{score: " + many + "}]",
		"size":     oneTask + "#" + strings.Repeat(large, 4),
	} {
		_, err := datasets.CompileText(t.Context(), "sent.yaml", []byte("agent: nop\n"+job), blob.Dir(t.TempDir()))
		if !errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), "alias") && !strings.Contains(err.Error(), "larger than") {
			t.Errorf("%s: got %.300v", name, err)
		}
	}
}

func TestAServerTakesTheExamplesAndPublishedData(t *testing.T) {
	jobs, err := filepath.Glob("../examples/*/job.yaml")
	if must(t, err); len(jobs) == 0 {
		t.Fatal("there are no examples")
	}
	for _, job := range jobs {
		compile(t, job)
	}
	data, err := filepath.Abs("../../shared/data")
	must(t, err)
	for name, job := range map[string]string{
		"HumanEval.jsonl.gz": "agent: {samples: " + data + "/humaneval-gpt4.jsonl}", "gsm8k-test.jsonl": "agent: {samples: " + data + "/gsm8k-gpt3.jsonl}",
		"mbpp.jsonl": "agent: oracle\nrollouts: 10000", "apps": "agent: nop",
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := os.Stat(filepath.Join(data, name)); err != nil {
				t.Skip("needs the public datasets in ../shared/data")
			}
			blobs := blob.Dir(t.TempDir())
			c, err := datasets.Compile(t.Context(), folder(t, files{"job.yaml": job + "\ntasks: " + filepath.Join(data, name)}), blobs)
			must(t, err)
			_, err = plan.Check(t.Context(), blobs, c.Digest)
			must(t, err)
		})
	}
}
