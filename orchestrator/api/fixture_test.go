package api

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
)

const jobText = "name: sums\ntasks: [{id: a, prompt: '2+2', score: {type: answer, expected: '4'}}]\nagent: nop\n"

// fixture is a server on loopback with real tokens, NATS, blobs and audit log. Only its farm is a stand-in.
type fixture struct {
	*server
	t    *testing.T
	url  string
	dir  string
	bus  *bus.Bus
	farm *stubFarm
}

// newFixture requires tokens, unless a change says otherwise. A test may add routes before its first request.
func newFixture(t *testing.T, changes ...func(*Config)) *fixture {
	t.Helper()
	dir := t.TempDir()
	f := &fixture{t: t, dir: dir, bus: startBus(t), farm: &stubFarm{results: store.Dir(dir).Sub("results"), submissions: map[string]orchestrator.Submission{}}}
	audit := must(access.OpenAudit(filepath.Join(dir, "audit")))(t)
	log := must(os.Create(filepath.Join(dir, "log")))(t)
	t.Cleanup(func() { _, _ = audit.Close(), log.Close() })
	config := Config{
		Farm: f.farm, Blobs: blob.NewShelf(store.Dir(dir).Sub("blobs"), blob.Dir(filepath.Join(dir, "cache"))), Store: store.Dir(dir).Sub("marks"),
		Tokens: must(access.OpenTokens(t.Context(), f.bus))(t), Audit: audit, RequireTokens: true,
		Log: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug})),
	}
	for _, change := range changes {
		change(&config)
	}
	f.server = newServer(config)
	listener := httptest.NewUnstartedServer(f.server)
	listener.Config.ConnContext = access.WithConnection
	listener.Start()
	t.Cleanup(listener.Close)
	f.url = listener.URL
	return f
}

func onLoopback(c *Config) { c.RequireTokens = false }

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func startBus(t *testing.T) *bus.Bus {
	t.Helper()
	return bustest.Open(t)
}

// caller makes requests with a token, or with none.
type caller struct {
	*fixture
	token  access.Token
	secret string
}

func (f *fixture) as(user string, role access.Role) caller {
	f.t.Helper()
	token, secret, err := f.Tokens.Create(f.t.Context(), access.Token{User: user, Role: role})
	return caller{f, token, must(secret, err)(f.t)}
}

func (f *fixture) nobody() caller { return caller{fixture: f} }

type answer struct {
	*http.Response
	body string
}

// send makes the request "METHOD /path". The body is nil, a string, an io.Reader, or a value for JSON. Headers come as name and value.
func (c caller) send(route string, body any, headers ...string) answer {
	c.t.Helper()
	var content io.Reader
	switch body := body.(type) {
	case nil:
	case string:
		content = strings.NewReader(body)
	case io.Reader:
		content = body
	default:
		content, headers = bytes.NewReader(must(json.Marshal(body))(c.t)), append(headers, "Content-Type", "application/json")
	}
	method, path, _ := strings.Cut(route, " ")
	request := must(http.NewRequestWithContext(c.t.Context(), method, c.url+path, content))(c.t)
	if c.secret != "" {
		request.Header.Set("Authorization", "Bearer "+c.secret)
	}
	for pair := range slices.Chunk(headers, 2) {
		if request.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			request.Host = pair[1]
		}
	}
	response := must(http.DefaultClient.Do(request))(c.t)
	defer func() { _ = response.Body.Close() }()
	return answer{response, string(must(io.ReadAll(response.Body))(c.t))}
}

// expect is send, for an answer of that status. A fault must be a problem with a detail.
func (c caller) expect(status int, route string, body any, headers ...string) answer {
	c.t.Helper()
	a := c.send(route, body, headers...)
	if a.StatusCode != status {
		c.t.Fatalf("%s %q as %q gave %d, want %d: %s", route, headers, c.token.User, a.StatusCode, status, a.body)
	}
	if status >= 400 && (a.Header.Get("Content-Type") != "application/problem+json" || a.detail(c.t) == "") {
		c.t.Fatalf("%s gave no problem, but %s: %s", route, a.Header.Get("Content-Type"), a.body)
	}
	return a
}

func (c caller) submitJob() string {
	c.t.Helper()
	return decode[Submitted](c.t, c.expect(http.StatusCreated, "POST /v1/jobs", jobText)).ID
}

func decode[T any](t *testing.T, a answer) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(a.body), &value); err != nil {
		t.Fatalf("%v in %s", err, a.body)
	}
	return value
}

func (a answer) detail(t *testing.T) string {
	t.Helper()
	return decode[struct{ Detail string }](t, a).Detail
}

// written returns the text of "audit" or "log".
func (f *fixture) written(name string) string {
	return string(must(os.ReadFile(filepath.Join(f.dir, name)))(f.t))
}

func (f *fixture) audited() (events []access.Event) {
	for line := range strings.Lines(f.written("audit")) {
		events = append(events, decode[access.Event](f.t, answer{body: line}))
	}
	return events
}

// stubFarm keeps jobs and runs none, since a real one needs Temporal. e2e has the real one.
type stubFarm struct {
	results store.Store

	mu          sync.Mutex
	jobs        []orchestrator.Status
	submissions map[string]orchestrator.Submission
	fault       error
}

func (s *stubFarm) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = err
}

func (s *stubFarm) submission(id string) orchestrator.Submission {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.submissions[id]
}

func (s *stubFarm) Submit(_ context.Context, in orchestrator.Submission) (orchestrator.Status, bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, job := range s.jobs {
		if in.Key != "" && job.Owner == in.Owner && s.submissions[job.ID].Key == in.Key {
			return job, false, s.fault
		}
	}
	job := orchestrator.Status{ID: fmt.Sprint("job", len(s.jobs)), Owner: in.Owner, Plan: in.Plan, State: orchestrator.StateRunning}
	s.jobs, s.submissions[job.ID] = slices.Insert(s.jobs, 0, job), in
	return job, true, s.fault
}

// find also moves the job to a state, if one is given.
func (s *stubFarm) find(id, state string) (orchestrator.Status, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.jobs, func(job orchestrator.Status) bool { return job.ID == id })
	if i < 0 {
		return orchestrator.Status{}, fs.ErrNotExist
	}
	if state != "" {
		s.jobs[i].State = state
	}
	return s.jobs[i], s.fault
}

func (s *stubFarm) Get(_ context.Context, id string) (orchestrator.Status, error) {
	return s.find(id, "")
}

func (s *stubFarm) Cancel(_ context.Context, id string) (orchestrator.Status, error) {
	return s.find(id, orchestrator.StateCancelled)
}

func (s *stubFarm) Retry(_ context.Context, id string) (orchestrator.Status, error) {
	return s.find(id, orchestrator.StateRunning)
}

func (s *stubFarm) List(context.Context) ([]orchestrator.Status, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.jobs), s.fault
}

func (s *stubFarm) Workers(context.Context) ([]schedule.WorkerStatus, error) {
	return []schedule.WorkerStatus{{ID: "w", LastFault: "cannot pull a private image"}}, nil
}

func (s *stubFarm) Results(id string) store.Store { return s.results.Sub(id) }
