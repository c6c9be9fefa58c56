package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/apierror"
)

// reply is one turn of the model's.
type reply struct {
	tasks.ChatMessage
	// reasoningContent says which of its two names the server has for the reasoning.
	reasoningContent bool
	extras           replyExtras
	// unreadable says that the server could not parse what the model wrote, and so passed none of it on.
	unreadable bool
	// shortened says that a script has only the start of a reply that was too large.
	shortened bool
	// maxTokens is what the request allowed, or zero; lowered says that the server made it less than the job's.
	maxTokens int64
	lowered   bool
}

// lengthLimit tells the job's bound on tokens from the server's, as both finish with "length".
func (r *reply) lengthLimit() ending {
	if r.maxTokens == 0 || r.lowered || r.CompletionTokens != nil && *r.CompletionTokens < r.maxTokens {
		return tasks.AgentContextLimit
	}
	return tasks.AgentTokenLimit
}

// text is a string, or what servers send in place of one: a list of parts, or arguments that are already parsed.
type text string

func (t *text) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(t)) == nil {
		return nil
	}
	var parts []struct{ Type, Text string }
	if json.Unmarshal(data, &parts) != nil {
		*t = text(data)
		return nil
	}
	var joined []byte
	for _, part := range parts {
		if part.Type == "text" {
			joined = append(joined, part.Text...)
		}
	}
	*t = text(joined)
	return nil
}

type wireReply struct {
	Choices []struct {
		Text    *text `json:"text"`
		Message *struct {
			Content          text `json:"content"`
			Refusal          text `json:"refusal"`
			Reasoning        text `json:"reasoning"`
			ReasoningContent text `json:"reasoning_content"`
			ToolCalls        []struct {
				ID       text                           `json:"id"`
				Function struct{ Name, Arguments text } `json:"function"`
			} `json:"tool_calls"`
		} `json:"message"`
		FinishReason string `json:"finish_reason"`
		// A form of these or of Usage that is not known must not fail the reply.
		Logprobs json.RawMessage `json:"logprobs"`
	} `json:"choices"`
	Usage json.RawMessage `json:"usage"`
}

func parseReply(body []byte, alternatives int64) (r reply, _ error) {
	var wire wireReply
	if err := json.Unmarshal(body, &wire); err != nil || len(wire.Choices) == 0 {
		return r, errors.New("something other than a completion")
	}
	choice := wire.Choices[0]
	switch m := choice.Message; {
	case apierror.Parse(body) != nil:
		return r, errors.New("an error")
	case m != nil:
		r.Content, r.Reasoning = string(cmp.Or(m.Content, m.Refusal)), string(cmp.Or(m.ReasoningContent, m.Reasoning))
		r.reasoningContent = m.ReasoningContent != ""
		for _, call := range m.ToolCalls {
			r.ToolCalls = append(r.ToolCalls, tasks.ChatToolCall{ID: string(call.ID), Name: string(call.Function.Name), Arguments: string(call.Function.Arguments)})
		}
		r.extras = parseExtras(body, &r)
	case choice.Text != nil:
		r.Content = string(*choice.Text)
	case choice.FinishReason == "":
		return r, errors.New("a choice without a message")
	}
	r.FinishReason, r.Logprobs = choice.FinishReason, parseLogprobs(choice.Logprobs, int(alternatives))
	r.PromptTokens, r.CompletionTokens = parseUsage(wire.Usage)
	return r, nil
}

func parseUsage(data []byte) (prompt, completion *int64) {
	var wire struct {
		Prompt     json.Number `json:"prompt_tokens"`
		Completion json.Number `json:"completion_tokens"`
	}
	_ = json.Unmarshal(data, &wire) // or there are no counts
	return plausible(wire.Prompt), plausible(wire.Completion)
}

func plausible(number json.Number) *int64 {
	count, err := number.Float64()
	if err != nil || count < 0 || count > math.MaxInt32 {
		return nil
	}
	return new(int64(count))
}

// parseLogprobs reads the chat API's form, and that of plain completions.
func parseLogprobs(data []byte, alternatives int) (tokens []tasks.Logprob) {
	var wire struct {
		Content []struct {
			Token   string             `json:"token"`
			Bytes   []byte             `json:"bytes"`
			Logprob *float64           `json:"logprob"`
			Top     []tasks.TopLogprob `json:"top_logprobs"`
		} `json:"content"`
		Tokens   []string             `json:"tokens"`
		Logprobs []*float64           `json:"token_logprobs"`
		Top      []map[string]float64 `json:"top_logprobs"`
	}
	if json.Unmarshal(data, &wire) != nil {
		return nil
	}
	for _, t := range wire.Content {
		tokens = append(tokens, tasks.Logprob{Token: t.Token, Bytes: t.Bytes, Logprob: t.Logprob, Top: slices.Clone(t.Top[:min(len(t.Top), alternatives)])})
	}
	if len(tokens) > 0 || len(wire.Tokens) != len(wire.Logprobs) {
		return tokens
	}
	for i, token := range wire.Tokens {
		t := tasks.Logprob{Token: token, Logprob: wire.Logprobs[i]}
		if i < len(wire.Top) {
			top := wire.Top[i]
			names := slices.SortedFunc(maps.Keys(top), func(a, b string) int { return cmp.Or(cmp.Compare(top[b], top[a]), cmp.Compare(a, b)) })
			for _, name := range names[:min(len(names), alternatives)] {
				t.Top = append(t.Top, tasks.TopLogprob{Token: name, Logprob: new(top[name])})
			}
		}
		tokens = append(tokens, t)
	}
	return tokens
}
