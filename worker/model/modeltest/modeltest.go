// Package modeltest gives tests a scripted OpenAI-compatible server on loopback.
package modeltest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
)

// Request is what the server was sent.
type Request struct {
	Path     string         `json:"-"`
	Header   http.Header    `json:"-"`
	Fields   map[string]any `json:"-"`
	Seed     int64
	Messages []Message
}

// Message is one of a request's.
type Message struct {
	Role, Content string
	ToolCallID    string `json:"tool_call_id"`
	ToolCalls     []struct {
		ID       string
		Function struct{ Name, Arguments string }
	} `json:"tool_calls"`
}

// Turn counts the replies that the request holds.
func (r Request) Turn() (n int) {
	for _, m := range r.Messages {
		if m.Role == "assistant" {
			n++
		}
	}
	return n
}

// IsControl reports whether the request is only to see that the server works.
func (r Request) IsControl() bool { return r.Fields["max_tokens"] == 16.0 }

// Server records its requests.
type Server struct {
	// URL ends in /v1.
	URL string

	mu       sync.Mutex
	requests []Request
}

// Start serves until the test ends.
func Start(t testing.TB, script func(Request) http.HandlerFunc) *Server {
	s := &Server{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body json.RawMessage
		request := Request{Path: r.URL.RequestURI(), Header: r.Header}
		if json.NewDecoder(r.Body).Decode(&body) != nil {
			return // its client was killed
		}
		_ = json.Unmarshal(body, &request) // content that is a list of parts is only in Fields
		if json.Unmarshal(body, &request.Fields) != nil {
			t.Errorf("a malformed request: %.500s", body)
		}
		s.mu.Lock()
		s.requests = append(s.requests, request)
		s.mu.Unlock()
		script(request)(w, r)
	}))
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	s.URL = server.URL + "/v1"
	return s
}

// Requests returns those so far.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Turns is a script that gives each turn its answer, and all later turns the last.
func Turns(answers ...http.HandlerFunc) func(Request) http.HandlerFunc {
	return func(r Request) http.HandlerFunc { return answers[min(r.Turn(), len(answers)-1)] }
}

// Status answers with a body as it is, and with headers given as name and value.
func Status(code int, body string, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(header, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(code)
		_, _ = w.Write([]byte(body))
	}
}

// Hang gives no answer.
func Hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// Reply answers with a message, for 10 tokens of prompt and 5 of its own.
func Reply(finishReason string, message map[string]any) http.HandlerFunc {
	body, _ := json.Marshal(map[string]any{
		"choices": []any{map[string]any{"message": message, "finish_reason": finishReason}},
		"usage":   map[string]int{"prompt_tokens": 10, "completion_tokens": 5},
	})
	return Status(http.StatusOK, string(body))
}

// Say ends the conversation with some text.
func Say(text string) http.HandlerFunc { return Reply("stop", map[string]any{"content": text}) }

// Call calls tools, given as name and arguments.
func Call(pairs ...string) http.HandlerFunc {
	var calls []any
	for pair := range slices.Chunk(pairs, 2) {
		calls = append(calls, map[string]any{"id": fmt.Sprint("id", len(calls)), "function": map[string]string{"name": pair[0], "arguments": pair[1]}})
	}
	return Reply("tool_calls", map[string]any{"content": nil, "tool_calls": calls})
}

// Shell calls the shell.
func Shell(command string) http.HandlerFunc {
	arguments, _ := json.Marshal(map[string]string{"command": command})
	return Call("shell", string(arguments))
}
