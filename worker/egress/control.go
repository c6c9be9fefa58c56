package egress

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"

	"github.com/rollfarm/rollfarm/worker/apierror"
)

// controlBackoffs is how long a control may take, in backoffs: a minute.
const controlBackoffs = 120

// works sends a control: a request for a token or a few, with none of the agent's text,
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
		c.body = f.controlBody()
		c.header.Set("Content-Type", "application/json")
	}
	if f.version != "" {
		c.header.Set("Anthropic-Version", f.version)
	}
	for try := 1; ; try++ {
		limited, cancel := context.WithTimeout(ctx, controlBackoffs*e.session.gateway.backoff)
		o := e.send(limited, c)
		if o.stream != nil {
			_, _ = io.Copy(io.Discard, o.response.Body)
			o.report(o.lateError())
		}
		discard(o.response)
		cancel()
		if o.err != nil {
			return 0, false
		} else if f.isFaultOfControl(o) {
			return http.StatusBadRequest, true
		}
		// The agent may have used up the rate itself, so the control gets a quiet spell.
		wait := e.delay(o.response, tries)
		if o.status != http.StatusTooManyRequests || try > 1 || wait > LongestRetryAfter {
			return o.status, o.patience() == 0
		}
		sleep(ctx, wait)
	}
}

// controlBody suits the path's dialect, and asks for a stream if the failed request did.
func (f failure) controlBody() []byte {
	fields := map[string]any{"model": f.model, "max_tokens": 1}
	switch {
	case strings.HasSuffix(f.path, "/responses"):
		fields = map[string]any{"model": f.model, "max_output_tokens": 16, "input": "Hi"} // it takes no fewer
	case strings.HasSuffix(f.path, "/completions") && !chatPath.MatchString(f.path):
		fields["prompt"] = "Hi"
	default:
		fields["messages"] = []map[string]string{{"role": "user", "content": "Hi"}}
	}
	if f.stream {
		fields["stream"] = true
	}
	body, _ := json.Marshal(fields) // plain values
	return body
}

var (
	plainName = regexp.MustCompile(`^[\w./:@+-]*$`)
	// aboutRequest tells a bad request from the other errors to which vLLM gives the code 400.
	aboutRequest = regexp.MustCompile(`(?i)token|model|param|field|messages|version`)
)

// isFaultOfControl reports whether the error in a control's body shows only that the server dislikes the control.
func (f failure) isFaultOfControl(o outcome) bool {
	switch borrowed := f.path + ":" + f.model + ":" + f.version; {
	case o.reported == nil:
		return false
	case o.status == http.StatusPaymentRequired: // by its words, which may be an echo of what the agent chose
		return !plainName.MatchString(borrowed) || apierror.SpeaksOfAccount(borrowed)
	case o.status == http.StatusBadRequest:
		return aboutRequest.MatchString(o.reported.Message)
	}
	return o.status == http.StatusNotFound || o.status == http.StatusUnprocessableEntity
}

// answered remembers, for each endpoint, the first POST that each path took.
type answered struct {
	mu   sync.Mutex
	uses map[[2]string]use // by endpoint and path
}

const maxAnswered = 1024

// add returns what takes the call out again, for an answer that turns out to be an error.
func (a *answered) add(endpoint string, c call) (undo func()) {
	key := [2]string{endpoint, c.url.Path}
	a.mu.Lock()
	_, known := a.uses[key]
	full := len(a.uses) >= maxAnswered
	a.mu.Unlock()
	if known || full {
		return func() {}
	}
	u := useOf(c)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.uses == nil {
		a.uses = map[[2]string]use{}
	}
	a.uses[key] = u
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.uses, key)
	}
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
