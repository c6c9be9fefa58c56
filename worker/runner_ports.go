package worker

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// switchboard keeps a sandbox's ports open from one grant to the next, so that
// the agent cannot take the port that its grader will need.
type switchboard struct {
	box   sandbox.Sandbox
	ports map[int]*port
}

type port struct {
	net.Listener
	tenant atomic.Pointer[tenant]
}

// tenant is one grant's use of a port.
type tenant struct {
	address net.Addr
	conns   chan net.Conn
	closed  chan struct{}
	once    sync.Once
}

func (s *switchboard) Listen(ctx context.Context, number int) (net.Listener, error) {
	p, open := s.ports[number]
	if !open {
		listener, err := s.box.Listen(ctx, number)
		if err != nil {
			return nil, err
		}
		if p = (&port{Listener: listener}); s.ports == nil {
			s.ports = map[int]*port{}
		}
		s.ports[number] = p
	}
	t := &tenant{address: p.Addr(), conns: make(chan net.Conn), closed: make(chan struct{})}
	if p.tenant.Store(t); !open {
		go p.deliver()
	}
	return t, nil
}

func (s *switchboard) close() {
	for _, p := range s.ports {
		_ = p.Close()
	}
}

func (p *port) deliver() {
	for {
		conn, err := p.Accept()
		if err != nil {
			return
		}
		t := p.tenant.Load()
		select {
		case t.conns <- conn:
		case <-t.closed:
			_ = conn.Close()
		}
	}
}

func (t *tenant) Accept() (net.Conn, error) {
	select {
	case conn := <-t.conns:
		return conn, nil
	case <-t.closed:
		return nil, net.ErrClosed
	}
}

func (t *tenant) Close() error {
	t.once.Do(func() { close(t.closed) })
	return nil
}

func (t *tenant) Addr() net.Addr { return t.address }
