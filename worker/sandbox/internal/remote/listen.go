package remote

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// maxStreams bounds the buffers that a guest can make the worker hold.
const maxStreams = 2 * wire.MaxConnections

type listeners struct {
	accepting sync.Once
	byPort    sync.Map
}

func (r *remote) Listen(ctx context.Context, port int) (net.Listener, error) {
	l := &listener{port: port, conns: make(chan net.Conn), closed: make(chan struct{}), ended: r.session.CloseChan()}
	if _, taken := r.listeners.byPort.LoadOrStore(port, l); taken {
		return nil, &net.OpError{Op: "listen", Addr: l.Addr(), Err: net.InvalidAddrError("the port is taken")}
	}
	r.listeners.accepting.Do(func() { go r.accept() })
	if err := r.exchange(ctx, wire.Request{Listen: port}, nil, nil); err != nil {
		r.listeners.byPort.Delete(port)
		return nil, err
	}
	return l, nil
}

func (r *remote) accept() {
	for {
		stream, err := r.session.AcceptStream()
		if err != nil {
			return
		}
		if r.session.NumStreams() > maxStreams {
			_ = r.session.Close() // a closed stream would keep its buffer, and an honest agent opens fewer
			return
		}
		go r.deliver(stream)
	}
}

func (r *remote) deliver(stream *yamux.Stream) {
	var request wire.Request
	_ = stream.SetReadDeadline(time.Now().Add(waits * waitLength))
	err := wire.NewConn(stream, 1024).ReceiveMessage(&request)
	_ = stream.SetReadDeadline(time.Time{})
	if found, ok := r.listeners.byPort.Load(request.Accepted); ok && err == nil {
		l := found.(*listener)
		select {
		case l.conns <- guestConn{stream}:
			return
		case <-l.closed:
		case <-l.ended:
		}
	}
	_ = stream.Close()
}

// guestConn gives yamux's half-close the name that TCP has for it.
type guestConn struct{ *yamux.Stream }

func (c guestConn) CloseWrite() error { return c.Stream.Close() }

func (c guestConn) Close() error {
	_ = c.SetReadDeadline(time.Now())
	return c.Stream.Close()
}

type listener struct {
	port      int
	conns     chan net.Conn
	closed    chan struct{}
	closeOnce sync.Once
	ended     <-chan struct{}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
	case <-l.ended:
	}
	return nil, net.ErrClosed
}

func (l *listener) Close() error {
	l.closeOnce.Do(func() { close(l.closed) })
	return nil
}

func (l *listener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: l.port} }
