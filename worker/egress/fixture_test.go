package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// world is a gateway whose resolver is a table, and whose every dial ends at one test server.
type world struct {
	*Gateway
	t      *testing.T
	server *httptest.Server

	mu              sync.Mutex
	looked, dialled []string
	ports           map[string]string // from the sandbox's addresses to real ones
}

const (
	publicAddress = "203.0.113.7"
	ownAddress    = "203.0.113.99"
)

var names = map[string][]string{
	"example.com": {publicAddress}, "a.example.com": {publicAddress}, "other.example": {publicAddress},
	"inside.example": {"10.1.2.3"}, "mixed.example": {publicAddress, "192.168.0.1"}, "loop.example": {"127.0.0.1"},
	"self.example": {ownAddress}, "nat64.example": {"64:ff9b::a00:1"}, "link.example": {"169.254.0.7"},
	"packages.invalid": {publicAddress},
}

func newWorld(t *testing.T, policy Policy, server *httptest.Server) *world {
	t.Cleanup(server.Close)
	w := &world{Gateway: New(policy, nil), t: t, server: server, ports: map[string]string{}}
	t.Cleanup(w.endpoints.CloseIdleConnections)
	w.backoff = 2 * time.Millisecond
	w.upstream = func(*http.Request) (*url.URL, error) { return nil, nil }
	w.ownAddresses = func() ([]netip.Addr, error) { return []netip.Addr{netip.MustParseAddr(ownAddress)}, nil }
	w.resolve = func(_ context.Context, host string) (addresses []netip.Addr, err error) {
		w.note(&w.looked, host)
		for _, text := range names[host] {
			addresses = append(addresses, netip.MustParseAddr(text))
		}
		if addresses == nil {
			err = &net.DNSError{Name: host, Err: "no such host", IsNotFound: true}
		}
		return addresses, err
	}
	w.dial = func(_ context.Context, address string) (net.Conn, error) {
		w.note(&w.dialled, address)
		return net.Dial("tcp", server.Listener.Addr().String())
	}
	if server.TLS != nil {
		w.roots = server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
		w.endpoints = w.newTransport()
	}
	return w
}

func (w *world) note(list *[]string, entry string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*list = append(*list, entry)
}

func (w *world) seen(list *[]string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Join(*list, " ")
}

func (w *world) Listen(_ context.Context, port int) (net.Listener, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err == nil {
		w.ports["127.0.0.1:"+strconv.Itoa(port)] = l.Addr().String()
	}
	return l, err
}

func (w *world) open(grant Grant) *Session {
	s, err := w.Open(w.t.Context(), w, grant)
	if err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(s.Close)
	return s
}

// real translates a URL inside the sandbox.
func (w *world) real(inside string) string {
	for from, to := range w.ports {
		if strings.Contains(inside, from) {
			return strings.Replace(inside, from, to, 1)
		}
	}
	w.t.Fatalf("nothing listens at %s", inside)
	return ""
}

// exchange sends raw text to a port of the sandbox, and returns all that comes back.
func (w *world) exchange(inside, text string) string {
	conn, err := net.Dial("tcp", strings.TrimPrefix(w.real(inside), "http://"))
	if err != nil {
		w.t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, text)
	answer, err := io.ReadAll(conn)
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		w.t.Fatalf("the connection stayed open after %q", answer)
	}
	return string(answer)
}

func hello() *httptest.Server {
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "hello "+r.Host+r.URL.RequestURI())
	}))
}

func get(target string) string {
	return "GET " + target + " HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
}

// tunnelled asks for a tunnel, and does not wait for it before using it.
func tunnelled(to string) string {
	return "CONNECT " + to + " HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n" + get("/")
}
