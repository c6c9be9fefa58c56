package tasks_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func modelJob(keys string) string {
	return script + oneTask + "agent: {model: {url: 'http://localhost:8000/v1', name: m" + keys + "}}"
}

func TestModelKeys(t *testing.T) {
	plain := parse(t, modelJob("")).Agent
	equal(t, "defaults", plain, tasks.Agent{Kind: tasks.AgentModel, WallTime: 30 * time.Minute, EndpointTime: 2 * time.Hour, Model: &tasks.Model{
		Endpoint: tasks.Endpoint{URL: "http://localhost:8000/v1"}, Name: "m", API: tasks.APIChat, MaxTurns: 50, ToolTime: 2 * time.Minute, ToolOutput: 16 << 10,
	}})
	full := parse(t, modelJob(", secret: KEY, temperature: 0, top_p: .9, stop: END, extra: {top_k: 20, seed: null}, top_logprobs: 2, concurrency: 8")).Agent
	equal(t, "fields", full.Model.Fields, `{"seed":null,"stop":["END"],"temperature":0,"top_k":20,"top_p":0.9}`)
	equal(t, "logprobs", full.Model.Logprobs, true)
	equal(t, "secrets", full.Secrets(), []string{"KEY"})
	equal(t, "concurrency", []int{full.Concurrency(0), full.Concurrency(4), full.Concurrency(9), plain.Concurrency(9)}, []int{8, 4, 8, 9})

	// As a plan stores it, for scorers of files and of text.
	for keys, want := range map[string]string{
		"": "shell read write/", ", tools: none": "/", ", tools: []": "/", ", api: completions": "/", ", tools: [read, shell, read]": "shell read/shell read",
	} {
		var stored tasks.Agent
		data, err := json.Marshal(parse(t, modelJob(keys)).Agent)
		if err != nil || json.Unmarshal(data, &stored) != nil {
			t.Fatal(err)
		}
		equal(t, "the check of"+keys, new(tasks.Checker).Agent(&stored), nil)
		equal(t, "tools with"+keys, strings.Join(stored.Model.ToolsFor(true), " ")+"/"+strings.Join(stored.Model.ToolsFor(false), " "), want)
	}
}

func TestBadModelsAreRefused(t *testing.T) {
	for source, want := range map[string]string{
		"agent: {model: {url: 'http://a/v1'}}":                                 "has no name",
		"agent: {model: {name: m}}":                                            "has no url",
		"agent: {model: {name: m, url: 'http://a/v1/chat/completions'}}":       "end the URL before that",
		"agent: {model: {name: m, url: 'http://a'}, command: a}":               "exactly one",
		"agent: {model: {name: m, url: 'http://a'}, image: a}":                 "only a command agent takes image",
		"agent: {model: {name: m, url: 'http://a', tools: none}, env: {A: a}}": "with tools takes env",
		modelJob(", secret: sk-123"):                                           "never the key",
		modelJob(", header: x-api-key"):                                        "add secret",
		modelJob(", tools: [shel]"):                                            `did you mean "shell"`,
		modelJob(", api: completions, tools: shell"):                           "cannot call tools",
		modelJob(", extra: {stream: true}"):                                    "rollfarm decides",
		modelJob(", extra: {top_p: 1}, top_p: 1"):                              "extra sets this too",
		modelJob(", top_p: 2"):                                                 "at most 1",
		modelJob(", max_turns: 0"):                                             "from 1 to 10000",
	} {
		_, err := tasks.ParseJob("j.yaml", []byte(source), emptyStore{})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "sk-123") {
			t.Errorf("%q:\n got %v\nwant %s", source, err, want)
			continue
		}
		checkErrorForm(t, err)
	}
}

func TestCheckerHoldsAModelToTheSameRules(t *testing.T) {
	for want, change := range map[string]func(*tasks.Agent){
		"agent.model.url":         func(a *tasks.Agent) { a.Model.URL = "ftp://a" },
		"agent.model.secret":      func(a *tasks.Agent) { a.Model.Secret = "a b" },
		"agent.model.api":         func(a *tasks.Agent) { a.Model.API = "" },
		"agent.model.tools":       func(a *tasks.Agent) { a.Model.Tools = []string{"browse"} },
		"agent.model.max_turns":   func(a *tasks.Agent) { a.Model.MaxTurns = 0 },
		"agent.model.concurrency": func(a *tasks.Agent) { a.Model.Concurrency = -1 },
		"agent.model.tool_output": func(a *tasks.Agent) { a.Model.ToolOutput = 1 },
		"agent.model.tool_time":   func(a *tasks.Agent) { a.Model.ToolTime = 0 },
		"not a JSON object":       func(a *tasks.Agent) { a.Model.Fields = "[]" },
		"decides the field n":     func(a *tasks.Agent) { a.Model.Fields = `{"n": 2}` },
		"agent.endpoint_time":     func(a *tasks.Agent) { a.EndpointTime = 0 },
		"only a model agent":      func(a *tasks.Agent) { a.Kind, a.Command = tasks.AgentCommand, "true" },
		"only a command agent":    func(a *tasks.Agent) { a.Command = "true" },
	} {
		agent := parse(t, modelJob("")).Agent
		change(&agent)
		if err := new(tasks.Checker).Agent(&agent); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
