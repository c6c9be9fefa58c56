// Package egress is a sandbox's only way out: an HTTP proxy and the agent's
// endpoints, served by the host on the sandbox's loopback.
package egress

import (
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// firstPort lies above the ports that Linux hands out by itself.
	firstPort      = 61080
	maxConnections = 256 // of one sandbox
	maxHeaderBytes = 64 << 10
	dialTimeout    = 30 * time.Second
)

// Gateway connects sandboxes to what a policy permits. It is safe for concurrent use.
type Gateway struct {
	policy    Policy
	onRefusal func(reason string)
	// endpoints shares connections to model servers between rollouts.
	endpoints *http.Transport
	answered  answered
	clients   clients

	// Tests replace these.
	resolve      func(ctx context.Context, host string) ([]netip.Addr, error)
	dial         func(ctx context.Context, address string) (net.Conn, error)
	upstream     func(*http.Request) (*url.URL, error)
	ownAddresses func() ([]netip.Addr, error)
	roots        *x509.CertPool
	idle         time.Duration
	backoff      time.Duration
}

// New returns a gateway. onRefusal may be nil; it hears of each refused request, on any goroutine.
func New(policy Policy, onRefusal func(reason string)) *Gateway {
	g := &Gateway{
		policy: policy, onRefusal: onRefusal, upstream: http.ProxyFromEnvironment, ownAddresses: interfaceAddresses,
		idle: 30 * time.Minute, backoff: 500 * time.Millisecond,
		resolve: func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		},
		dial: func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
	}
	g.endpoints = g.newTransport()
	return g
}

// Grant is what a job asks for one sandbox.
type Grant struct {
	Allow     []string
	Endpoints map[string]tasks.Endpoint
	// EndpointTime bounds the time spent waiting on Endpoints.
	EndpointTime time.Duration
	// Tape, if set, records the replies or plays them back.
	Tape Tape
	// Observer may be nil.
	Observer Observer
}

// Empty reports whether the sandbox needs no session.
func (g Grant) Empty() bool { return len(g.Allow) == 0 && len(g.Endpoints) == 0 }

// Sandbox is what a gateway needs of a fork.
type Sandbox interface {
	Listen(ctx context.Context, port int) (net.Listener, error)
}

// Session is one sandbox's way out.
type Session struct {
	// Env tells the sandbox's programs of the proxy and the endpoints.
	Env map[string]string

	gateway *Gateway
	allow   []tasks.Destination
	// build lets it reach all that the policy permits.
	build     bool
	ctx       context.Context
	cancel    context.CancelFunc
	slots     chan struct{}
	transport *http.Transport
	endpoints map[string]*endpoint // by their address in the sandbox
	bodies    *semaphore.Weighted
	waiting   *budget
	observer  Observer
	tape      Tape

	mu          sync.Mutex
	unreachable string
}

// Open serves a grant until the session is closed. The context bounds only the start.
func (g *Gateway) Open(ctx context.Context, box Sandbox, grant Grant) (*Session, error) {
	s := &Session{gateway: g}
	for _, entry := range grant.Allow {
		d, ok := tasks.ParseDestination(entry)
		if !ok {
			return nil, fmt.Errorf("network.allow: %q is not a destination", entry)
		}
		s.allow = append(s.allow, d)
	}
	return s.start(ctx, box, grant)
}

// OpenBuild lets a build reach any public host, and all else that the policy permits.
func (g *Gateway) OpenBuild(ctx context.Context, box Sandbox) (*Session, error) {
	s := &Session{gateway: g, build: true, allow: append([]tasks.Destination{{Host: "*"}}, g.policy.named...)}
	for _, p := range g.policy.private {
		if p.Host == "localhost" {
			s.allow = append(s.allow, p.Destination)
		}
		for _, address := range loopbacks {
			if p.addresses.Contains(address) {
				s.allow = append(s.allow, tasks.Destination{Host: address.String(), Port: p.Port})
			}
		}
	}
	return s.start(ctx, box, Grant{})
}

func (s *Session) start(ctx context.Context, box Sandbox, grant Grant) (*Session, error) {
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.Env, s.endpoints, s.slots = map[string]string{}, map[string]*endpoint{}, make(chan struct{}, maxConnections)
	s.bodies, s.waiting = semaphore.NewWeighted(bodyRoom), newBudget(s.ctx, grant.EndpointTime)
	s.tape, s.observer = grant.Tape, grant.Observer
	s.transport = s.gateway.newTransport()
	s.transport.DisableCompression = true
	if err := s.listen(ctx, box, grant.Endpoints); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Session) listen(ctx context.Context, box Sandbox, endpoints map[string]tasks.Endpoint) error {
	forwarded, noProxy := s.hostLoopback()
	servers := map[int]func(net.Listener){}
	for port, d := range forwarded {
		servers[port] = func(l net.Listener) { s.forward(l, d) }
	}
	place := func(handler http.Handler) (address string) {
		port := firstPort
		for servers[port] != nil {
			port++
		}
		address = "127.0.0.1:" + strconv.Itoa(port)
		servers[port] = func(l net.Listener) { s.serve(l, s.observed(address, s.taped(handler))) }
		return address
	}
	if len(s.allow) > 0 {
		proxy := "http://" + place(http.HandlerFunc(s.proxy))
		for name, value := range map[string]string{"http_proxy": proxy, "https_proxy": proxy, "no_proxy": strings.Join(noProxy, ",")} {
			s.Env[name], s.Env[strings.ToUpper(name)] = value, value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(endpoints)) {
		t, err := s.gateway.policy.target(name, endpoints[name])
		if err != nil {
			return err
		}
		e := &endpoint{target: t, session: s, secrets: newRedactor(t.key), bodySecrets: newBodyRedactor(t.key)}
		address := place(e)
		s.endpoints[address] = e
		s.Env[tasks.EndpointVariable(name)] = "http://" + address + t.url.EscapedPath()
	}
	for port, serve := range servers {
		l, err := box.Listen(ctx, port)
		if err != nil {
			return fmt.Errorf("listen on the sandbox's port %d: %w", port, err)
		}
		context.AfterFunc(s.ctx, func() { _ = l.Close() })
		go serve(countedListener{l, s})
	}
	return nil
}

// hostLoopback works out how the sandbox reaches what it is allowed of the
// host's loopback, since programs bypass a proxy for their own. A single port
// is forwarded; a host with all its ports is taken out of no_proxy.
func (s *Session) hostLoopback() (forwarded map[int]tasks.Destination, noProxy []string) {
	forwarded, noProxy = map[int]tasks.Destination{}, []string{"localhost", "127.0.0.1", "::1"}
	for _, d := range s.allow {
		if port, _ := strconv.Atoi(d.Port); port != 0 && (d.Host == "localhost" || d.Host == "127.0.0.1") {
			forwarded[port] = d
		} else if port == 0 || !s.build {
			noProxy = slices.DeleteFunc(noProxy, func(host string) bool { return host == d.Host })
		}
	}
	return forwarded, noProxy
}

// quiet keeps what a sandbox sends out of the worker's log.
var quiet = log.New(io.Discard, "", 0)

func (s *Session) serve(l net.Listener, handler http.Handler) {
	server := &http.Server{
		Handler: handler, ErrorLog: quiet, BaseContext: func(net.Listener) context.Context { return s.ctx },
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: s.gateway.idle, IdleTimeout: s.gateway.idle,
	}
	context.AfterFunc(s.ctx, func() { _ = server.Close() })
	_ = server.Serve(l)
}

// Close ends every connection. It may be called again.
func (s *Session) Close() {
	s.cancel()
	s.transport.CloseIdleConnections()
}
