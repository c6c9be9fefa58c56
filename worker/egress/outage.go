package egress

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"
)

const (
	// With the default backoff these come to about 15 seconds, and a minute.
	tries            = 6
	rateLimitedTries = 8
	// LongestRetryAfter is the most that a server may ask for and not count as down.
	LongestRetryAfter = 5 * time.Minute
)

// failure is a request that got no proper answer, by a fault not yet assigned.
type failure struct {
	path, model        string
	post, chat, stream bool
	version            string // Anthropic's API answers no request without one
	reason             string
	// down says that a control failed too.
	down bool
}

// patience returns how many tries an outcome deserves; zero means that it is an answer.
func (o outcome) patience() int {
	if IsRefusal(o.err) {
		return 1
	} else if o.err != nil {
		return tries
	}
	switch code := o.status; {
	case code == http.StatusTooManyRequests:
		return rateLimitedTries
	case code == http.StatusUnauthorized, code == http.StatusPaymentRequired, code == http.StatusForbidden:
		return 1
	case code >= 500 && code != http.StatusNotImplemented && code != http.StatusHTTPVersionNotSupported:
		return tries
	case o.reported != nil: // vLLM calls any error in a stream a bad request, even its engine's death
		return 1
	}
	return 0
}

// persist sends c until it gets an answer or runs out of tries, and returns the last outcome.
func (e *endpoint) persist(ctx context.Context, c call) outcome {
	for try := 1; ctx.Err() == nil; try++ {
		e.judging.Lock()
		known := e.current()
		e.judging.Unlock()

		o := e.send(ctx, c)
		limit := o.patience()
		if limit == 0 {
			e.recover(c, o.status)
			return o
		}
		if ctx.Err() != nil && o.err != nil {
			if try == 1 {
				e.suspect(c, "it did not answer")
			}
			break
		}
		e.suspect(c, o.String())
		wait := e.delay(o.response, try)
		if try >= limit || wait > LongestRetryAfter || known != nil && known.down {
			e.judge(ctx)
			return o
		}
		discard(o.response)
		sleep(ctx, wait)
	}
	return outcome{err: ctx.Err()}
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
	f := &failure{
		path: u.path, model: u.model, chat: u.chat, post: c.method == http.MethodPost, stream: asksForStream(c),
		version: c.header.Get("Anthropic-Version"), reason: e.secrets.text(reason),
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure == nil || !e.failure.down {
		e.failure = f
	}
}

// recover forgets a failure once the same path answers again.
func (e *endpoint) recover(c call, status int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if f := e.failure; f != nil && f.path == c.url.Path && (status/100 == 2 || !f.down) {
		e.failure = nil
	}
}

// watch notes a POST that has worked. What it returns takes that back if its stream then reported an error.
func (e *endpoint) watch(c call, o outcome) (ended func()) {
	if o.status/100 != 2 || c.method != http.MethodPost {
		return func() {}
	}
	undo := e.session.gateway.answered.add(e.url.String(), c)
	return func() {
		if reported := o.lateError(); reported != nil {
			undo()
			e.suspect(c, "its stream ended with the error: "+reported.Message)
		}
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
