package tasks_test

import (
	"encoding/json"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"

	"github.com/rollfarm/rollfarm/tasks"
)

// bySchema says what the job schema has against a job file.
func bySchema(t *testing.T, source string) error {
	t.Helper()
	var schema jsonschema.Schema
	data, _ := json.Marshal(tasks.JobSchema(emptyStore{}.Formats()))
	if err := json.Unmarshal(data, &schema); err != nil {
		t.Fatal(err)
	}
	resolved, err := schema.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	var job any
	if err := yaml.Unmarshal([]byte(source), &job); err != nil {
		t.Fatal(err)
	}
	return resolved.Validate(job)
}

// parse holds every job of these tests to the schema too.
func TestSchemaAcceptsEachSpelling(t *testing.T) {
	for _, source := range []string{
		nop + "tasks: {from: t.csv, format: Human-Eval, image: {dockerfile: '{id}/Dockerfile'}, columns: {environment: {limits: {memory: ram}}}}",
		nop + "tasks: [{id: 7, metadata: {a: [{b: [1]}]}, score: {type: stdio, language: C++, cases: {input: 1, output: 2}}}]",
		nop + oneTask + "score: [{type: answer, expected: 4, extract: 'is (\\d+)', weight: '2'}]\nseed:\nenvironment: {network: none}",
		script + oneTask + "agent: {model: {url: 'http://localhost/v1', name: m, tools: none}}",
		script + oneTask + "agent: {model: {url: 'http://localhost/v1', name: m, tools: [shell]}}\nx-notes: [1]",
	} {
		parse(t, source)
	}
}

func TestSchemaRefusesWhatTheDecoderDoes(t *testing.T) {
	for _, source := range []string{
		script + oneTask,
		minimal + "rollout: 2",
		minimal + "rollouts: [2]",
		minimal + "environment: {limits: {memry: 1GiB}}",
		minimal + "environment: {isolation: docker}",
		minimal + "environment: debian",
		nop + "tasks: [{score: [{type: script, run: x, files: {a: {form: b}}}]}]",
		script + oneTask + "agent: {model: {url: 'http://localhost/v1', name: m, tools: [none]}}",
	} {
		_, err := tasks.ParseJob("j.yaml", []byte(source), emptyStore{})
		if refusal := bySchema(t, source); err == nil || refusal == nil {
			t.Errorf("%s\nthe decoder says %v, and the schema %v", source, err, refusal)
		}
	}
}
