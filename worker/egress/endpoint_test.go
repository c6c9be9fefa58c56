package egress

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

const key = "sk-hush/1234+5678"

// model opens a session whose one endpoint is the handler, behind TLS, and returns its URL.
func model(t *testing.T, budget time.Duration, handler http.HandlerFunc) (*world, *Session, string) {
	var policy Policy
	if err := policy.AddSecret("KEY", key+"\n", "example.com"); err != nil {
		t.Fatal(err)
	}
	w := newWorld(t, policy, httptest.NewTLSServer(handler))
	w.backoff = 8 * time.Millisecond
	s := w.open(Grant{EndpointTime: budget, Endpoints: map[string]tasks.Endpoint{"llm": {URL: "https://example.com/v1?v=2", Secret: "KEY"}}})
	return w, s, s.Env["ROLLFARM_ENDPOINT_LLM"]
}

func post(t *testing.T, to, body string) int {
	response, err := http.Post(to, "application/json", strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, response.Body)
	discard(response)
	return response.StatusCode
}

func TestEndpointIsConfinedAndKeepsItsKey(t *testing.T) {
	var reached atomic.Int64
	w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
		reached.Add(1)
		auth := r.Header.Get("Authorization")
		if auth != "Bearer "+key || r.Host != "example.com" || r.URL.Query().Get("v") != "2" || r.Header.Get("Range") != "" {
			t.Errorf("the server got %s %s %v", r.Host, r.URL, r.Header)
		}
		var body io.WriteCloser
		switch r.URL.Path {
		case "/v1/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			body = gzip.NewWriter(w)
		case "/v1/deflate":
			w.Header().Set("Content-Encoding", "deflate")
			body = zlib.NewWriter(w)
		case "/v1/redirect":
			http.Redirect(w, r, "https://other.example/?k="+url.QueryEscape(key), http.StatusTemporaryRedirect)
			return
		case "/v1/garbage":
			body, _, _ = http.NewResponseController(w).Hijack()
		default:
			w.Header().Set("X-Echo", auth)
			_, _ = fmt.Fprint(w, auth, strings.ReplaceAll(auth, "/", `\/`))
			return
		}
		_, _ = io.WriteString(body, auth+"\r\n\r\n")
		_ = body.Close()
	})
	address := strings.TrimSuffix(inside, "/v1")
	if len(s.Env) != 1 || address == inside {
		t.Fatalf("the variables are %v", s.Env)
	}
	for _, path := range []string{"/", "/v1x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/v1/%252e%252e/admin", "/v1/..;/admin", `/v1/..\admin`, "//other.example/v1"} {
		if answer := w.exchange(address, get(path)); !strings.HasPrefix(answer, "HTTP/1.1 403") || reached.Load() > 0 {
			t.Fatalf("%s: %s", path, answer)
		}
	}
	for path, want := range map[string]string{
		"/v1": "X-Echo: Bearer ****", "/v1/models/a%2Fb": "200 OK", "http://other.example/v1/a": "200 OK",
		"/v1/gzip": "Bearer ****", "/v1/deflate": "502", "/v1/redirect": "307", "/v1/garbage": "502",
	} {
		answer := w.exchange(address, strings.Replace(get(path), "Host:", "Authorization: Bearer none\r\nRange: bytes=9-12\r\nAccept-Encoding: gzip\r\nHost:", 1))
		if !strings.Contains(answer, want) || strings.Contains(answer, "hush") {
			t.Errorf("%s: %s", path, answer)
		}
	}
	if looked := w.seen(&w.looked); strings.Contains(looked, "other") {
		t.Errorf("looked up %s", looked)
	}
}

func TestKeyIsFoundAcrossPieces(t *testing.T) {
	var got bytes.Buffer
	write := func(piece []byte) error { _, err := got.Write(piece); return err }
	err := newRedactor(key).copy(write, iotest.OneByteReader(strings.NewReader("sk-"+key+key+" sk-h")))
	if want := "sk-" + strings.Repeat("*", 2*len(key)) + " sk-h"; err != nil || got.String() != want {
		t.Errorf("got %q, %v", &got, err)
	}
}

func TestSecretsGoOnlyWhereTheOperatorSays(t *testing.T) {
	for _, c := range []struct {
		to, url, secret string
		ok              bool
	}{
		{"example.com", "https://example.com/v1", "KEY", true},
		{"example.com", "https://example.com/v1", "HOME", false},
		{"example.com", "https://example.com.other.example/v1", "KEY", false},
		{"example.com", "http://example.com/v1", "KEY", false},
		{"example.com:80", "http://example.com/v1", "KEY", true},
		{"example.com:443", "https://example.com:444/v1", "KEY", false},
		{"localhost", "http://localhost:8000", "KEY", true},
	} {
		var policy Policy
		if err := policy.AddSecret("KEY", key, c.to); err != nil {
			t.Fatal(err)
		}
		if err := policy.Check(map[string]tasks.Endpoint{"a": {URL: c.url, Secret: c.secret}}); (err == nil) != c.ok {
			t.Errorf("%v: %v", c, err)
		}
	}
}

func TestPrivateEndpointNeedsPermission(t *testing.T) {
	w := newWorld(t, Policy{}, hello())
	s := w.open(Grant{EndpointTime: time.Hour, Endpoints: map[string]tasks.Endpoint{"a": {URL: "http://inside.example"}}})
	post(t, w.real(s.Env["ROLLFARM_ENDPOINT_A"]), "")
	if err := s.Outage(t.Context()); err == nil || !strings.Contains(err.Error(), "--allow-private") || w.seen(&w.dialled) != "" {
		t.Errorf("%v, having dialled %q", err, w.seen(&w.dialled))
	}
}

func TestEndpointStreamsAndPausesWithinItsBudget(t *testing.T) {
	w, s, inside := model(t, time.Second, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			_, _ = io.WriteString(w, "data: first\n")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	})
	before := s.Waiting()
	response, err := http.Get(w.real(inside))
	if err != nil {
		t.Fatal(err)
	}
	defer discard(response)
	stream := bufio.NewReader(response.Body)
	if line, _ := stream.ReadString('\n'); line != "data: first\n" || before || !s.Waiting() {
		t.Errorf("got %q; waiting before %v, and now %v", line, before, s.Waiting())
	}
	if _, err := io.ReadAll(stream); err == nil || s.Waiting() || post(t, w.real(inside), "") != http.StatusForbidden {
		t.Errorf("the budget did not end the waiting: %v", err)
	}
	if err := s.Outage(t.Context()); err != nil {
		t.Errorf("stalling earned %v", err)
	}
}

func TestOnlyAnEndpointThatStaysDownIsAnOutage(t *testing.T) {
	// The server fails with status when the request holds the trigger, or for its first few.
	for _, c := range []struct {
		name, trigger  string
		first          int64
		status, passed int
		outage         bool
	}{
		{"context overflow", "/", 0, 400, 400, false},
		{"brief trouble", "never", 3, 503, 200, false},
		{"brief rate limit", "never", 3, 429, 200, false},
		{"down", "/", 0, 503, 503, true},
		{"crashed", "/", 0, 500, 500, true},
		{"out of quota", "/", 0, 429, 429, true},
		{"bad key", "/", 0, 401, 401, true},
		{"drops connections", "/", 0, 0, 502, true},
		{"a body that crashes it", "bad-body", 0, 500, 500, false},
		{"a body too large for the rate", "bad-body", 0, 429, 429, false},
		{"a body that drops the connection", "bad-body", 0, 0, 502, false},
		{"a path that crashes it", "bad-path", 0, 500, 500, false},
		{"a forbidden path", "bad-path", 0, 403, 403, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var count atomic.Int64
			w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if count.Add(1) > c.first && !strings.Contains(r.URL.Path+string(body), c.trigger) {
					return
				} else if c.status == 0 {
					panic(http.ErrAbortHandler)
				}
				w.WriteHeader(c.status)
			})
			passed := post(t, w.real(inside)+"/bad-path", "bad-body")
			if err := s.Outage(t.Context()); passed != c.passed || (err != nil) != c.outage {
				t.Errorf("the agent got %d; outage: %v", passed, err)
			}
		})
	}
}

func TestAModelThatWorkedIsTheControl(t *testing.T) {
	w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); !bytes.Contains(body, []byte("ours")) {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	post(t, w.real(inside)+"/messages", `{"model": "ours"}`)
	if status, err := post(t, w.real(inside)+"/messages", `{"model": "theirs"}`), s.Outage(t.Context()); status != 403 || err != nil {
		t.Errorf("got %d and %v", status, err)
	}
}

func TestRetryAfterIsHonoured(t *testing.T) {
	var count atomic.Int64
	w, _, inside := model(t, time.Hour, func(w http.ResponseWriter, _ *http.Request) {
		if count.Add(1) == 1 {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	})
	began := time.Now()
	if status := post(t, w.real(inside), ""); status != 200 || time.Since(began) < time.Second {
		t.Errorf("got %d after %v", status, time.Since(began))
	}
}

func TestAnEndpointThatNeverAnswersIsAnOutageThoughTheAgentGivesUp(t *testing.T) {
	ctx, giveUp := context.WithCancel(t.Context())
	w, s, inside := model(t, time.Hour, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		giveUp()
		<-r.Context().Done()
	})
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, w.real(inside), nil)
	response, _ := http.DefaultClient.Do(request)
	discard(response)
	if s.Outage(t.Context()) == nil {
		t.Error("there was no outage")
	}
}

func TestAKeyThatCouldBeOrdinaryTextStaysInBodies(t *testing.T) {
	for secret, hidden := range map[string]bool{
		"EMPTY": false, "x": false, "123": false, "a1/b2+c": false, "not-needed": false, "Not_needed-here": false, "Token dummy": false,
		"a1b2c3d4": true, "not.needed": true, "sixteen-letters_": true, "Token a1b2c3d4": true,
	} {
		t.Run(secret, func(t *testing.T) {
			word := secret[strings.LastIndexByte(secret, ' ')+1:]
			stars := strings.Repeat("*", len(word))
			code := "print(" + word + ")"
			want := code
			if hidden {
				want = "print(" + stars + ")"
			}
			var policy Policy
			if err := policy.AddSecret("KEY", secret, "example.com"); err != nil {
				t.Fatal(err)
			}
			w := newWorld(t, policy, httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Type", "text/plain")
				w.Header().Set("Echo", word)
				_, _ = io.WriteString(w, code)
			})))
			s := w.open(Grant{EndpointTime: time.Hour, Endpoints: map[string]tasks.Endpoint{"llm": {URL: "https://example.com", Secret: "KEY"}}})
			answer := w.exchange(s.Env["ROLLFARM_ENDPOINT_LLM"], get("/"))
			for _, part := range []string{"\r\n\r\n" + want, "Content-Type: text/plain\r\n", "Echo: " + stars + "\r\n"} {
				if !strings.Contains(answer, part) {
					t.Errorf("%q is not in %q", part, answer)
				}
			}
		})
	}
}
