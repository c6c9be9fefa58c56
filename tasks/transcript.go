package tasks

// The values of Result.AgentStatus that only a model has.
const (
	AgentContextLimit = "context_limit"
	AgentTokenLimit   = "token_limit"
	AgentTurnLimit    = "turn_limit"
	// AgentEndpointTimeout is a model that spent its endpoint_time on a server that works.
	AgentEndpointTimeout = "endpoint_timeout"
	// AgentRejected is a server that works, and fails on what the model wrote.
	AgentRejected = "rejected"
)

// Transcript is all that a model was told and said in one rollout.
type Transcript struct {
	Model string `json:"model"`
	// Tools is the JSON of the tools that it was offered, or empty.
	Tools    string        `json:"tools,omitempty"`
	Messages []ChatMessage `json:"messages,omitempty"`
}

// ChatMessage is one message of a transcript. Only the model's own have the fields from Reasoning on.
type ChatMessage struct {
	// Step names the task's step, if it has steps. Each is a conversation of its own.
	Step    string `json:"step,omitempty"`
	Role    string `json:"role"` // system, user, assistant or tool
	Content string `json:"content"`
	// ToolCallID is the call that a tool's message answers.
	ToolCallID string `json:"tool_call_id,omitempty"`

	Reasoning        string         `json:"reasoning,omitempty"`
	ToolCalls        []ChatToolCall `json:"tool_calls,omitempty"`
	FinishReason     string         `json:"finish_reason,omitempty"`
	PromptTokens     *int64         `json:"prompt_tokens,omitempty"`
	CompletionTokens *int64         `json:"completion_tokens,omitempty"`
	Logprobs         []Logprob      `json:"logprobs,omitempty"`
}

// ChatToolCall has its Arguments as the model wrote them, which need not be JSON.
type ChatToolCall struct {
	ID        string `json:"id"`
	Name      string `json:"name"`
	Arguments string `json:"arguments"`
}

// Logprob describes one token of a reply. Bytes tells apart tokens that are only part of a character.
type Logprob struct {
	Token   string       `json:"token"`
	Bytes   []byte       `json:"bytes,omitempty"`
	Logprob *float64     `json:"logprob"`
	Top     []TopLogprob `json:"top,omitempty"`
}

// TopLogprob is one of the likeliest tokens at a place.
type TopLogprob struct {
	Token   string   `json:"token"`
	Logprob *float64 `json:"logprob"`
}
