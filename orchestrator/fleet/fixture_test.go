package fleet_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
	"github.com/rollfarm/rollfarm/orchestrator/fleet"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await[T any](t *testing.T, events <-chan T) (event T) {
	t.Helper()
	select {
	case event = <-events:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return event
}

// farm has real NATS. If external is set, each server has an edge of its own, and a bridge to that NATS.
type farm struct {
	*testing.T
	external bool
	nats     *embedded.NATS
	bus      *bus.Bus
	shelf    *blob.Shelf
	// valid ends when the token "revocable" is revoked.
	valid  context.Context
	revoke context.CancelFunc
}

func newFarm(t *testing.T, external bool) *farm {
	f := &farm{T: t, external: external, shelf: blob.NewShelf(store.Dir(t.TempDir()), blob.Dir(t.TempDir()))}
	f.valid, f.revoke = context.WithCancel(t.Context())
	var err error
	f.nats, err = embedded.StartNATS(t.TempDir())
	must(t, err)
	t.Cleanup(f.nats.Close)
	f.bus, err = bus.Open(t.Context(), f.nats.Conn, bus.Config{})
	must(t, err)
	return f
}

func eitherNATS(t *testing.T, test func(*farm)) {
	for name, external := range map[string]bool{"embedded": false, "external": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newFarm(t, external))
		})
	}
}

type server struct {
	*fleet.Fleet
	url string
	// cluster is its own connection to an external NATS.
	cluster *nats.Conn
	// meddle, if set, may answer a request in the server's place.
	meddle atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
	wires  *wires
}

type piped struct{ net.Conn }

func (p piped) InProcessConn() (net.Conn, error) { return p.Conn, nil }

// serve starts a server that takes any token for its id.
func (f *farm) serve() *server {
	s, config := &server{}, fleet.Config{Door: f.nats, Bus: f.bus, Blobs: f.shelf}
	if f.external {
		edge, err := embedded.StartEdge()
		must(f.T, err)
		f.Cleanup(edge.Close)
		pipe, pass, err := f.nats.Admit([]string{">"}, []string{">"})
		must(f.T, err)
		s.cluster, err = nats.Connect("", nats.InProcessServer(piped{pipe}), nats.Token(pass), nats.NoReconnect(), nats.Timeout(time.Minute))
		must(f.T, err)
		f.Cleanup(s.cluster.Close)
		config.Door, config.Cluster = edge, s.cluster
		config.Bus, err = bus.Open(f.Context(), s.cluster, bus.Config{})
		must(f.T, err)
	}
	var err error
	s.Fleet, err = fleet.New(config)
	must(f.T, err)
	web := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if meddle := s.meddle.Load(); meddle != nil && (*meddle)(w, r) {
			return
		}
		token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		ctx, cancel := context.WithCancel(access.With(r.Context(), access.Principal{Role: access.Worker, TokenID: token}))
		defer cancel()
		if token == "revocable" {
			if f.valid.Err() != nil {
				http.Error(w, `{"detail": "the token is revoked"}`, http.StatusUnauthorized)
				return
			}
			defer context.AfterFunc(f.valid, cancel)()
		}
		s.ServeHTTP(w, r.WithContext(ctx))
	}))
	s.wires = &wires{Listener: web.Listener}
	web.Listener = s.wires
	web.Start()
	s.url = web.URL
	f.Cleanup(web.Close)
	f.Cleanup(s.Close)
	return s
}

func (s *server) intercept(meddle func(http.ResponseWriter, *http.Request) bool) {
	s.meddle.Store(&meddle)
}

func (f *farm) client(token string, servers ...*server) *client.Client {
	var urls []string
	for _, s := range servers {
		urls = append(urls, s.url)
	}
	c, err := client.New(strings.Join(urls, ","), token, "")
	must(f.T, err)
	return c
}

func (f *farm) join(token string, servers ...*server) *uplink.Uplink {
	u, err := uplink.Join(f.Context(), f.client(token, servers...), nil)
	must(f.T, err)
	f.Cleanup(u.Close)
	return u
}

// wires is a listener whose connections can be made to go silent, as when a cable is cut.
type wires struct {
	net.Listener
	mu  sync.Mutex
	all []*wire
}

type wire struct {
	net.Conn
	cut atomic.Bool
}

func (l *wires) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = append(l.all, &wire{Conn: conn})
	return l.all[len(l.all)-1], nil
}

func (l *wires) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, w := range l.all {
		w.cut.Store(true)
	}
}

func (w *wire) Write(p []byte) (int, error) {
	if w.cut.Load() {
		return len(p), nil
	}
	return w.Conn.Write(p)
}
