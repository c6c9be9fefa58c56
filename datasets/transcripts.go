package datasets

import (
	"bytes"

	"github.com/rollfarm/rollfarm/tasks"
)

var transcripts = sideTable[transcriptRow]{
	folder:    "_transcripts",
	has:       func(r *tasks.Result) bool { return r.Transcript != nil },
	row:       toTranscriptRow,
	rolloutID: func(r *transcriptRow) string { return r.RolloutID },
	attach:    func(r *transcriptRow, to *tasks.Result) { to.Transcript = r.transcript() },
}

// transcriptRow is the Parquet schema of a transcript.
type transcriptRow struct {
	JobID     string       `parquet:"job_id,dict"`
	RolloutID string       `parquet:"rollout_id"`
	TaskID    string       `parquet:"task_id"`
	Sample    int64        `parquet:"sample"`
	Model     string       `parquet:"model,dict"`
	Tools     string       `parquet:"tools,optional,dict"`
	Messages  []messageRow `parquet:"messages,list"`
}

type messageRow struct {
	Step             string        `parquet:"step,optional"`
	Role             string        `parquet:"role"`
	Content          string        `parquet:"content"`
	Reasoning        string        `parquet:"reasoning,optional"`
	ToolCalls        []toolCallRow `parquet:"tool_calls,list"`
	ToolCallID       string        `parquet:"tool_call_id,optional"`
	FinishReason     string        `parquet:"finish_reason,optional"`
	PromptTokens     *int64        `parquet:"prompt_tokens,optional"`
	CompletionTokens *int64        `parquet:"completion_tokens,optional"`
	Logprobs         []logprobRow  `parquet:"logprobs,list"`
}

type toolCallRow struct {
	ID        string `parquet:"id"`
	Name      string `parquet:"name"`
	Arguments string `parquet:"arguments"`
}

type logprobRow struct {
	Token   string          `parquet:"token"`
	Bytes   []byte          `parquet:"bytes,optional"`
	Logprob *float64        `parquet:"logprob,optional"`
	Top     []topLogprobRow `parquet:"top,list"`
}

type topLogprobRow struct {
	Token   string   `parquet:"token"`
	Logprob *float64 `parquet:"logprob,optional"`
}

func toTranscriptRow(r *tasks.Result) (transcriptRow, int) {
	size := 0
	text := func(s string) string {
		size += 16 + len(s)
		return validText(s)
	}
	out := transcriptRow{
		JobID: text(r.JobID), RolloutID: text(r.RolloutID), TaskID: text(r.TaskID), Sample: r.Sample,
		Model: text(r.Transcript.Model), Tools: text(r.Transcript.Tools),
	}
	for _, m := range r.Transcript.Messages {
		message := messageRow{
			Step: text(m.Step), Role: text(m.Role), Content: text(m.Content), Reasoning: text(m.Reasoning), ToolCallID: text(m.ToolCallID),
			FinishReason: text(m.FinishReason), PromptTokens: m.PromptTokens, CompletionTokens: m.CompletionTokens,
		}
		for _, c := range m.ToolCalls {
			message.ToolCalls = append(message.ToolCalls, toolCallRow{text(c.ID), text(c.Name), text(c.Arguments)})
		}
		for _, l := range m.Logprobs {
			token := logprobRow{Token: text(l.Token), Bytes: l.Bytes, Logprob: l.Logprob}
			for _, top := range l.Top {
				token.Top = append(token.Top, topLogprobRow{text(top.Token), top.Logprob})
			}
			message.Logprobs = append(message.Logprobs, token)
		}
		out.Messages = append(out.Messages, message)
	}
	return out, size
}

func (r *transcriptRow) transcript() *tasks.Transcript {
	out := &tasks.Transcript{Model: r.Model, Tools: r.Tools}
	for _, m := range r.Messages {
		message := tasks.ChatMessage{
			Step: m.Step, Role: m.Role, Content: m.Content, Reasoning: m.Reasoning, ToolCallID: m.ToolCallID,
			FinishReason: m.FinishReason, PromptTokens: m.PromptTokens, CompletionTokens: m.CompletionTokens,
		}
		for _, c := range m.ToolCalls {
			message.ToolCalls = append(message.ToolCalls, tasks.ChatToolCall(c))
		}
		for _, l := range m.Logprobs {
			token := tasks.Logprob{Token: l.Token, Bytes: bytes.Clone(l.Bytes), Logprob: l.Logprob}
			for _, top := range l.Top {
				token.Top = append(token.Top, tasks.TopLogprob(top))
			}
			message.Logprobs = append(message.Logprobs, token)
		}
		out.Messages = append(out.Messages, message)
	}
	return out
}
