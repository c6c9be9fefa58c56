package guest

import (
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

var forwarding = make(chan struct{}, wire.MaxConnections)

// forward carries connections to a loopback port over to the host, while the session lasts.
func (a *agent) forward(session *yamux.Session, port int) error {
	accepted, err := a.listen(port)
	if err != nil {
		return err
	}
	go func() {
		for {
			select {
			case inside := <-accepted:
				carry(session, port, inside)
			case <-session.CloseChan():
				return
			}
		}
	}()
	return nil
}

// listen keeps a port from one session to the next, so that a program which
// connects around a capture waits and is not refused.
func (a *agent) listen(port int) (<-chan net.Conn, error) {
	if known, ok := a.ports.Load(port); ok {
		return known.(chan net.Conn), nil
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		return nil, err
	}
	accepted := make(chan net.Conn)
	a.ports.Store(port, accepted)
	go func() {
		for {
			if inside, err := listener.Accept(); err == nil {
				accepted <- inside
			} else { // out of descriptors, for now
				time.Sleep(shortestTick)
			}
		}
	}()
	return accepted, nil
}

func carry(session *yamux.Session, port int, inside net.Conn) {
	forwarding <- struct{}{}
	outside, err := session.OpenStream()
	if err != nil || wire.NewConn(outside, 0).SendMessage(wire.Request{Accepted: port}) != nil {
		_ = inside.Close()
		<-forwarding
		return
	}
	go func() {
		wire.Join(inside, outside)
		<-forwarding
	}()
}
