package model

import (
	"slices"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// Script stands in for a model's server, with the replies of an earlier rollout.
type Script struct {
	// left is what follows the last reply that was given.
	left []tasks.ChatMessage
	// status is how the last conversation ended, which its replies do not always tell.
	status string
}

// NewScript takes a row that has a transcript.
func NewScript(row *tasks.Result) *Script {
	return &Script{left: row.Transcript.Messages, status: row.AgentStatus}
}

// askEndings are those that a request can meet in place of a reply.
var askEndings = []string{
	tasks.AgentEndpointTimeout, tasks.AgentTokenLimit, tasks.AgentContextLimit, tasks.AgentRejected, string(process.OutputLimit),
}

// next is ask, without a server.
func (s *Script) next(c *conversation) (reply, error) {
	i := slices.IndexFunc(s.left, func(m tasks.ChatMessage) bool { return m.Role == "assistant" && m.Step == c.step })
	switch {
	case i >= 0:
	case len(s.left) > 0 && s.left[len(s.left)-1].Step != c.step:
		return reply{}, ending(tasks.AgentRejected) // a later step's status takes the place of this one
	case slices.Contains(askEndings, s.status):
		return reply{}, ending(s.status)
	default:
		return reply{}, &Outage{"the transcript has no further reply of the model's"}
	}
	r := reply{ChatMessage: s.left[i], maxTokens: c.nextRequest().maxTokens}
	r.ToolCalls, s.left = slices.Clone(r.ToolCalls), s.left[i+1:]
	if len(s.left) > 0 {
		r.unreadable = s.left[0].Role == "user" && s.left[0].Content == unreadableCall && textSize(r.ChatMessage) == 0
		return r, nil
	}
	r.lowered = s.status == tasks.AgentContextLimit
	r.unreadable = textSize(r.ChatMessage) == 0 && r.FinishReason == "" && s.status != string(process.Exited)
	r.shortened = s.status == string(process.OutputLimit) && len(r.ToolCalls) == 0
	return r, nil
}
