package egress

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// Client is the host's own way to an endpoint, under the policy that holds for a sandbox's.
type Client struct {
	target
	gateway *Gateway
	// secrets is for errors.
	secrets, bodySecrets redactor
}

// clients is what a gateway's clients share.
type clients struct {
	once      sync.Once
	transport *http.Transport

	mu sync.Mutex
	// succeeded is when each URL last gave a 2xx.
	succeeded map[string]time.Time
}

// Client fails if the policy keeps the endpoint's secret from it.
func (g *Gateway) Client(name string, e tasks.Endpoint) (*Client, error) {
	t, err := g.policy.target(name, e)
	if err != nil {
		return nil, err
	}
	g.clients.once.Do(func() { g.clients.transport, g.clients.succeeded = g.newPatientTransport(), map[string]time.Time{} })
	return &Client{target: t, gateway: g, secrets: newRedactor(t.key), bodySecrets: newBodyRedactor(t.key)}, nil
}

// newPatientTransport puts no bound on silence, since a long reply comes all at once. Its callers have their own.
func (g *Gateway) newPatientTransport() *http.Transport {
	transport := g.newTransport()
	dial := transport.DialContext
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = 1024, 1024
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if timed, ok := conn.(idleConn); ok {
			conn = timed.Conn
		}
		return conn, err
	}
	return transport
}

// Post makes one try at sending JSON to a path below the endpoint's. It follows no redirect.
// Whatever comes back, an error included, may hold the key: pass it through Redact or RedactReply.
func (c *Client) Post(ctx context.Context, path string, body []byte) (*http.Response, error) {
	shared := &c.gateway.clients
	header := http.Header{"Content-Type": {"application/json"}, "User-Agent": {"rollfarm"}}
	to := *c.url
	if to.Path == "" {
		to.Path = "/"
	}
	response, err := c.sendVia(ctx, c.gateway, shared.transport, call{http.MethodPost, *to.JoinPath(path), header, body})
	if err == nil && response.StatusCode/100 == 2 {
		shared.mu.Lock()
		defer shared.mu.Unlock()
		if len(shared.succeeded) >= maxAnswered {
			clear(shared.succeeded)
		}
		shared.succeeded[c.url.String()] = time.Now()
	}
	return response, err
}

// LastSuccess is when the endpoint last took a request from any of the gateway's clients.
func (c *Client) LastSuccess() time.Time {
	shared := &c.gateway.clients
	shared.mu.Lock()
	defer shared.mu.Unlock()
	return shared.succeeded[c.url.String()]
}

// Redact puts stars in place of the key.
func (c *Client) Redact(text string) string {
	if len(c.secrets) == 0 {
		return text
	}
	return c.secrets.text(text)
}

// RedactReply is Redact for what a model said. It spares a key that could be ordinary text.
func (c *Client) RedactReply(text string) string {
	if len(c.bodySecrets) == 0 {
		return text
	}
	return c.bodySecrets.text(text)
}

// String is the endpoint's host and port. Its path and query may be private.
func (c *Client) String() string { return c.destination.String() }

// IsRefusal reports whether it was the policy that stopped a request.
func IsRefusal(err error) bool { return errors.As(err, new(refusal)) }
