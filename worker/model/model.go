// Package model plays the model agent: it holds a conversation with an
// OpenAI-compatible server from the host, and has the model's tool calls run.
package model

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
)

// Bounds on one rollout's transcript, in bytes. Too much text ends the model; log-probabilities are only left out.
const (
	maxText     = 32 << 20
	maxLogprobs = 64 << 20
)

// Outage is a failure that the model had no part in. It earns no reward at all.
type Outage struct{ Reason string }

func (o *Outage) Error() string { return o.Reason }

// ending is a model that has met a limit, by the name of its agent_status. Its work is graded.
type ending string

func (e ending) Error() string { return string(e) }

// Tool describes one to the model. Parameters is a JSON schema.
type Tool struct {
	Name        string         `json:"name"`
	Description string         `json:"description"`
	Parameters  map[string]any `json:"parameters"`
}

// Toolbox runs a model's calls.
type Toolbox interface {
	Tools() []Tool
	// Call returns what the model is told, of a malformed call too. A limit that
	// is not empty ends the model. An error is the sandbox's.
	Call(ctx context.Context, name, arguments string) (output string, limit process.Status, err error)
}

// Agent is the model of one rollout. It is not safe for concurrent use.
type Agent struct {
	Model  *tasks.Model
	Client *egress.Client
	Seed   int64
	// EndpointTime bounds the waiting of one conversation, and Output the text of one reply.
	EndpointTime time.Duration
	Output       int64
	// Row gets the transcript and the counts as they grow, so that it has them whatever happens.
	Row *tasks.Result
	// Backoff is the first wait after a failure. Zero means half a second.
	Backoff time.Duration
	// Script, if set, gives the replies, and no request is sent.
	Script *Script

	textBytes, logprobBytes int
	// uncounted says that some reply came without its counts, so that sums would mislead.
	uncounted bool
	// newTokenField says that the server wants max_completion_tokens for max_tokens.
	newTokenField bool
	// withoutExtras says that the server refused a request that held its own fields.
	withoutExtras bool
}

// Outcome is how a conversation ended.
type Outcome struct {
	// Completion is the text of the last reply.
	Completion string
	Status     string
}

// conversation is one task, or one step of it.
type conversation struct {
	*Agent
	step, prompt string
	toolbox      Toolbox
	tools        []wireTool
	// history is what the server is sent. Its first opening messages are all that the model had no hand in.
	history []wireMessage
	opening int
	callIDs map[string]bool
	// extras belong to the replies in history, by their place in it.
	extras map[int]replyExtras

	turn, generated int64
	waitLeft        time.Duration
	outcome         Outcome
}

// Converse gives the model a prompt. With a nil toolbox, its first reply is its last.
// The error is an *Outage, the context's or the toolbox's.
func (a *Agent) Converse(ctx context.Context, step, prompt string, toolbox Toolbox) (Outcome, error) {
	c := &conversation{Agent: a, step: step, prompt: prompt, toolbox: toolbox, waitLeft: a.EndpointTime, callIDs: map[string]bool{}}
	c.extras = map[int]replyExtras{}
	c.open()
	err := c.run(ctx)
	if limit, met := errors.AsType[ending](err); met {
		c.outcome.Status, err = string(limit), nil
	} else if err == nil {
		c.outcome.Status = string(process.Exited)
	}
	return c.outcome, err
}

func (c *conversation) open() {
	if c.Row.Transcript == nil {
		c.Row.Transcript = &tasks.Transcript{Model: c.Model.Name}
	}
	if c.Row.Turns == nil {
		c.Row.Turns = new(int64)
	}
	if c.toolbox != nil {
		c.tools, c.Row.Transcript.Tools = describe(c.toolbox.Tools())
	}
	if c.Model.System != "" {
		c.tell("system", c.Model.System, "")
	}
	c.tell("user", c.prompt, "")
	c.opening = len(c.history)
}

// callMarker is how chat templates open a call. In a reply's text, it is a call that the server could not read.
var callMarker = regexp.MustCompile(`(?m)^\s*(<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)`)

const unreadableCall = "Error: your tool call could not be parsed, and nothing was run. Call the tool again, with its arguments as one JSON object."

func (c *conversation) run(ctx context.Context) error {
	for ; c.turn < c.Model.MaxTurns; c.turn++ {
		r, err := c.ask(ctx)
		if err != nil {
			return err
		}
		if err := c.hear(&r); err != nil {
			return err
		}
		switch {
		case c.toolbox != nil && len(r.ToolCalls) > 0:
			err = c.runCalls(ctx, r.ToolCalls)
		case r.FinishReason == "length":
			return r.lengthLimit()
		case c.toolbox != nil && (r.unreadable || callMarker.MatchString(r.Content)):
			c.tell("user", unreadableCall, "")
		case r.unreadable:
			return ending(tasks.AgentRejected)
		default:
			return nil
		}
		if err != nil {
			return err
		}
		if c.Model.TokenBudget > 0 && c.generated >= c.Model.TokenBudget {
			return ending(tasks.AgentTokenLimit)
		}
	}
	return ending(tasks.AgentTurnLimit)
}

func (c *conversation) runCalls(ctx context.Context, calls []tasks.ChatToolCall) error {
	for _, call := range calls {
		output, limit, err := c.toolbox.Call(ctx, call.Name, call.Arguments)
		if err != nil {
			return fmt.Errorf("run the model's call of %s: %w", call.Name, err)
		}
		if c.tell("tool", output, call.ID); limit != "" {
			return ending(limit)
		} else if c.textBytes > maxText {
			return c.overflow()
		}
	}
	return nil
}

func (c *conversation) overflow() error {
	c.Row.Truncated = true
	return ending(process.OutputLimit)
}
