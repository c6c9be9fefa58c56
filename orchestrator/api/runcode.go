package api

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/lane"
)

// addRunCode adds SandboxFusion's routes. They are free of the limit on rate, since verl takes a 429 for a failed test.
func (s *server) addRunCode() {
	run := fallible(s, s.runCode)
	ping := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `"pong"`)
	})
	r := rule{role: access.User, maxBody: lane.MaxProgram, streamed: true, unmetered: true, quiet: true}
	s.handle("POST /run_code", r, run)
	s.handle("GET /v1/ping", r, ping)
	r.pathToken = "token"
	s.handle("POST /t/{token}/run_code", r, run)
	s.handle("GET /t/{token}/v1/ping", r, ping)

	for _, op := range []*huma.Operation{{
		Method: http.MethodPost, Path: "/run_code", OperationID: "runCode", Summary: "Run code, as SandboxFusion does",
		RequestBody: &huma.RequestBody{Content: jsonOf[lane.RunCodeRequest](s)},
		Responses:   map[string]*huma.Response{"200": {Description: "How it ended", Content: jsonOf[lanewire.Outcome](s)}},
	}, {
		Method: http.MethodGet, Path: "/v1/ping", OperationID: "ping", Summary: `Answer "pong", as SandboxFusion does`,
		Responses: map[string]*huma.Response{"200": {Description: "pong", Content: media("application/json", &huma.Schema{Type: huma.TypeString})}},
	}} {
		op.Description, op.Security = "Takes the role `user`. The path may start with `/t/TOKEN`.", []map[string][]string{{"token": {}}}
		op.Responses["default"] = problemResponse(s)
		s.huma.OpenAPI().AddOperation(op)
	}
}

func (s *server) runCode(w http.ResponseWriter, r *http.Request) error {
	ctx := r.Context()
	err := s.Lane.RunCode(ctx, access.From(ctx), r.Body, func(outcome lane.Result) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.FormatInt(outcome.Size, 10))
		_, _ = io.Copy(w, outcome)
	})
	if err == nil {
		return nil
	}
	return s.asTimeout(ctx, w, err)
}

// asTimeout gives the one status that verl tries again to all that is worth another try.
func (s *server) asTimeout(ctx context.Context, w http.ResponseWriter, err error) error {
	p := s.asProblem(ctx, laneProblem(err))
	if p.Status == http.StatusServiceUnavailable || errors.Is(err, lane.ErrBusy) {
		w.Header().Set("Retry-After", "1")
		return problem(http.StatusGatewayTimeout, "%s", p.Detail)
	}
	return p
}
