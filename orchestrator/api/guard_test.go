package api

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// sayWho stands for the fleet's handler.
var sayWho = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	_, _ = io.WriteString(w, access.From(r.Context()).User)
})

func TestEachRouteTakesItsRoles(t *testing.T) {
	f := newFixture(t, func(c *Config) { c.Fleet = sayWho })
	const read, write, admin = "viewer user admin", "user admin", "admin"
	allowed := map[string]string{
		"GET /healthz": "nobody viewer user worker admin", "GET /metrics": read, "GET /openapi.json": read, "GET /v1/workers": read,
		"GET /v1/jobs": read, "GET /v1/jobs/{id}": read, "GET /v1/jobs/{id}/files": read, "GET /v1/jobs/{id}/files/{name}": read,
		"GET /v1/jobs/{id}/files/{table}/{name}": read, "GET /v1/jobs/{id}/results": read,
		"POST /v1/jobs": write, "POST /v1/jobs/{id}/cancel": write, "POST /v1/jobs/{id}/retry": write,
		"POST /v1/blobs/missing": write, "PUT /v1/blobs/{digest}": write,
		"GET /v1/tokens": admin, "POST /v1/tokens": admin, "DELETE /v1/tokens/{id}": admin,
		"GET /v1/fleet/blobs/x": "worker admin",

		"GET /": "nobody viewer user worker admin", "GET /v1/whoami": "nobody viewer user worker admin",
		"GET /v1/jobs/{id}/overview": read, "GET /v1/jobs/{id}/grid": read, "GET /v1/jobs/{id}/rollouts/{rollout}": read, "GET /v1/jobs/{id}/compare/{other}": read,
	}
	callers := map[string]caller{"nobody": f.nobody()}
	for _, role := range access.Roles {
		callers[string(role)] = f.as("ann", role)
	}
	document := callers["viewer"].expect(200, "GET /openapi.json", nil)
	if strings.Contains(document.body, "$schema") || !strings.Contains(document.body, "application/problem+json") {
		t.Errorf("the document has $schema links, or no errors: %s", document.body)
	}
	for path, methods := range decode[struct{ Paths map[string]map[string]any }](t, document).Paths {
		for method := range methods {
			if route := strings.ToUpper(method) + " " + path; allowed[route] == "" {
				t.Errorf("say here who may use %s", route)
			}
		}
	}
	for route, roles := range allowed {
		for name, c := range callers {
			refusal := map[bool]int{true: 401, false: 403}[name == "nobody"]
			if !slices.Contains(strings.Fields(roles), name) {
				c.expect(refusal, route, nil)
			} else if a := c.send(route, nil); a.StatusCode == 401 || a.StatusCode == 403 || a.StatusCode >= 500 {
				t.Errorf("%s as %s gave %d: %s", route, name, a.StatusCode, a.body)
			}
		}
	}
	callers["admin"].expect(404, "GET /docs", nil)
	if a := callers["user"].expect(405, "GET /v1/blobs/"+blob.Digest(nil), nil); a.Header.Get("Allow") != "PUT" {
		t.Errorf("Allow is %q", a.Header.Get("Allow"))
	}
}

func TestARouteWithoutARoleIsClosed(t *testing.T) {
	f := newFixture(t)
	f.handle("GET /new", rule{}, sayWho)
	f.as("root", access.Admin).expect(403, "GET /new", nil)
}

func TestWebPagesCannotDriveALoopbackServer(t *testing.T) {
	f := newFixture(t, onLoopback)
	port := f.url[strings.LastIndex(f.url, ":"):]
	for _, headers := range [][]string{
		nil, {"Host", "localhost" + port}, {"Host", "[::1]" + port}, {"Origin", f.url, "Sec-Fetch-Site", "same-origin"}, {"Sec-Fetch-Site", "none"},
	} {
		if job := decode[Submitted](t, f.nobody().expect(201, "POST /v1/jobs", jobText, headers...)); job.Owner != "local" {
			t.Errorf("the owner is %q", job.Owner)
		}
	}
	for _, headers := range [][]string{
		{"Host", "rebound.example" + port}, {"Host", "localhost.example"}, {"Host", "127.0.0.1.example"},
		{"Host", "rebound.example" + port, "Origin", "http://rebound.example" + port, "Sec-Fetch-Site", "same-origin"},
		{"Origin", "https://page.example"}, {"Origin", "null"}, {"Origin", "http://127.0.0.1:1"},
		{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"},
	} {
		for _, route := range []string{"GET /v1/jobs", "POST /v1/jobs", "OPTIONS /v1/jobs", "GET /healthz"} {
			f.nobody().expect(403, route, jobText, headers...)
		}
	}
	f.nobody().expect(401, "GET /v1/jobs", nil, "X-Forwarded-For", "192.0.2.1")
	// A token that is given counts, and a wrong one is no way to be the admin.
	f.as("vi", access.Viewer).expect(403, "POST /v1/jobs", jobText)
	f.nobody().expect(401, "GET /v1/jobs", nil, "Authorization", "Bearer wrong")
}

func TestWithTokensOnlyChangesMustBeOfTheSameOrigin(t *testing.T) {
	ann := newFixture(t).as("ann", access.User)
	ann.expect(201, "POST /v1/jobs", jobText, "Host", "farm.example", "Origin", "https://farm.example")
	ann.expect(200, "GET /v1/jobs", nil, "Sec-Fetch-Site", "cross-site")
	ann.expect(403, "POST /v1/jobs", jobText, "Sec-Fetch-Site", "cross-site")
	ann.expect(403, "POST /v1/jobs", jobText, "Origin", "https://page.example")
}

func TestLimits(t *testing.T) {
	f := newFixture(t, func(c *Config) { c.MaxJobBytes, c.MaxBlobBytes, c.Fleet = 200, 200, sayWho })
	root, large := f.as("root", access.Admin), strings.Repeat("#", 201)
	for _, route := range []string{"POST /v1/jobs", "PUT /v1/blobs/" + blob.Digest([]byte(large))} {
		// With a length, and without.
		for _, body := range []any{large, io.MultiReader(strings.NewReader(large))} {
			if detail := root.expect(413, route, body).detail(t); !strings.Contains(detail, "200 B") {
				t.Errorf("%s does not name its limit: %s", route, detail)
			}
		}
	}
	root.expect(204, "PUT /v1/blobs/"+blob.Digest([]byte(large[1:])), large[1:])

	f = newFixture(t, func(c *Config) { c.Rate, c.Fleet = 0.001, sayWho })
	root = f.as("root", access.Admin)
	root.expect(200, "GET /v1/jobs", nil)
	if wait := f.as("root", access.Admin).expect(429, "GET /v1/jobs", nil).Header.Get("Retry-After"); len(wait) < 3 {
		t.Errorf("Retry-After is %q, want about 1000", wait)
	}
	f.as("ann", access.User).expect(200, "GET /v1/jobs", nil)
	root.expect(200, "GET /healthz", nil)
	root.expect(200, "POST /v1/fleet/x", strings.Repeat("#", 2*defaultMaxBody))
}

func TestFailedLoginsAreSlowedWithoutLockingOthersOut(t *testing.T) {
	f := newFixture(t)
	f.failedLogins = access.NewLimiter(0.001, 3)
	wrong, ann, gone := caller{fixture: f, secret: "wrong"}, f.as("ann", access.User), f.as("gone", access.User)
	must(f.Tokens.Revoke(t.Context(), gone.token.ID))(t)
	for range 3 {
		if a := wrong.expect(401, "GET /v1/jobs", nil); a.Header.Get("WWW-Authenticate") == "" {
			t.Error("a 401 names no scheme")
		}
	}
	wrong.expect(429, "GET /v1/jobs", nil)
	ann.expect(200, "GET /v1/jobs", nil)
	gone.expect(401, "GET /v1/jobs", nil)
}

func TestRevokingOnOneServerEndsATunnelOnAnother(t *testing.T) {
	ended := make(chan error, 1)
	f := newFixture(t, func(c *Config) {
		c.Fleet = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			conn, err := websocket.Accept(w, r, nil)
			if err == nil {
				_, _, _ = conn.Read(r.Context())
				_, err = conn.CloseNow(), context.Cause(r.Context())
			}
			ended <- err
		})
	})
	other := must(access.OpenTokens(t.Context(), f.bus))(t)
	token, secret, err := other.Create(t.Context(), access.Token{User: "host", Role: access.Worker})
	header := http.Header{"Authorization": {"Bearer " + must(secret, err)(t)}}
	conn, _, err := websocket.Dial(t.Context(), f.url+"/v1/fleet/connect", &websocket.DialOptions{HTTPHeader: header})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.CloseNow() }()
	must(other.Revoke(t.Context(), token.ID))(t)
	select {
	case err := <-ended:
		if !errors.Is(err, access.ErrRevoked) {
			t.Errorf("the tunnel ended with %v", err)
		}
	case <-time.After(time.Minute):
		t.Fatal("the tunnel outlived its token")
	}
	caller{fixture: f, secret: secret}.expect(401, "GET /v1/fleet/connect", nil)
	if events := f.audited(); len(events) != 2 || events[0].Status != 101 || events[1].TokenID != token.ID {
		t.Errorf("the audit log has %+v", events)
	}
}

func TestAuditHasChangesAndRefusalsAndNothingHoldsAToken(t *testing.T) {
	f := newFixture(t)
	f.handle("POST /t/{token}/run", rule{role: access.User, pathToken: "token"}, sayWho)
	root, ann := f.as("root", access.Admin), f.as("ann", access.User)
	made := decode[NewToken](t, root.expect(201, "POST /v1/tokens", TokenRequest{User: "bob", Role: access.User}))
	bob, id := caller{f, made.Token, made.Secret}, ann.submitJob()
	ann.expect(200, "GET /v1/jobs/"+id, nil)
	bob.expect(404, "GET /v1/jobs/"+id, nil)
	bob.expect(403, "GET /v1/tokens", nil)
	bob.expect(404, "POST /v1/jobs/"+bob.secret+"/cancel", nil)
	f.nobody().expect(200, "POST /t/"+bob.secret+"/run", nil)
	f.nobody().expect(404, "POST /t/"+bob.secret+"/typo", nil)
	root.expect(404, "DELETE /v1/tokens/"+bob.secret, nil)
	root.expect(200, "DELETE /v1/tokens/"+made.ID, nil)
	f.nobody().expect(401, "GET /v1/jobs", nil)

	var got []string
	for _, e := range f.audited() {
		if got = append(got, strings.Join([]string{e.User, e.Action, e.Target, e.Outcome}, "|")); e.Remote != "127.0.0.1" {
			t.Errorf("%+v has not the client's address", e)
		}
	}
	want := []string{
		"root|POST /v1/tokens|" + made.ID + "|done", "ann|POST /v1/jobs|" + id + "|done", "bob|GET /v1/jobs/{id}|" + id + "|refused",
		"bob|GET /v1/tokens||refused", "bob|POST /v1/jobs/{id}/cancel|rf_...|refused", "bob|POST /t/{token}/run||done",
		"root|DELETE /v1/tokens/{id}||refused", "root|DELETE /v1/tokens/{id}|" + made.ID + "|done", "|GET /v1/jobs||refused",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the audit log has\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	metrics := root.expect(200, "GET /metrics", nil).body
	if !strings.Contains(metrics, `rollfarm_http_requests_total{code="404",route="GET /v1/jobs/{id}"} 1`) || strings.Contains(metrics, id) {
		t.Errorf("the metrics are not by route:\n%s", metrics)
	}
	everything := f.written("audit") + f.written("log") + metrics + root.expect(200, "GET /v1/tokens", nil).body
	if !strings.Contains(f.written("log"), "/t/{token}/run") || strings.Contains(everything, bob.secret) || strings.Contains(everything, root.secret) {
		t.Errorf("a request is not logged, or a token is:\n%s", everything)
	}
}
