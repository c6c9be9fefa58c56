package egress

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
)

const (
	// A request's body is held, so that it can be sent again.
	maxBody = 32 << 20
	// bodyRoom is for all of a sandbox's requests. Each takes at least leastRoom.
	bodyRoom  = 2 * maxBody
	leastRoom = bodyRoom / 64
)

// endpoint relays one sandbox's requests to one server.
type endpoint struct {
	target
	session *Session
	// secrets is for headers and errors.
	secrets, bodySecrets redactor

	// judging holds the sandbox's requests back while the host sends its own.
	judging sync.Mutex
	mu      sync.Mutex
	failure *failure
}

// call is a request that can be sent more than once.
type call struct {
	method string
	url    url.URL
	header http.Header
	body   []byte
}

var (
	hopHeaders = []string{"Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authorization", "Proxy-Authenticate", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "Expect"}
	// A key cannot be found in a response that is compressed or cut into ranges.
	hidingHeaders = []string{"Accept-Encoding", "Range", "Accept-Charset"}
	// A client's placeholder must not compete with the real key.
	keyHeaders = []string{"Authorization", "X-Api-Key", "Api-Key"}
	// climbing matches what some server would read as a step up, even after decoding twice.
	climbing = regexp.MustCompile(`(?i)(^|/)\.\.($|[/;\s])|[\\\x00]|%(2e|2f|5c|25)`)
)

func without(header http.Header, lists ...[]string) http.Header {
	header = header.Clone()
	for _, list := range lists {
		for _, name := range list {
			header.Del(name)
		}
	}
	return header
}

func (e *endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	base := strings.TrimSuffix(e.url.Path, "/")
	rest, below := strings.CutPrefix(r.URL.Path, base)
	if !below || rest != "" && rest[0] != '/' || climbing.MatchString(rest) || r.URL.Opaque != "" || r.Method == http.MethodConnect || r.Method == http.MethodTrace {
		http.Error(w, fmt.Sprintf("rollfarm: the endpoint %s takes only ordinary requests at or below %s/", e.name, base), http.StatusForbidden)
		return
	}
	body, release, err := e.session.readBody(w, r)
	defer release()
	if err != nil {
		http.Error(w, fmt.Sprintf("rollfarm: a request to an endpoint must be whole, and at most %d MiB", maxBody>>20), http.StatusRequestEntityTooLarge)
		return
	}
	c := call{method: r.Method, url: *e.url, header: without(r.Header, hopHeaders, hidingHeaders), body: body}
	c.url.Path, c.url.RawPath = r.URL.Path, r.URL.RawPath
	c.url.RawQuery = strings.Trim(e.url.RawQuery+"&"+r.URL.RawQuery, "&")

	waiting := e.session.waiting
	defer waiting.begin()()
	ctx, cancel := context.WithCancel(waiting.ctx)
	defer cancel()
	defer context.AfterFunc(r.Context(), cancel)()
	switch o := e.persist(ctx, c); {
	case o.err == nil:
		defer discard(o.response)
		defer e.watch(c, o)()
		e.relay(ctx, w, c, o.response)
	case waiting.ctx.Err() != nil:
		http.Error(w, "rollfarm: this rollout has spent its agent.endpoint_time", http.StatusForbidden)
	default:
		http.Error(w, e.secrets.text(fmt.Sprintf("rollfarm: the endpoint %s: %v", e.name, o.err)), http.StatusBadGateway)
	}
}

// readBody waits for room to hold the body until release is called.
func (s *Session) readBody(w http.ResponseWriter, r *http.Request) (body []byte, release func(), err error) {
	room := int64(maxBody)
	if r.ContentLength >= 0 {
		room = min(max(r.ContentLength, leastRoom), maxBody)
	}
	if err := s.bodies.Acquire(r.Context(), room); err != nil {
		return nil, func() {}, err
	}
	body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, room))
	used := max(int64(len(body)), leastRoom)
	s.bodies.Release(room - used)
	return body, func() { s.bodies.Release(used) }, err
}

func (e *endpoint) send(ctx context.Context, c call) outcome {
	response, err := e.sendVia(ctx, e.session.gateway, e.session.gateway.endpoints, c)
	return examine(c, response, err)
}

// sendVia makes one try, with the key. It follows no redirect.
func (e target) sendVia(ctx context.Context, g *Gateway, transport *http.Transport, c call) (*http.Response, error) {
	way, err := g.route(ctx, e.url.Scheme, e.destination, g.policy.trustEndpoints)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, c.method, c.url.String(), bytes.NewReader(c.body))
	if err != nil {
		return nil, errors.New("the request is not valid")
	}
	request.Header = c.header
	if e.key != "" {
		header, value := cmp.Or(e.header, "Authorization"), e.key
		if strings.EqualFold(header, "Authorization") && !strings.Contains(value, " ") {
			value = "Bearer " + value
		}
		request.Header = without(c.header, keyHeaders)
		request.Header.Set(header, value)
	}
	return transport.RoundTrip(withRoute(request, way))
}

func (e *endpoint) relay(ctx context.Context, w http.ResponseWriter, c call, response *http.Response) {
	// The transport has undone gzip, the only encoding that it asks for.
	for _, encoding := range response.Header.Values("Content-Encoding") {
		if e.key != "" && encoding != "identity" {
			http.Error(w, "rollfarm: the endpoint answered in an encoding that cannot be checked for its key", http.StatusBadGateway)
			return
		}
	}
	if to, err := response.Location(); err == nil && to.Scheme == e.url.Scheme && to.Host == e.url.Host {
		response.Header.Set("Location", to.RequestURI())
	}
	for name, values := range without(response.Header, hopHeaders) {
		secrets := e.secrets
		if strings.HasPrefix(name, "Content-") { // a body cannot be read without these
			secrets = e.bodySecrets
		}
		for _, value := range values {
			if !secrets.inName(name) {
				w.Header().Add(name, secrets.text(value))
			}
		}
	}
	w.WriteHeader(response.StatusCode)
	control := http.NewResponseController(w)
	_ = control.Flush()
	err := e.bodySecrets.copy(func(piece []byte) error {
		_, err := w.Write(piece)
		return cmp.Or(err, control.Flush())
	}, response.Body)
	if err != nil || ctx.Err() != nil {
		if ctx.Err() == nil {
			e.suspect(c, "its answer broke off: "+err.Error())
		}
		panic(http.ErrAbortHandler) // so that the client does not take a part for the whole
	}
}
