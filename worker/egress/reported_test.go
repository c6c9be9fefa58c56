package egress

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

const (
	token    = "data: {\"choices\": [{\"delta\": {\"content\": \"error\"}}]}\n\n"
	noCredit = `{"error": {"type": "invalid_request_error", "message": "Your credit balance is too low."}}`
	overload = "event: message_start\ndata: {}\n\nevent: error\ndata: {\"error\": {\"type\": \"overloaded_error\"}}\n\n"
)

// answerWith sends each event by itself, so that the proxy meets an error after it has passed on the first.
func answerWith(w http.ResponseWriter, status int, body string) {
	if strings.Contains(body, "data:") {
		w.Header().Set("Content-Type", "text/event-stream")
	}
	w.WriteHeader(status)
	for event := range strings.SplitAfterSeq(body, "\n\n") {
		_, _ = io.WriteString(w, event)
		w.(http.Flusher).Flush()
	}
}

// Invariant 2: each error comes once from a server that fails everything, and once for the agent's request alone.
func TestErrorsThatTheStatusDoesNotTell(t *testing.T) {
	tokens := strings.Repeat(token, 2*maxPeek/len(token))
	for name, c := range map[string]struct {
		status     int
		body, path string
	}{
		"Anthropic's credit": {400, noCredit, "/messages"},
		"Anthropic's limit":  {400, `{"error": {"message": "You have reached your specified API usage limits."}}`, ""},
		"OpenAI's limit": {400, `{"error": {"message": "Stop.", "code": "billing_hard_limit_reached"}}`,
			"/responses"},
		"LiteLLM's budget": {400, `{"error": {"message": "ExceededBudget: User=a over budget"}}`, ""},
		"Gemini's key":     {400, `[{"error": {"code": 400, "message": "API key expired."}}]`, ""},
		"vLLM":             {200, "data: {\"error\": {\"message\": \"Died\", \"code\": 400}}\n\ndata: [DONE]\n\n", ""},
		"vLLM, late": {200, tokens + "data: {\"error\": {\"message\": \"EngineCore died\", \"code\": 500}}",
			"/completions"},
		"Anthropic's event": {200, overload, "/messages"},
		"OpenRouter, late":  {200, tokens + "data: {\"choices\": [{\"finish_reason\": \"error\"}]}\n\n", ""},
		"OpenRouter, whole": {200, "\n \n{\n\"error\": {\"code\": 502, \"message\": \"Provider returned error\"}}",
			""},
	} {
		for _, down := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", down: ", down), func(t *testing.T) {
				t.Parallel()
				streams := strings.Contains(c.body, "data:")
				w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body)
					if strings.Contains(string(body), "poison") || down && asksForStream(call{body: body}) == streams {
						answerWith(w, c.status, c.body)
					}
				})
				request := fmt.Sprintf(`{"model": "m", "stream": %v, "messages": ["poison"]}`, streams)
				response, err := http.Post(w.real(inside)+cmp.Or(c.path, "/chat/completions"), "",
					strings.NewReader(request))
				if err != nil {
					t.Fatal(err)
				}
				defer discard(response)
				if got, _ := io.ReadAll(response.Body); response.StatusCode != c.status || string(got) != c.body {
					t.Errorf("the agent got %d %.200q", response.StatusCode, got)
				}
				if err := s.Outage(t.Context()); (err != nil) != down {
					t.Errorf("outage: %v", err)
				}
			})
		}
	}
}

func TestAnAgentCannotPutAnErrorInTheControl(t *testing.T) {
	const words = "Your credit balance is too low"
	for name, c := range map[string]struct {
		path, model, version string
		status               int
	}{
		"by its model":            {"/messages", words, "", 400},
		"by a model without gaps": {"/messages", "insufficient_quota", "", 400},
		"by its path":             {"/billing/messages", "m", "", 400},
		"by its version":          {"/messages", "m", words, 400},
		"by its model, in a 200":  {"/messages", words, "", 200},
		"by a model that is none": {"/messages", "none", "", 200},
		"on a tool's path":        {"/rpc", "m", "", 200},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
				var request struct{ Model string }
				_ = json.NewDecoder(r.Body).Decode(&request)
				echo := fmt.Sprint("no model ", request.Model, " at ", r.URL.Path, " in ",
					r.Header.Get("Anthropic-Version"))
				answerWith(w, c.status, fmt.Sprintf(`{"error": {"code": 400, "message": %q}}`, strings.ToUpper(echo)))
			})
			body := strings.NewReader(fmt.Sprintf(`{"model": %q, "messages": [{}]}`, c.model))
			request, _ := http.NewRequest(http.MethodPost, w.real(inside)+c.path, body)
			request.Header.Set("Anthropic-Version", c.version)
			response, err := http.DefaultClient.Do(request)
			discard(response)
			if err := cmp.Or(err, s.Outage(t.Context())); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestAnErrorAtAStreamsStartIsTriedAgain(t *testing.T) {
	var count atomic.Int64
	w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, _ *http.Request) {
		if count.Add(1) < 3 {
			answerWith(w, 200, overload)
		} else {
			answerWith(w, 200, token)
		}
	})
	response, err := http.Post(w.real(inside)+"/messages", "", strings.NewReader(`{"stream": true}`))
	if err != nil {
		t.Fatal(err)
	}
	defer discard(response)
	if got, _ := io.ReadAll(response.Body); string(got) != token || s.Outage(t.Context()) != nil {
		t.Errorf("the agent got %q", got)
	}
}

func TestAModelWhoseStreamFailedIsNoControl(t *testing.T) {
	w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "broken") {
			answerWith(w, 200, strings.Repeat(token, 2*maxPeek/len(token))+overload)
		}
	})
	for _, name := range []string{"broken", "ours", "broken"} {
		post(t, w.real(inside)+"/messages", `{"stream": true, "messages": [{}], "model": "`+name+`"}`)
	}
	if err := s.Outage(t.Context()); err != nil {
		t.Error(err)
	}
}
