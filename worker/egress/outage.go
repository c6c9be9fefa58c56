package egress

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// With the default backoff these come to about 15 seconds, and a minute.
	tries            = 6
	rateLimitedTries = 8
	// LongestRetryAfter is the most that a server may ask for and not count as down.
	LongestRetryAfter = 5 * time.Minute
	// controlBackoffs is how long a control may take, in backoffs: a minute.
	controlBackoffs = 120
)

// failure is a request that got no proper answer, by a fault not yet assigned.
type failure struct {
	path, model string
	post, chat  bool
	version     string // Anthropic's API answers no request without one
	reason      string
	// down says that a control failed too.
	down bool
}

// patience returns how many tries an outcome deserves; zero means that it is an answer.
func patience(response *http.Response, err error) int {
	if IsRefusal(err) {
		return 1
	} else if err != nil {
		return tries
	}
	switch code := response.StatusCode; {
	case code == http.StatusTooManyRequests:
		return rateLimitedTries
	case code == http.StatusUnauthorized, code == http.StatusPaymentRequired, code == http.StatusForbidden:
		return 1
	case code >= 500 && code != http.StatusNotImplemented && code != http.StatusHTTPVersionNotSupported:
		return tries
	}
	return 0
}

// persist sends c until it gets an answer or runs out of tries, and returns the last outcome.
func (e *endpoint) persist(ctx context.Context, c call) (*http.Response, error) {
	for try := 1; ctx.Err() == nil; try++ {
		e.judging.Lock()
		known := e.current()
		e.judging.Unlock()

		response, err := e.send(ctx, c)
		limit := patience(response, err)
		if limit == 0 {
			e.recover(c, response.StatusCode)
			return response, nil
		}
		if ctx.Err() != nil && err != nil {
			if try == 1 {
				e.suspect(c, "it did not answer")
			}
			break
		} else if err != nil {
			e.suspect(c, err.Error())
		} else {
			e.suspect(c, fmt.Sprintf("it answered %d %s", response.StatusCode, http.StatusText(response.StatusCode)))
		}
		wait := e.delay(response, try)
		if try >= limit || wait > LongestRetryAfter || known != nil && known.down {
			e.judge(ctx)
			return response, err
		}
		discard(response)
		sleep(ctx, wait)
	}
	return nil, ctx.Err()
}

func (e *endpoint) delay(response *http.Response, try int) time.Duration {
	return Delay(e.session.gateway.backoff, response, try)
}

// Delay is how long to wait after a failed try, counting from 1: as Retry-After
// asks, or else twice as long each time. The response may be nil.
func Delay(backoff time.Duration, response *http.Response, try int) time.Duration {
	wait := backoff << (try - 1)
	wait += rand.N(wait/4 + 1)
	if response != nil {
		after := response.Header.Get("Retry-After")
		if seconds, err := strconv.ParseFloat(after, 64); err == nil && seconds >= 0 {
			return max(backoff, time.Duration(min(seconds, 1e6)*float64(time.Second)))
		} else if at, err := http.ParseTime(after); err == nil {
			return max(wait, time.Until(at))
		}
	}
	return wait
}

func (e *endpoint) current() *failure {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.failure
}

func (e *endpoint) suspect(c call, reason string) {
	u := useOf(c)
	f := &failure{path: u.path, model: u.model, chat: u.chat, post: c.method == http.MethodPost, version: c.header.Get("Anthropic-Version"), reason: e.secrets.text(reason)}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure == nil || !e.failure.down {
		e.failure = f
	}
}

// recover forgets a failure once the same path answers again.
func (e *endpoint) recover(c call, status int) {
	if status/100 == 2 && c.method == http.MethodPost {
		e.session.gateway.answered.add(e.url.String(), c)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if f := e.failure; f != nil && f.path == c.url.Path && (status/100 == 2 || !f.down) {
		e.failure = nil
	}
}

// judge settles the last failure: either the server is down, or the request was to blame.
func (e *endpoint) judge(ctx context.Context) {
	e.judging.Lock()
	defer e.judging.Unlock()
	f := e.current()
	if f == nil || f.down {
		return
	}
	var verdict *failure
	if !e.works(ctx, *f) {
		verdict = new(*f)
		verdict.down = true
	}
	if ctx.Err() == nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.failure = verdict
	}
}

// works sends a control: a request for one token, with none of the agent's text,
// and with a path and a model that have worked before, if any have.
func (e *endpoint) works(ctx context.Context, f failure) bool {
	worked, proven := e.session.gateway.answered.like(e.url.String(), f.path)
	if !proven {
		status, ok := e.control(ctx, f)
		if usual := e.usualChat(f); !ok && status != 0 && f != usual {
			status, _ = e.control(ctx, usual)
			return status/100 == 2
		}
		return ok
	}
	status, ok := e.control(ctx, f.at(worked))
	// A healthy path that is not for chats may crash on one, so another must decide.
	if status == http.StatusInternalServerError && !worked.chat {
		f.chat = f.chat && f.path != worked.path
		if worked, _ = e.session.gateway.answered.like(e.url.String(), ""); !worked.chat {
			return e.worksElsewhere(ctx, f)
		}
		status, ok = e.control(ctx, f.at(worked))
	}
	return ok || e.key == "" && denied(status) // the agent brings its own key
}

// worksElsewhere asks chat paths that have never worked. The key has, so a denial
// is of the agent's path or model, and shows that the server is up.
func (e *endpoint) worksElsewhere(ctx context.Context, f failure) bool {
	status, ok := e.control(ctx, e.usualChat(f))
	if f.chat && status/100 != 2 && f != e.usualChat(f) {
		status, ok = e.control(ctx, f)
	}
	return ok || denied(status)
}

func denied(status int) bool { return status >= 401 && status <= 403 }

func (e *endpoint) usualChat(f failure) failure {
	return f.at(use{path: strings.TrimSuffix(e.url.Path, "/") + "/chat/completions", model: f.model})
}

// at aims a failure's control elsewhere.
func (f failure) at(u use) failure {
	f.path, f.model, f.post = u.path, u.model, true
	return f
}

// control returns the status, or zero if there was none, and whether it is an answer.
func (e *endpoint) control(ctx context.Context, f failure) (status int, ok bool) {
	c := call{method: http.MethodGet, url: *e.url, header: http.Header{}}
	c.url.Path, c.url.RawPath = f.path, ""
	if f.post {
		c.method = http.MethodPost
		c.body, _ = json.Marshal(map[string]any{"model": f.model, "max_tokens": 1, "messages": []map[string]string{{"role": "user", "content": "Hi"}}})
		c.header.Set("Content-Type", "application/json")
	}
	if f.version != "" {
		c.header.Set("Anthropic-Version", f.version)
	}
	for try := 1; ; try++ {
		limited, cancel := context.WithTimeout(ctx, controlBackoffs*e.session.gateway.backoff)
		response, err := e.send(limited, c)
		discard(response)
		cancel()
		if err != nil {
			return 0, false
		}
		// The agent may have used up the rate itself, so the control gets a quiet spell.
		wait := e.delay(response, tries)
		if response.StatusCode != http.StatusTooManyRequests || try > 1 || wait > LongestRetryAfter {
			return response.StatusCode, patience(response, nil) == 0
		}
		sleep(ctx, wait)
	}
}

// Outage ends the sandbox's requests, and says which endpoint stayed down, if any did.
func (s *Session) Outage(ctx context.Context) error {
	s.Close()
	if err := s.bodies.Acquire(ctx, bodyRoom); err != nil { // every request has noted its end
		return err
	}
	defer s.bodies.Release(bodyRoom)
	for _, e := range s.endpoints {
		e.judge(ctx)
		if f := e.current(); f != nil {
			return fmt.Errorf("the endpoint %s (%s) is down or refuses us: %.500s", e.name, e.destination, f.reason)
		}
	}
	return nil
}

// answered remembers, for each endpoint, the first POST that each path took.
type answered struct {
	mu   sync.Mutex
	uses map[[2]string]use // by endpoint and path
}

const maxAnswered = 1024

func (a *answered) add(endpoint string, c call) {
	key := [2]string{endpoint, c.url.Path}
	a.mu.Lock()
	_, known := a.uses[key]
	full := len(a.uses) >= maxAnswered
	a.mu.Unlock()
	if known || full {
		return
	}
	u := useOf(c)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.uses == nil {
		a.uses = map[[2]string]use{}
	}
	a.uses[key] = u
}

// like returns the wanted path's use if that has answered, and otherwise, or for "", any: a chat if it can.
func (a *answered) like(endpoint, wanted string) (best use, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if u, ok := a.uses[[2]string{endpoint, wanted}]; ok && wanted != "" {
		return u, true
	}
	for key, u := range a.uses {
		if key[0] == endpoint && (!ok || u.chat && !best.chat || u.chat == best.chat && u.path < best.path) {
			best, ok = u, true
		}
	}
	return best, ok
}

// use is what a control may borrow from a request.
type use struct {
	path, model string
	chat        bool
}

var chatPath = regexp.MustCompile(`/(chat|chat/completions|messages)$`)

// useOf knows a chat by both path and body, since an agent can add messages to any body.
func useOf(c call) use {
	var (
		request  map[string]json.RawMessage // a struct would also take "Model", which the server ignores
		model    string
		messages []struct{}
	)
	_ = json.Unmarshal(c.body, &request)
	_, _ = json.Unmarshal(request["model"], &model), json.Unmarshal(request["messages"], &messages)
	return use{c.url.Path, fmt.Sprintf("%.256s", model), len(messages) > 0 && chatPath.MatchString(c.url.Path)}
}

func discard(response *http.Response) {
	if response != nil {
		_ = response.Body.Close()
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
