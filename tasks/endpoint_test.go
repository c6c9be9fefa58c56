package tasks_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func withEndpoints(endpoints string) (*tasks.Job, error) {
	return tasks.ParseJob("j.yaml", []byte("tasks: [{score: {type: script, run: a}}]\nagent: {command: a, endpoints: "+endpoints+"}"), nil)
}

func TestEndpoints(t *testing.T) {
	job, err := withEndpoints(`{my-llm: "http://localhost:8000/v1", b: {url: "https://example.org", secret: KEY, header: x-api-key}}`)
	if err != nil {
		t.Fatal(err)
	}
	if a := job.Agent; a.EndpointTime != 2*time.Hour || a.Endpoints["my-llm"].URL != "http://localhost:8000/v1" ||
		a.Endpoints["b"] != (tasks.Endpoint{URL: "https://example.org", Secret: "KEY", Header: "x-api-key"}) {
		t.Errorf("%+v", a)
	}
	for input, want := range map[string]string{
		`{a: "localhost:8000"}`:                             "not an http or https URL",
		`{a: "ftp://example.org"}`:                          "not an http or https URL",
		`{a: "http://*.example.org"}`:                       "not an http or https URL",
		`{a: "http://example.org:0"}`:                       "not an http or https URL",
		`{a: "http://me:sk-hush@example.org"}`:              "a password in the URL",
		`{a: {url: "http://example.org", secret: sk-hush}}`: "never the key",
		`{a: {url: "http://example.org", header: x}}`:       "add secret",
		`{a: {secret: K}}`:                                  "has no url",
		`{a b: "http://example.org"}`:                       "cannot name an endpoint",
		`{a-b: "http://x.org", A_B: "http://x.org"}`:        "would both be ROLLFARM_ENDPOINT_A_B",
	} {
		if _, err := withEndpoints(input); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%s: got %v, want %s", input, err, want)
		}
	}
}
