package tasks

import (
	"maps"
	"slices"
	"time"
)

// The APIs that a model is asked through.
const (
	APIChat        = "chat"
	APICompletions = "completions"
)

// The tools that a model may be given.
const (
	ToolShell = "shell"
	ToolRead  = "read"
	ToolWrite = "write"
)

var allTools = []string{ToolShell, ToolRead, ToolWrite}

// ModelEndpoint is the name of a model's endpoint in messages.
const ModelEndpoint = "model"

// Model is an agent that the host plays itself, by asking an OpenAI-compatible server.
// Its budgets are for one task, or for each of its steps.
type Model struct {
	Endpoint
	Name   string `json:"name"`
	API    string `json:"api"`
	System string `json:"system,omitempty"`
	// Tools is nil where the scorer decides; see ToolsFor.
	Tools []string `json:"tools"`
	// Fields is a JSON object to add to each request, or empty. A null takes a field out.
	Fields string `json:"fields,omitempty"`
	// Logprobs asks for each token's log-probability, and TopLogprobs for so many alternatives.
	Logprobs    bool  `json:"logprobs,omitempty"`
	TopLogprobs int64 `json:"top_logprobs,omitempty"`

	// MaxTokens bounds one reply, and TokenBudget all of them. Zero is no bound.
	MaxTokens   int64 `json:"max_tokens,omitempty"`
	TokenBudget int64 `json:"token_budget,omitempty"`
	MaxTurns    int64 `json:"max_turns"`
	// ToolTime bounds one call, and ToolOutput the bytes that the model sees of it.
	ToolTime   time.Duration `json:"tool_time"`
	ToolOutput int64         `json:"tool_output"`
	// Concurrency bounds the job's running rollouts, each of which has one request at a time. Zero is no bound.
	Concurrency int64 `json:"concurrency,omitempty"`
}

// ToolsFor returns the model's tools. Unless the job says, it has all where files are graded, and else none.
func (m *Model) ToolsFor(gradesFiles bool) []string {
	if m.Tools == nil && gradesFiles && m.API == APIChat {
		return allTools
	}
	return m.Tools
}

// Servers returns all that the host calls for the agent: its endpoints, or its model's.
func (a *Agent) Servers() map[string]Endpoint {
	if a.Model != nil {
		return map[string]Endpoint{ModelEndpoint: a.Model.Endpoint}
	}
	return a.Endpoints
}

// Secrets names, in order, the keys that a worker must hold to run the agent.
func (a *Agent) Secrets() []string {
	names := map[string]bool{}
	for _, endpoint := range a.Servers() {
		names[endpoint.Secret] = true
	}
	delete(names, "")
	return slices.Sorted(maps.Keys(names))
}

// Concurrency lowers a bound on running rollouts to the agent's own. Zero is no bound.
func (a *Agent) Concurrency(asked int) int {
	if m := a.Model; m != nil && m.Concurrency > 0 && (asked == 0 || int64(asked) > m.Concurrency) {
		return int(m.Concurrency)
	}
	return asked
}
