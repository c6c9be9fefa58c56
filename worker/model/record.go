package model

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// overhead is what a message, a call or a token is taken to cost beyond its text, in bytes.
const overhead = 64

// tell adds a message that is not the model's.
func (c *conversation) tell(role, text, callID string) {
	text = strings.ToValidUTF8(text, "\uFFFD")
	c.history = append(c.history, wireMessage{Role: role, Content: text, ToolCallID: callID})
	c.keep(tasks.ChatMessage{Role: role, Content: text, ToolCallID: callID})
}

func (c *conversation) keep(m tasks.ChatMessage) {
	m.Step = c.step
	c.textBytes += overhead + textSize(m)
	c.Row.Transcript.Messages = append(c.Row.Transcript.Messages, m)
}

func textSize(m tasks.ChatMessage) int {
	size := len(m.Content) + len(m.Reasoning)
	for _, call := range m.ToolCalls {
		size += overhead + len(call.ID) + len(call.Name) + len(call.Arguments)
	}
	return size
}

// hear adds a reply of the model's. It fails if that is too large to go on from.
func (c *conversation) hear(r *reply) (err error) {
	r.Role = "assistant"
	c.count(r)
	if c.redact(r) {
		r.Logprobs = nil // their tokens would spell the key
	}
	if size := textSize(r.ChatMessage); r.shortened || c.Output > 0 && int64(size) > c.Output || c.textBytes+size > maxText {
		room := max(0, maxText-c.textBytes)
		if c.Output > 0 {
			room = int(min(int64(room), c.Output))
		}
		r.Content = shorten(r.Content, room)
		r.Reasoning, r.ToolCalls, r.Logprobs = shorten(r.Reasoning, room-len(r.Content)), nil, nil
		err = c.overflow()
	}
	for _, token := range r.Logprobs {
		c.logprobBytes += overhead + len(token.Token) + len(token.Bytes)
		for _, top := range token.Top {
			c.logprobBytes += overhead/2 + len(top.Token)
		}
	}
	if c.logprobBytes > maxLogprobs {
		r.Logprobs, c.Row.Truncated = nil, true
	}
	c.nameCalls(r.ToolCalls)
	c.outcome.Completion = r.Content
	if size := r.extras.size(); size > 0 && err == nil {
		c.extras[len(c.history)] = r.extras
		c.textBytes += size
	}
	c.history = append(c.history, r.echo())
	c.keep(r.ChatMessage)
	return err
}

func shorten(text string, size int) string {
	return strings.ToValidUTF8(text[:min(len(text), size)], "")
}

// count takes a token for four bytes where the server does not tell, but only toward the budget.
func (c *conversation) count(r *reply) {
	*c.Row.Turns++
	if r.CompletionTokens != nil {
		c.generated += *r.CompletionTokens
	} else {
		c.generated += int64(1 + textSize(r.ChatMessage)/4)
	}
	if r.PromptTokens == nil || r.CompletionTokens == nil {
		c.uncounted = c.uncounted || !r.unreadable
	} else if c.Row.PromptTokens == nil {
		c.Row.PromptTokens, c.Row.CompletionTokens = new(*r.PromptTokens), new(*r.CompletionTokens)
	} else {
		*c.Row.PromptTokens += *r.PromptTokens
		*c.Row.CompletionTokens += *r.CompletionTokens
	}
	if c.uncounted {
		c.Row.PromptTokens, c.Row.CompletionTokens = nil, nil
	}
}

// redact reports whether the reply held the key.
func (c *conversation) redact(r *reply) (found bool) {
	texts := []*string{&r.Content, &r.Reasoning, &r.FinishReason}
	for i := range r.ToolCalls {
		texts = append(texts, &r.ToolCalls[i].ID, &r.ToolCalls[i].Name, &r.ToolCalls[i].Arguments)
	}
	var spelled strings.Builder
	for _, token := range r.Logprobs {
		spelled.WriteString(token.Token)
	}
	for _, text := range append(texts, new(spelled.String())) {
		clean := c.Client.RedactReply(*text)
		*text, found = clean, found || clean != *text
	}
	r.FinishReason = shorten(r.FinishReason, overhead)
	return found
}

// nameCalls gives an id to each call that lacks one of its own. Mistral's templates take only nine letters and digits.
func (c *conversation) nameCalls(calls []tasks.ChatToolCall) {
	for i := range calls {
		for n := len(c.callIDs); calls[i].ID == "" || c.callIDs[calls[i].ID]; n++ {
			calls[i].ID = fmt.Sprintf("call%05d", n)
		}
		c.callIDs[calls[i].ID] = true
	}
}

var functionName = regexp.MustCompile(`^[\w-]{1,64}$`)

// echo is the reply as later requests hold it. Servers refuse a whole request for one malformed call, so those are mended.
func (r *reply) echo() wireMessage {
	m := wireMessage{Role: r.Role, Content: r.Content}
	if r.reasoningContent {
		m.ReasoningContent = r.Reasoning
	} else {
		m.Reasoning = r.Reasoning
	}
	for _, call := range r.ToolCalls {
		var object map[string]json.RawMessage
		if json.Unmarshal([]byte(call.Arguments), &object) != nil || object == nil {
			call.Arguments = "{}"
		}
		if !functionName.MatchString(call.Name) {
			call.Name = "unknown"
		}
		m.ToolCalls = append(m.ToolCalls, wireCall{ID: call.ID, Type: "function",
			Function: wireFunction{Name: call.Name, Arguments: text(call.Arguments)}})
	}
	return m
}
