package model

import (
	"encoding/json"
	"math/rand/v2"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
)

type wireMessage struct {
	Role             string     `json:"role"`
	Content          string     `json:"content"`
	Reasoning        string     `json:"reasoning,omitempty"`
	ReasoningContent string     `json:"reasoning_content,omitempty"`
	ToolCalls        []wireCall `json:"tool_calls,omitempty"`
	ToolCallID       string     `json:"tool_call_id,omitempty"`
	extras           extras
}

type wireCall struct {
	ID       string       `json:"id"`
	Type     string       `json:"type"`
	Function wireFunction `json:"function"`
	extras   extras
}

type wireFunction struct {
	Name      string `json:"name"`
	Arguments text   `json:"arguments"`
	extras    extras
}

type wireTool struct {
	Type     string `json:"type"`
	Function Tool   `json:"function"`
}

// describe returns the tools as a request holds them, and the JSON of that.
func describe(tools []Tool) (described []wireTool, _ string) {
	for _, tool := range tools {
		described = append(described, wireTool{"function", tool})
	}
	data, _ := json.Marshal(described) // a schema is plain values
	return described, string(data)
}

// request is what differs between the requests of a conversation.
type request struct {
	messages []wireMessage
	// maxTokens is zero to leave the bound to the server.
	maxTokens int64
}

func (c *conversation) nextRequest() request {
	r := request{c.messages(), c.Model.MaxTokens}
	if left := c.Model.TokenBudget - c.generated; c.Model.TokenBudget > 0 && (r.maxTokens == 0 || left < r.maxTokens) {
		r.maxTokens = left
	}
	return r
}

// messages is the history, with the server's own fields unless it has refused them.
func (c *conversation) messages() []wireMessage {
	if c.withoutExtras {
		return c.history
	}
	messages := slices.Clone(c.history)
	for i, e := range c.extras {
		messages[i] = e.addTo(messages[i])
	}
	return messages
}

// controlTokens is the least that some servers accept.
const controlTokens = 16

// control is a request of the same shape as the next, with nothing in it that the model wrote. So a
// server that takes no results of tools, or no reasoning, whatever they hold, fails it too.
func (c *conversation) control() request {
	messages := slices.Clone(c.history[:c.opening])
	if len(c.history) == c.opening {
		return request{messages, controlTokens}
	}
	const words = "Done."
	said, told := wireMessage{Role: "assistant", Content: words}, wireMessage{Role: "user", Content: words}
	for _, m := range c.history[c.opening:] {
		if m.Reasoning != "" {
			said.Reasoning = words
		} else if m.ReasoningContent != "" {
			said.ReasoningContent = words
		} else if m.ToolCallID != "" {
			call := wireCall{ID: "control00", Type: "function",
				Function: wireFunction{Name: c.tools[0].Function.Name, Arguments: "{}"}}
			said.Content, said.ToolCalls, told.Role, told.ToolCallID = "", []wireCall{call}, "tool", call.ID
		}
	}
	return request{append(messages, said, told), controlTokens}
}

// seed is the rollout's own at first. Later requests get others, or each would draw the same noise.
func (c *conversation) seed() int64 {
	if *c.Row.Turns == 0 {
		return c.Seed
	}
	return int64(rand.NewPCG(uint64(c.Seed), uint64(*c.Row.Turns)).Uint64() >> 33)
}

func (c *conversation) encode(r request) (path string, body []byte) {
	m := c.Model
	fields := map[string]any{"model": m.Name, "seed": c.seed()}
	if m.API == tasks.APICompletions {
		path, fields["prompt"] = "completions", m.System+c.prompt
		if m.Logprobs {
			fields["logprobs"] = max(1, m.TopLogprobs) // some servers take 0 for none
		}
	} else {
		path, fields["messages"] = "chat/completions", r.messages
		if c.tools != nil {
			fields["tools"] = c.tools
		}
		if m.Logprobs {
			fields["logprobs"] = true
		}
		if m.TopLogprobs > 0 {
			fields["top_logprobs"] = m.TopLogprobs
		}
	}
	if r.maxTokens > 0 && c.newTokenField {
		fields["max_completion_tokens"] = r.maxTokens
	} else if r.maxTokens > 0 {
		fields["max_tokens"] = r.maxTokens
	}
	var extra map[string]json.RawMessage
	_ = json.Unmarshal([]byte(m.Fields), &extra) // it was checked, or is empty
	for name, value := range extra {
		if fields[name] = value; string(value) == "null" {
			delete(fields, name)
		}
	}
	body, _ = json.Marshal(fields) // text, whole numbers and JSON
	return path, body
}
