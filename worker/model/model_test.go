package model_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/model"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
)

const key = "sk-test/0123456789abcdef"

type script = func(mt.Request) http.HandlerFunc

// echo is a tool that returns its arguments.
type echo struct{}

func (echo) Tools() []model.Tool { return []model.Tool{{Name: "shell"}} }
func (echo) Call(_ context.Context, _, arguments string) (string, process.Status, error) {
	return arguments, "", nil
}

func agentFor(t *testing.T, s script) (*model.Agent, *mt.Server) {
	t.Helper()
	server := mt.Start(t, s)
	var policy egress.Policy
	policy.TrustJob(nil)
	if err := policy.AddSecret("KEY", key, "127.0.0.1"); err != nil {
		t.Fatal(err)
	}
	m := &tasks.Model{Endpoint: tasks.Endpoint{URL: server.URL + "?v=1", Secret: "KEY"}, Name: "m", API: tasks.APIChat, MaxTurns: 4}
	client, err := egress.New(policy, nil).Client("model", m.Endpoint)
	if err != nil {
		t.Fatal(err)
	}
	return &model.Agent{Model: m, Client: client, Seed: 7, EndpointTime: time.Minute, Output: 1 << 10, Row: &tasks.Result{}, Backoff: 20 * time.Millisecond}, server
}

// endOf returns the agent's status, or "error: " and the reason.
func endOf(t *testing.T, a *model.Agent, toolbox model.Toolbox) string {
	t.Helper()
	outcome, err := a.Converse(t.Context(), "", "prompt", toolbox)
	if err != nil && !errors.As(err, new(*model.Outage)) {
		t.Fatal(err)
	}
	if kept := asJSON(a.Row) + fmt.Sprint(outcome, err); strings.Contains(kept, key[10:]) {
		t.Errorf("the key is in %.1000s", kept)
	}
	if err != nil {
		return "error: " + err.Error()
	}
	return outcome.Status
}

func asJSON(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}

func expect(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got  %.2000s\nwant %s", got, want)
	}
}

func TestChatRequestAndRecord(t *testing.T) {
	a, server := agentFor(t, mt.Turns(mt.Status(200, `{"choices": [{"finish_reason": "stop", "message": {"content": "é", "reasoning_content": "hm"},
		"logprobs": {"content": [{"token": "é", "logprob": -0.5, "bytes": [195, 169], "top_logprobs": [{"token": "e", "logprob": null}]}]}}],
		"usage": {"prompt_tokens": 3, "completion_tokens": 1}}`)))
	m := a.Model
	m.System, m.Fields, m.MaxTokens, m.TokenBudget, m.Logprobs, m.TopLogprobs = "be brief", `{"temperature":0,"top_k":20}`, 100, 50, true, 1
	expect(t, endOf(t, a, nil), "exited")
	r := server.Requests()[0]
	expect(t, r.Path+" "+r.Header.Get("Authorization"), "/v1/chat/completions?v=1 Bearer "+key)
	expect(t, asJSON(r.Fields), `{"logprobs":true,"max_tokens":50,"messages":[{"content":"be brief","role":"system"},{"content":"prompt","role":"user"}],`+
		`"model":"m","seed":7,"temperature":0,"top_k":20,"top_logprobs":1}`)
	expect(t, asJSON(a.Row.Transcript.Messages[2:]), `[{"role":"assistant","content":"é","reasoning":"hm","finish_reason":"stop","prompt_tokens":3,`+
		`"completion_tokens":1,"logprobs":[{"token":"é","bytes":"w6k=","logprob":-0.5,"top":[{"token":"e","logprob":null}]}]}]`)
}

func TestPlainCompletions(t *testing.T) {
	a, server := agentFor(t, func(r mt.Request) http.HandlerFunc {
		if r.Fields["max_tokens"].(float64) > 30 {
			return mt.Status(400, `{"message": "This model's maximum context length is 40 tokens."}`)
		}
		return mt.Status(200, `{"choices": [{"text": " 4", "finish_reason": "stop",
			"logprobs": {"tokens": [" 4"], "token_logprobs": [-1], "top_logprobs": [{" 4": -1, " 5": -0.5}]}}]}`)
	})
	m := a.Model
	m.API, m.System, m.Fields, m.MaxTokens, m.Logprobs, m.TopLogprobs = tasks.APICompletions, "shots\n", `{"seed":null}`, 100, true, 1
	expect(t, endOf(t, a, nil), "exited")
	r := server.Requests()[2]
	expect(t, r.Path+asJSON(r.Fields), `/v1/completions?v=1{"logprobs":1,"max_tokens":25,"model":"m","prompt":"shots\nprompt"}`)
	expect(t, asJSON(a.Row.Transcript.Messages[2]), `{"role":"assistant","content":" 4","finish_reason":"stop",`+
		`"logprobs":[{"token":" 4","logprob":-1,"top":[{"token":" 5","logprob":-0.5}]}]}`)
	expect(t, asJSON([]*int64{a.Row.Turns, a.Row.PromptTokens}), "[1,null]")
}

func TestOddCountsDoNotFailAReply(t *testing.T) {
	for usage, want := range map[string]string{
		`{"prompt_tokens": 3.0, "completion_tokens": "2"}`: "exited [3,2]",
		`{"prompt_tokens": -1, "completion_tokens": null}`: "exited [null,null]",
		`[]`: "exited [null,null]",
	} {
		a, _ := agentFor(t, mt.Turns(mt.Status(200, `{"choices": [{"message": {"content": "4"}}], "usage": `+usage+`}`)))
		status := endOf(t, a, nil)
		expect(t, status+" "+asJSON([]*int64{a.Row.PromptTokens, a.Row.CompletionTokens}), want)
	}
}

func TestMalformedCallsAreKeptButNotSentBack(t *testing.T) {
	a, server := agentFor(t, mt.Turns(
		mt.Call("shell", `{"command": "cut`, "no such/tool", "null"),
		mt.Status(200, `{"choices": [{"message": {"tool_calls": [{"function": {"name": "shell", "arguments": {"a": 1}}}]}}],
			"usage": {"prompt_tokens": 1, "completion_tokens": 1}}`),
		mt.Say("<tool_call>{oops"),
		mt.Status(500, `{"error": {"message": "Failed to parse input at pos 3: the maximum context length"}}`),
		mt.Say("done"),
	))
	a.Model.MaxTurns = 5
	expect(t, endOf(t, a, echo{}), "exited")
	requests, seeds := server.Requests(), map[int64]bool{}
	for _, r := range requests {
		seeds[r.Seed] = true
	}
	var sent []string
	for _, m := range requests[len(requests)-1].Messages[1:] {
		sent = append(sent, fmt.Sprintf("%s %s%.21s%v", m.Role, m.ToolCallID, m.Content, m.ToolCalls))
	}
	expect(t, strings.Join(sent, "\n"), `assistant [{id0 {shell {}}} {id1 {unknown {}}}]
tool id0{"command": "cut[]
tool id1null[]
assistant [{call00002 {shell {"a": 1}}}]
tool call00002{"a": 1}[]
assistant <tool_call>{oops[]
user Error: your tool call[]
assistant []
user Error: your tool call[]`)
	expect(t, a.Row.Transcript.Messages[1].ToolCalls[0].Arguments, `{"command": "cut`)
	expect(t, fmt.Sprint(len(requests), len(seeds), *a.Row.Turns, *a.Row.PromptTokens, *a.Row.CompletionTokens), "5 5 5 31 16")
}

func TestBudgets(t *testing.T) {
	cut := mt.Reply("length", map[string]any{"content": "The answer"})
	for name, c := range map[string]struct {
		answer            http.HandlerFunc
		maxTokens, budget int64
		want              string
	}{
		"turns":                     {mt.Shell("true"), 0, 0, "turn_limit 4"},
		"tokens in all":             {mt.Shell("true"), 0, 9, "token_limit 2"},
		"tokens that are not told":  {mt.Status(200, `{"choices": [{"message": {"tool_calls": [{}]}}]}`), 0, 20, "token_limit 2"},
		"tokens of one reply":       {cut, 5, 0, "token_limit 1"},
		"the context, in mid-reply": {cut, 6, 0, "context_limit 1"},
		"text":                      {mt.Say(strings.Repeat("é", 513)), 0, 0, "output_limit 1"},
	} {
		t.Run(name, func(t *testing.T) {
			a, _ := agentFor(t, mt.Turns(c.answer))
			a.Model.MaxTokens, a.Model.TokenBudget = c.maxTokens, c.budget
			expect(t, fmt.Sprint(endOf(t, a, echo{}), " ", *a.Row.Turns), c.want)
			if last := a.Row.Transcript.Messages[1]; len(last.Content) > 1<<10 || a.Row.Truncated != (name == "text") {
				t.Errorf("kept %d bytes, truncated %v", len(last.Content), a.Row.Truncated)
			}
		})
	}
}

func TestAnEchoedKeyIsNotKept(t *testing.T) {
	a, _ := agentFor(t, mt.Turns(mt.Shell("echo "+key), mt.Status(200, `{"choices": [{"message": {"content": "\u0073`+key[1:]+`"},
		"logprobs": {"content": [{"token": "`+key[:5]+`"}, {"token": "`+key[5:]+`"}]}}]}`)))
	expect(t, endOf(t, a, echo{}), "exited")
	expect(t, a.Row.Transcript.Messages[3].Content, strings.Repeat("*", len(key)))
}
