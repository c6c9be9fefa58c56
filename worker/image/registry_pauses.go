package image

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/worker/egress"
)

const (
	// busyTries is how often a request is sent to a registry that says it is busy.
	busyTries = 6
	// busyBackoff is the first wait where it does not say how long.
	busyBackoff = 500 * time.Millisecond
)

// pauses has the time until which each registry wants no request, for all of a host's pulls.
type pauses struct {
	mu    sync.Mutex
	until map[allowance]time.Time
}

// allowance is what a limit applies to. Docker Hub counts GETs of manifests, by login, and goes on with the rest.
type allowance struct {
	host            string
	login, manifest bool
}

func (p *pauses) left(a allowance) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Until(p.until[a])
}

func (p *pauses) begin(a allowance, length time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.until == nil {
		p.until = map[allowance]time.Time{}
	}
	now := time.Now()
	maps.DeleteFunc(p.until, func(_ allowance, end time.Time) bool { return end.Before(now) })
	if end := now.Add(length); end.After(p.until[a]) {
		p.until[a] = end
	}
}

// patientTransport waits as long as a busy registry asks, and tries again.
type patientTransport struct {
	next   http.RoundTripper
	pauses *pauses
	login  bool
	notice func(string)
}

func (t patientTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	a := allowance{r.URL.Host, t.login, r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/manifests/")}
	for try := 1; ; try++ {
		if err := t.sitOut(r.Context(), a); err != nil {
			return nil, err
		}
		response, err := t.next.RoundTrip(r)
		if err != nil || !isBusy(response) {
			return response, err
		}
		wait := egress.Delay(busyBackoff, response, try)
		t.pauses.begin(a, wait)
		if try == busyTries || wait > egress.LongestRetryAfter || r.Body != nil && r.GetBody == nil {
			return response, nil
		}
		t.notice(fmt.Sprintf("the registry %s is busy; waiting %s", a.host, wait.Round(time.Second)))
		_, _ = io.CopyN(io.Discard, response.Body, 64<<10)
		_ = response.Body.Close()
		if r.Body != nil { // the form that asks for a token
			r = r.Clone(r.Context())
			if r.Body, err = r.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

func isBusy(response *http.Response) bool {
	return response.StatusCode == http.StatusTooManyRequests ||
		response.StatusCode == http.StatusServiceUnavailable && response.Header.Get("Retry-After") != ""
}

// sitOut waits for the end of a pause, unless that is far off.
func (t patientTransport) sitOut(ctx context.Context, a allowance) error {
	left := t.pauses.left(a)
	if left <= 0 {
		return nil
	} else if left > egress.LongestRetryAfter {
		return fmt.Errorf("%s has had too many requests, and takes none for %s; "+
			"try again then, or use a login or a mirror", a.host, left.Round(time.Second))
	}
	select {
	case <-time.After(left):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
