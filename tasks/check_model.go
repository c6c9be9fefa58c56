package tasks

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
)

func (c *Checker) model(key string, m *Model) {
	if m == nil {
		c.fail(key, "a model agent has no model")
		return
	}
	c.read(key+".url", m.URL, modelURL)
	c.optional(key+".secret", m.Secret, secret)
	c.optional(key+".header", m.Header, headerName)
	c.read(key+".name", m.Name, argument)
	c.read(key+".api", m.API, choiceOf(APIChat, APICompletions))
	c.each(key+".tools", m.Tools, choiceOf(allTools...))
	if len(slices.Compact(slices.Sorted(slices.Values(m.Tools)))) < len(m.Tools) {
		c.fail(key+".tools", "one is named twice")
	}
	c.time(key+".tool_time", m.ToolTime, maxDuration)
	for _, n := range []struct {
		name     string
		value    int64
		reader   func(value) int64
		optional bool
	}{
		{"top_logprobs", m.TopLogprobs, alternativeCount, true},
		{"max_tokens", m.MaxTokens, tokenCount, true},
		{"token_budget", m.TokenBudget, tokenCount, true},
		{"concurrency", m.Concurrency, requestCount, true},
		{"max_turns", m.MaxTurns, turnCount, false},
		{"tool_output", m.ToolOutput, size(leastToolOutput, ""), false},
	} {
		if n.value != 0 || !n.optional {
			n.reader(c.value(key+"."+n.name, strconv.FormatInt(n.value, 10)))
		}
	}
	var fields map[string]json.RawMessage
	if m.Fields != "" && (!IsMetadata(m.Fields) || json.Unmarshal([]byte(m.Fields), &fields) != nil) {
		c.fail(key+".extra", "it is not a JSON object")
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if _, own := ownFields[name]; own {
			c.fail(key+".extra", "rollfarm decides the field %s", name)
		}
	}
	if fault := m.inconsistency(); fault != "" {
		c.fail(key, "%s", fault)
	}
}
