package tasks

import (
	"encoding/json"
	"maps"
	"math"
	"net/url"
	"slices"
	"strings"
	"time"
)

const (
	defaultMaxTurns   = 50
	defaultToolTime   = 2 * time.Minute
	defaultToolOutput = 16 << 10
	// defaultCompletionTokens replaces the 16 that servers assume for plain completions.
	defaultCompletionTokens = 1024

	leastToolOutput = 256
	maxFields       = 1 << 20
)

var (
	tokenCount       = integer(1, math.MaxInt32)
	turnCount        = integer(1, 10_000)
	alternativeCount = integer(0, 20)
	requestCount     = integer(1, 1_000_000)

	// ownFields are those of a request that `extra` may not set, and what to do instead.
	ownFields = map[string]string{
		"model": "use name", "messages": "use system and the task's prompt", "prompt": "use system and the task's prompt",
		"tools": "use the model's own key", "logprobs": "use the model's own key", "top_logprobs": "use the model's own key",
		"max_tokens": "use the model's own key", "max_completion_tokens": "use max_tokens, which is sent as that where the server asks",
		"n": "use rollouts", "stream": "remove it", "echo": "remove it",
	}
)

func model(v value) *Model {
	m := &Model{API: APIChat, MaxTurns: defaultMaxTurns, ToolTime: defaultToolTime, ToolOutput: defaultToolOutput}
	faults, fields, extra := v.d.faults, map[string]any{}, map[string]any{}
	set := v.object(keys{
		"url":          into(&m.URL, modelURL),
		"secret":       into(&m.Secret, secret),
		"header":       into(&m.Header, headerName),
		"name":         into(&m.Name, argument),
		"api":          into(&m.API, choiceOf(APIChat, APICompletions)),
		"system":       into(&m.System, textOrFile),
		"tools":        into(&m.Tools, tools),
		"temperature":  func(v value) { fields["temperature"] = nonNegative(v) },
		"top_p":        func(v value) { fields["top_p"] = probability(v) },
		"stop":         func(v value) { fields["stop"] = append([]string{}, listOf(text)(v)...) },
		"extra":        into(&extra, extraFields),
		"logprobs":     into(&m.Logprobs, yesOrNo),
		"top_logprobs": into(&m.TopLogprobs, alternativeCount),
		"max_tokens":   into(&m.MaxTokens, tokenCount),
		"token_budget": into(&m.TokenBudget, tokenCount),
		"max_turns":    into(&m.MaxTurns, turnCount),
		"tool_time":    into(&m.ToolTime, duration),
		"tool_output":  into(&m.ToolOutput, size(leastToolOutput, "")),
		"concurrency":  into(&m.Concurrency, requestCount),
	})
	if v.d.faults > faults {
		return m
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if _, twice := extra[name]; twice {
			set[name].fail("extra sets this too; remove one of the two")
		}
	}
	if maps.Copy(fields, extra); len(fields) > 0 {
		data, _ := json.Marshal(fields) // plain values and finite numbers
		m.Fields = string(data)
	}
	if m.API == APICompletions && m.MaxTokens == 0 {
		m.MaxTokens = defaultCompletionTokens
	}
	m.Logprobs = m.Logprobs || m.TopLogprobs > 0
	if fault := m.inconsistency(); fault != "" {
		v.fail("%s", fault)
	}
	return m
}

// inconsistency says what is wrong with keys that are each right, or is empty.
func (m *Model) inconsistency() string {
	switch {
	case m.URL == "":
		return "the model has no url; add one, like http://localhost:8000/v1"
	case m.Name == "":
		return "the model has no name; add the one that its server lists at /models"
	case m.Header != "" && m.Secret == "":
		return "a header carries a secret; add secret or remove it"
	case m.API == APICompletions && len(m.Tools) > 0:
		return "plain completions cannot call tools; remove tools, or use api: chat"
	case len(m.Fields) > maxFields:
		return "stop and extra pass " + formatSize(maxFields) + "; shorten them"
	}
	return ""
}

func modelURL(v value) string {
	s := endpointURL(v)
	if u, err := url.Parse(s); err == nil && strings.HasSuffix(strings.TrimSuffix(u.Path, "/"), "/completions") {
		v.fail("rollfarm adds /chat/completions or /completions itself; end the URL before that, like http://localhost:8000/v1")
	}
	return s
}

func probability(v value) float64 {
	n, unit, ok := v.quantity()
	if !ok || unit != "" || n <= 0 || n > 1 {
		v.fail("%s is not allowed here; write a number above 0 and at most 1", v.found())
		return 0
	}
	return n
}

func tools(v value) []string {
	choices := allTools
	if v.isScalar() {
		choices = slices.Concat(allTools, []string{"none"})
	}
	named := listOf(choiceOf(choices...))(v)
	return slices.DeleteFunc(slices.Clone(allTools), func(tool string) bool { return !slices.Contains(named, tool) })
}

func extraFields(v value) map[string]any {
	fields := map[string]any{}
	for _, e := range v.entries() {
		if advice, own := ownFields[e.name]; own {
			e.key.fail("rollfarm decides this field; %s", advice)
		}
		fields[e.name] = plain(e.value)
	}
	return fields
}
