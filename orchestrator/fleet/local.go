package fleet

import (
	"context"
	"net"
	"net/http"

	"github.com/rollfarm/rollfarm/internal/client"
)

// Local returns a client of a Fleet, or of a handler that stands for one, for the server's own worker.
// It needs no token and no port: its requests go through memory, until ctx ends.
func Local(ctx context.Context, fleet http.Handler) (*client.Client, error) {
	c, err := client.New("this-server", "", "")
	if err != nil {
		return nil, err
	}
	l := pipes{ctx, make(chan net.Conn)}
	server := &http.Server{Handler: fleet, BaseContext: func(net.Listener) context.Context { return ctx }}
	go func() { _ = server.Serve(l) }()
	context.AfterFunc(ctx, func() { _ = server.Close() })
	c.HTTP.Transport = &http.Transport{DialContext: l.dial}
	return c, nil
}

// pipes is a listener that lasts as long as its context.
type pipes struct {
	ctx     context.Context
	waiting chan net.Conn
}

func (l pipes) dial(context.Context, string, string) (net.Conn, error) {
	ours, theirs := net.Pipe()
	select {
	case l.waiting <- theirs:
		return ours, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-l.waiting:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (pipes) Close() error   { return nil }
func (pipes) Addr() net.Addr { return &net.UnixAddr{Net: "pipe"} }
