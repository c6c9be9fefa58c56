package model_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
)

func TestServersWaysOfRunningOutOfContext(t *testing.T) {
	for name, answer := range map[string]http.HandlerFunc{
		"OpenAI":             mt.Status(400, `{"error": {"message": "Please reduce the length.", "code": "context_length_exceeded"}}`),
		"OpenAI, by rate":    mt.Status(429, `{"error": {"message": "Request too large for m on tokens per min"}}`),
		"vLLM":               mt.Status(400, `{"object": "error", "message": "This model's maximum context length is 8192 tokens. However, you requested 8203"}`),
		"vLLM, the prompt":   mt.Status(400, `{"error": {"message": "The decoder prompt (length 9000) is longer than the maximum model length of 8192."}}`),
		"SGLang":             mt.Status(400, `{"object": "error", "message": "The input (61709 tokens) is longer than the model\\'s context length (40960 tokens)."}`),
		"SGLang, its pool":   mt.Status(400, `{"message": "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."}`),
		"llama.cpp":          mt.Status(400, `{"error": {"message": "request (600 tokens) exceeds the available context size (512 tokens)"}}`),
		"llama.cpp, earlier": mt.Status(500, `{"error": {"type": "exceed_context_size_error"}}`),
		"Anthropic":          mt.Status(400, "input length and `max_tokens` exceed context limit: 197000 + 8192 > 200000"),
		"Gemini":             mt.Status(400, `[{"error": {"message": "The input token count (34000) exceeds the maximum number of tokens allowed (32768)."}}]`),
		"TGI":                mt.Status(422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096"),
		"with status 200":    mt.Status(200, `{"error": {"message": "too much", "type": "exceed_context_size_error"}}`),
	} {
		t.Run(name, func(t *testing.T) {
			a, server := agentFor(t, mt.Turns(mt.Shell("true"), answer))
			expect(t, fmt.Sprint(endOf(t, a, echo{}), " ", len(server.Requests())), "context_limit 2")
		})
	}
}

func TestRequestsAreFittedToTheServer(t *testing.T) {
	a, server := agentFor(t, func(r mt.Request) http.HandlerFunc {
		if r.Fields["max_tokens"] != nil {
			return mt.Status(400, `{"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}}`)
		} else if r.Fields["max_completion_tokens"] != nil {
			return mt.Status(400, `{"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large: 9000."}}`)
		}
		return mt.Say("fits")
	})
	a.Model.MaxTokens = 9000
	expect(t, fmt.Sprint(endOf(t, a, nil), " ", len(server.Requests())), "exited 3")
}

// Invariant 2: each failure comes once from a server that fails everything, and once from one that passes its control.
func TestWhoIsToBlame(t *testing.T) {
	breakOff := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "100")
		_, _ = w.Write([]byte("{"))
	}
	for name, c := range map[string]struct {
		answer        http.HandlerFunc
		reason, works string
	}{
		"a wrong key":      {mt.Status(401, `{"error": "wrong key `+key[10:]+`"}`), "401 Unauthorized; check the model's secret$", "error"},
		"no credit":        {mt.Status(429, `{"error": {"message": "Pay up.", "code": "insufficient_quota"}}`), "429 .*: Pay up.$", "error"},
		"a limit on rate":  {mt.Status(429, ""), "429 Too Many Requests$", "error"},
		"a long wait":      {mt.Status(429, "", "Retry-After", "3600"), "asks to wait 1h", "error"},
		"unavailable":      {mt.Status(503, "Loading model"), "503 .*: Loading model$", "error"},
		"a wrong name":     {mt.Status(404, `{"error": {"message": "No model m for `+key+`"}}`), `404 Not Found: No model m for \*+; check .* ends in /v1$`, "rejected"},
		"a bad request":    {mt.Status(400, `{"detail": "no"}`), "400 Bad Request: no$", "rejected"},
		"a redirect":       {mt.Status(307, "", "Location", "/elsewhere"), "307", "rejected"},
		"a crash":          {mt.Status(500, ""), "500 Internal Server Error$", "rejected"},
		"a web page":       {mt.Status(200, "<html>maximum context length"), "other than a completion: <html>", "rejected"},
		"an aborted reply": {mt.Reply("abort", nil), `ended with "abort"`, "rejected"},
		"a lack of room":   {mt.Reply("insufficient_system_resource", map[string]any{"content": "def"}), `ended with "insuff`, "rejected"},
		"no credit, by 400": {mt.Status(400, `{"error": {"message": "Your credit balance is too low"}}`),
			"too low$", "rejected"},
		"an error beside a reply": {mt.Status(200, `{"error": {"message": "died"}, "choices": [{"text": "de"}]}`),
			"died$", "rejected"},
		"an error in a choice": {mt.Status(200, `{"choices": [{"text": "de", "error": {"message": "died"}}]}`),
			"died$", "rejected"},
		"an error in a stream": {mt.Status(200, "data: {}\n\ndata: {\"error\": \"died\"}\n\n"), "died$", "rejected"},
		"overloaded, by 200": {mt.Status(200, `{"error": {"type": "overloaded_error", "message": "Busy"}}`),
			"Busy$", "error"},
		"half an answer": {breakOff, "broke off", "rejected"},
		"a flood":        {mt.Status(200, strings.Repeat(" ", 17<<20)), "larger than 16 MiB", "output_limit"},
	} {
		for _, works := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", the control passes: ", works), func(t *testing.T) {
				t.Parallel()
				a, server := agentFor(t, func(r mt.Request) http.HandlerFunc {
					if r.Turn() == 0 || works && r.IsControl() {
						return mt.Shell("poison")
					}
					return c.answer
				})
				a.Backoff = 5 * time.Millisecond
				want := "^error: the model m at 127.0.0.1:\\d+ gives no reply: .*" + c.reason
				if works && c.works != "error" {
					want = "^" + c.works + "$"
				}
				if got := endOf(t, a, echo{}); !regexp.MustCompile(want).MatchString(got) {
					t.Errorf("got %s, want %s", got, want)
				}
				for _, r := range server.Requests() {
					if r.IsControl() && strings.Contains(asJSON(r.Fields), "poison") {
						t.Errorf("a control holds the model's text: %s", asJSON(r.Fields))
					}
				}
			})
		}
	}
}

func TestTheJobsOwnMistakesAreErrors(t *testing.T) {
	for name, s := range map[string]script{
		"a wrong name": mt.Turns(mt.Status(404, "no such model")),
		"max_tokens is needed": func(r mt.Request) http.HandlerFunc {
			if r.Fields["max_tokens"] == nil {
				return mt.Status(400, "max_tokens: field required")
			}
			return mt.Say("")
		},
		"reasoning is not taken back": func(r mt.Request) http.HandlerFunc {
			if strings.Contains(asJSON(r.Fields), "reasoning_content") {
				return mt.Status(400, "property 'reasoning_content' is unsupported")
			}
			return mt.Reply("tool_calls", map[string]any{"reasoning_content": "hm", "tool_calls": []any{map[string]any{}}})
		},
		"a template without tool results": mt.Turns(mt.Shell("true"), mt.Status(400, "roles must alternate")),
	} {
		a, _ := agentFor(t, s)
		if got := endOf(t, a, echo{}); !strings.HasPrefix(got, "error: ") {
			t.Errorf("%s: %s", name, got)
		}
	}
}

func TestAPrivateAddressNeedsPermission(t *testing.T) {
	a, server := agentFor(t, mt.Turns(mt.Say("")))
	var err error
	if a.Client, err = egress.New(egress.Policy{}, nil).Client("model", tasks.Endpoint{URL: server.URL}); err != nil {
		t.Fatal(err)
	}
	if got := endOf(t, a, nil); !strings.Contains(got, "--allow-private 127.0.0.1:") || len(server.Requests()) > 0 {
		t.Errorf("%s, after %d requests", got, len(server.Requests()))
	}
}

func TestEndpointTime(t *testing.T) {
	for want, s := range map[string]script{
		"^endpoint_timeout$": func(r mt.Request) http.HandlerFunc {
			if r.IsControl() {
				return mt.Say("")
			}
			return mt.Hang
		},
		"^error: .*did not answer in time": mt.Turns(mt.Hang),
		"^error: .*429":                    mt.Turns(mt.Status(429, "", "Retry-After", "30")),
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			a, _ := agentFor(t, s)
			a.EndpointTime, a.Backoff = time.Second, 2*time.Millisecond
			if got := endOf(t, a, nil); !regexp.MustCompile(want).MatchString(got) {
				t.Error(got)
			}
		})
	}
}

func TestRetryAfterIsHonoured(t *testing.T) {
	for name, header := range map[string]func(time.Time) string{
		"seconds": func(time.Time) string { return "2" },
		"a date":  func(at time.Time) string { return at.Add(time.Second).UTC().Format(http.TimeFormat) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var due atomic.Pointer[time.Time]
			a, server := agentFor(t, func(mt.Request) http.HandlerFunc {
				if at := time.Now().Add(2 * time.Second); due.CompareAndSwap(nil, &at) {
					return mt.Status(429, "", "Retry-After", header(at))
				} else if early := time.Until(*due.Load()); early > 0 {
					t.Errorf("asked again %v too early", early)
				}
				return mt.Say("")
			})
			expect(t, fmt.Sprint(endOf(t, a, nil), " ", len(server.Requests())), "exited 2")
		})
	}
}

func TestALimitOnRateIsWaitedOutWhileOthersGetThrough(t *testing.T) {
	var refusals atomic.Int64
	var neighbour func()
	a, _ := agentFor(t, func(r mt.Request) http.HandlerFunc {
		if r.Fields["model"] == nil || refusals.Add(1) > 20 {
			return mt.Say("")
		}
		neighbour()
		return mt.Status(429, "", "Retry-After", "0")
	})
	neighbour = func() {
		if response, err := a.Client.Post(t.Context(), "chat/completions", []byte("{}")); err == nil {
			_ = response.Body.Close()
		}
	}
	expect(t, endOf(t, a, nil), "exited")
}

func TestStoppingIsNoOutage(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	a, _ := agentFor(t, func(mt.Request) http.HandlerFunc { cancel(); return mt.Hang })
	if _, err := a.Converse(ctx, "", "prompt", nil); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}
