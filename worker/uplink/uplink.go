// Package uplink is a worker's way to its farm: one address and one token give
// it the bus, blobs by digest, and what other hosts have built.
package uplink

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"net"
	"net/http"
	"time"

	"github.com/coder/websocket"
	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
)

const (
	pingInterval = 2 * time.Second
	// silence is how long a server may say nothing before another is tried.
	silence = 7 * time.Second
	// longestPause, between tries, is well within a lease.
	longestPause = time.Second
)

// Uplink is a worker's tunnel, which opens again whenever it breaks.
type Uplink struct {
	Link *bus.Link

	client   *client.Client
	log      *slog.Logger
	instance string
	id       string
	conn     *nats.Conn
	ctx      context.Context
	stop     context.CancelFunc
	// opened holds a tunnel until NATS dials. NATS does so under a lock that every publisher needs.
	opened chan net.Conn
	failed chan error
}

// Join waits until a server answers. ctx bounds only that, since a worker that drains still needs its link.
// log may be nil.
func Join(ctx context.Context, c *client.Client, log *slog.Logger) (*Uplink, error) {
	u := &Uplink{
		client: c, log: cmp.Or(log, slog.New(slog.DiscardHandler)), instance: rand.Text()[:fleetwire.InstanceLength],
		opened: make(chan net.Conn, 1), failed: make(chan error, 1),
	}
	u.ctx, u.stop = context.WithCancel(context.WithoutCancel(ctx))
	var err error
	for u.conn == nil && err == nil {
		if err = u.open(ctx); err == nil {
			u.conn, _ = u.logIn() // a server that went down just then is waited for like any other
		}
	}
	if err == nil {
		u.Link, err = bus.NewLink(u.conn, u.id)
	}
	if err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

// Failed yields an error once the link is lost for good, as when the token is revoked.
func (u *Uplink) Failed() <-chan error { return u.failed }

// Close ends the link.
func (u *Uplink) Close() {
	u.stop()
	if u.conn != nil {
		u.conn.Close()
	}
}

func (u *Uplink) fail(err error) {
	if u.ctx.Err() == nil {
		select {
		case u.failed <- err:
		default:
		}
	}
}

func (u *Uplink) logIn() (*nats.Conn, error) {
	conn, err := nats.Connect("nats://farm", nats.SetCustomDialer(dialer(u.opened)), nats.SkipHostLookup(), nats.Timeout(silence),
		nats.CustomInboxPrefix(bus.Inbox(u.id)), nats.IgnoreAuthErrorAbort(), nats.MaxReconnects(-1), nats.CustomReconnectDelay(u.reopen),
		// What cannot be sent now is refused, not sent late.
		nats.ReconnectBufSize(-1),
		// Silence tells of a dead link. A late pong may only be behind a large result.
		nats.PingInterval(pingInterval), nats.MaxPingsOutstanding(1000),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil && u.ctx.Err() == nil {
				u.log.Warn("lost the link to the farm", "error", err)
			}
		}),
		nats.ReconnectHandler(func(*nats.Conn) { u.log.Info("the link to the farm is back", "server", u.client.Server()) }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			u.log.Warn("the farm's bus reports a fault", "error", err)
		}))
	if err == nil {
		conn.SetClosedHandler(func(conn *nats.Conn) { u.fail(fmt.Errorf("the farm closed this worker's link: %w", conn.LastError())) })
	}
	return conn, err
}

// reopen runs between NATS's tries, and returns how much longer it is to wait.
func (u *Uplink) reopen(int) time.Duration {
	if err := u.open(u.ctx); err != nil {
		u.fail(err)
		return time.Hour
	}
	return 0
}

// open tries the servers in turn, until one gives a tunnel or refuses for good.
func (u *Uplink) open(ctx context.Context) error {
	var said time.Time
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, longestPause) {
		select { // at random, so that a fleet does not come back all at once
		case <-time.After(pause/2 + mathrand.N(pause/2)):
		case <-ctx.Done():
			return ctx.Err()
		}
		server := u.client.Server()
		tunnel, id, err := u.dial(ctx, server)
		switch {
		case err == nil && cmp.Or(u.id, id) != id:
			return errors.Join(fmt.Errorf("the farm at %s no longer knows this worker by its id; start the worker again", server), tunnel.Close())
		case err == nil:
			u.id = id
			u.opened <- tunnel
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case u.final(err):
			return fmt.Errorf("cannot join the farm at %s: %w", server, err)
		}
		if u.client.GiveUpOn(server); time.Since(said) > time.Minute {
			said = time.Now()
			u.log.Info("waiting for the farm", "server", server, "error", err)
		}
	}
}

// final reports whether to give up. Once the address has worked, only a refused token is a reason:
// a proxy may answer anything while the server behind it restarts.
func (u *Uplink) final(err error) bool {
	if refusal, ok := errors.AsType[*client.Refusal](err); ok && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden) {
		return true
	}
	return u.id == "" && !client.Passing(err)
}

func (u *Uplink) dial(ctx context.Context, server string) (tunnel net.Conn, id string, err error) {
	ctx, cancel := context.WithTimeout(ctx, silence)
	defer cancel()
	address := server + fleetwire.ConnectPath + "?" + fleetwire.InstanceParam + "=" + u.instance
	socket, response, err := websocket.Dial(ctx, address, &websocket.DialOptions{HTTPClient: u.client.HTTP})
	if err != nil {
		if response != nil && response.StatusCode != http.StatusSwitchingProtocols {
			err = client.ReadRefusal(response)
		}
		return nil, "", err
	}
	return fleetwire.Stream(socket, silence), response.Header.Get(fleetwire.WorkerHeader), nil
}

// dialer hands NATS the tunnel that was opened for it.
type dialer chan net.Conn

func (d dialer) Dial(string, string) (net.Conn, error) {
	select {
	case tunnel := <-d:
		return tunnel, nil
	default:
		return nil, net.ErrClosed
	}
}
