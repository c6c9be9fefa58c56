package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// route is the checked way to a destination.
type route struct {
	to        tasks.Destination
	addresses []netip.Addr
	// upstream is the host's own proxy, or nil.
	upstream *url.URL
}

// refusal says what is not allowed, and what would allow it.
type refusal string

func (r refusal) Error() string { return string(r) }

func privateRefusal(d tasks.Destination) refusal {
	return refusal(fmt.Sprintf("%s is private or local; to permit it, run rollfarm with --allow-private %[1]s", d))
}

var localName = regexp.MustCompile(`^[^.]*$|\.(localhost|local|localdomain|internal|home\.arpa)$`)

// route resolves d once and checks all of its addresses. A trusted destination
// is one that the operator wrote into the job.
func (g *Gateway) route(ctx context.Context, scheme string, d tasks.Destination, trusted bool) (route, error) {
	r := route{to: d, addresses: literal(d.Host)}
	var err error
	if r.upstream, err = g.upstream(&http.Request{URL: &url.URL{Scheme: scheme, Host: d.String()}}); err != nil {
		return r, errors.New("the worker's own proxy variables are not valid") // the error would quote their password
	}
	if r.addresses == nil {
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		if r.addresses, err = g.resolve(ctx, d.Host); err != nil && r.upstream == nil {
			return r, err
		}
	}
	// Behind a proxy, often only the proxy can resolve public names.
	if len(r.addresses) == 0 && localName.MatchString(d.Host) && !trusted && !g.policy.permits(d, netip.Addr{}) {
		return r, privateRefusal(d)
	}
	own, err := g.ownAddresses()
	if err != nil {
		return r, fmt.Errorf("list the worker's own addresses: %w", err)
	}
	for _, address := range r.addresses {
		meant := tasks.Unwrap(address)
		switch {
		case tasks.IsPublic(meant) && !slices.Contains(own, meant):
		case trusted && !meant.IsLinkLocalUnicast():
		case g.policy.permits(d, address.Unmap()):
		case d.Host == "localhost" && g.policy.permits(d, loopbacks[0]):
			r.addresses = loopbacks[:1]
		default:
			return r, privateRefusal(d)
		}
	}
	return r, nil
}

func interfaceAddresses() (own []netip.Addr, err error) {
	all, err := net.InterfaceAddrs()
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, tasks.Unwrap(prefix.Addr()))
		}
	}
	return own, err
}

// connect opens the route's first hop: the upstream proxy, or else a checked address.
func (g *Gateway) connect(ctx context.Context, r route) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	var hops []string
	if u := r.upstream; u != nil {
		if u.Scheme != "http" && u.Scheme != "https" {
			return nil, fmt.Errorf("the worker's own proxy is %s; only http and https proxies work", u.Scheme)
		}
		hops = []string{net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), u.Scheme))}
	} else {
		for _, address := range r.addresses {
			hops = append(hops, net.JoinHostPort(address.Unmap().String(), r.to.Port))
		}
	}
	var first error
	for i, hop := range hops {
		// An address that drops packets must leave time for the others.
		deadline, _ := ctx.Deadline()
		share, cancel := context.WithTimeout(ctx, max(2*time.Second, time.Until(deadline)/time.Duration(len(hops)-i)))
		conn, err := g.dial(share, hop)
		cancel()
		if err == nil {
			return idleConn{conn, g.idle}, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(first, errors.New("it has no address"))
}

// tunnel opens a stream to the route's destination.
func (g *Gateway) tunnel(ctx context.Context, r route) (net.Conn, error) {
	conn, err := g.connect(ctx, r)
	if err != nil || r.upstream == nil {
		return conn, err
	}
	raw := conn
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	if r.upstream.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: r.upstream.Hostname(), RootCAs: g.roots})
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: r.to.String()}, Host: r.to.String(), Header: http.Header{}}
	if user := r.upstream.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	reader := bufio.NewReader(conn)
	if err = request.Write(conn); err == nil {
		var response *http.Response
		if response, err = http.ReadResponse(reader, request); err == nil && response.StatusCode/100 != 2 {
			err = fmt.Errorf("it answered %d", response.StatusCode)
		}
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("the worker's own proxy: %w", err)
	}
	return bufferedConn{conn, reader}, nil
}

type routeKey struct{}

func withRoute(r *http.Request, way route) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), routeKey{}, way))
}

// newTransport sends each request along the route in its context, and resolves nothing itself.
func (g *Gateway) newTransport() *http.Transport {
	return &http.Transport{
		Proxy: func(r *http.Request) (*url.URL, error) { return r.Context().Value(routeKey{}).(route).upstream, nil },
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return g.connect(ctx, ctx.Value(routeKey{}).(route))
		},
		TLSClientConfig: &tls.Config{RootCAs: g.roots}, TLSHandshakeTimeout: dialTimeout,
		MaxResponseHeaderBytes: maxHeaderBytes, MaxIdleConns: 64, MaxIdleConnsPerHost: 64, IdleConnTimeout: 30 * time.Second,
	}
}
