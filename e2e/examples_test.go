package e2e

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"

	"github.com/rollfarm/rollfarm/worker/model/modeltest"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func yamlBlocks(markdown string) (blocks []string) {
	for _, match := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(markdown, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

func TestEachExampleHasATest(t *testing.T) {
	const python = "../clients/python/tests/"
	// A test must name each of its example's programs, or else a path in its folder.
	tests := map[string]string{
		"demo": "jobs_test.go", "harbor": "harbor_test.go", "model": "examples_test.go",
		"python": python + "client/test_examples.py", "trl": python + "models/test_grpo.py",
		"harbor-provider": python + "peers/test_harbor.py", "inspect": python + "peers/test_inspect.py", "verl": python + "peers/test_verl.py",
	}
	folders, _ := filepath.Glob("../examples/*")
	if len(folders) != len(tests) {
		t.Fatalf("the examples are %v; give each a test, and list it here", folders)
	}
	for _, folder := range folders {
		name := filepath.Base(folder)
		wanted := []string{name + "/"}
		if programs, _ := filepath.Glob(folder + "/*.py"); len(programs) > 0 {
			wanted = programs
		}
		for _, used := range wanted {
			if !strings.Contains(readText(t, tests[name]), strings.TrimPrefix(used, folder+"/")) {
				t.Errorf("%s does not use %s", tests[name], used)
			}
		}
	}
}

func TestTheJobsInTheREADMEAndTheManualPass(t *testing.T) {
	t.Parallel()
	for _, page := range []string{"../README.md", "../docs/jobs.md"} {
		rows, _ := runJob(t, workertest.RuntimeName(), writeJob(t, yamlBlocks(readText(t, page))[0]))
		if passes(rows) != 4 {
			t.Errorf("the first job in %s gave %+v", page, rows)
		}
	}
}

// The server is scripted here. TestRealModel runs the example on a model.
func TestTheModelExample(t *testing.T) {
	t.Parallel()
	server := modeltest.Start(t, func(r modeltest.Request) http.HandlerFunc {
		switch prompt := r.Messages[len(r.Messages)-1].Content; {
		case strings.Contains(prompt, "12 times 12"):
			return modeltest.Say("144")
		case strings.Contains(prompt, "double"):
			return modeltest.Say("```python\ndef double(x): return x + x\n```")
		case r.Turn() == 0:
			return modeltest.Shell("echo 42 > sum.txt")
		}
		return modeltest.Say("Done.")
	})
	job := strings.Replace(readText(t, "../examples/model/job.yaml"), "http://localhost:8000/v1", server.URL, 1)
	if rows, _ := runJob(t, workertest.RuntimeName(), writeJob(t, job)); passes(rows) != 6 {
		t.Errorf("got %+v", rows)
	}
}

func TestThePublishedSchemaIsCurrentAndFitsTheDocs(t *testing.T) {
	published := readText(t, "../docs/job.schema.json")
	if published != expectExit(t, 0, "schema") {
		t.Fatal("the schema is out of date; run: bin/rollfarm schema > docs/job.schema.json")
	}
	var schema jsonschema.Schema
	if err := json.Unmarshal([]byte(published), &schema); err != nil {
		t.Fatal(err)
	}
	schema.Required = nil // the docs show parts of jobs
	resolved, err := schema.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	pages, _ := filepath.Glob("../docs/*.md")
	jobs, _ := filepath.Glob("../examples/*/job.yaml")
	checked := 0
	for _, path := range append(append(pages, "../README.md"), jobs...) {
		blocks := []string{readText(t, path)}
		if strings.HasSuffix(path, ".md") {
			blocks = yamlBlocks(blocks[0])
		}
		for _, block := range blocks {
			var job map[string]any
			// Some blocks list alternatives under one key, and some are not jobs.
			if yaml.Unmarshal([]byte(block), &job) != nil || job["tasks"] == nil && job["score"] == nil && job["environment"] == nil && job["agent"] == nil {
				continue
			}
			if err := resolved.Validate(job); err != nil {
				t.Errorf("%s:\n%s%v", path, block, err)
			}
			checked++
		}
	}
	if checked < 15 {
		t.Errorf("only %d jobs were checked", checked)
	}
}
