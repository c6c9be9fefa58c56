package guest

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

var forwarding = make(chan struct{}, wire.MaxConnections)

// ports are the loopback ports that lead to the host.
type ports struct {
	// busy counts listeners and connections, all of which end with their session.
	busy sync.WaitGroup
	// parked holds, by port, the descriptor of an ended session's listener. A
	// program that connects around a capture then waits, and is not refused.
	parked sync.Map
}

// forward carries connections to a port over to the host, while the session lasts.
func (p *ports) forward(session *yamux.Session, port int) error {
	listener, err := p.listen(port)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	p.busy.Go(func() {
		<-session.CloseChan()
		p.park(port, listener)
		cancel()
	})
	p.busy.Go(func() {
		for ctx.Err() == nil {
			if inside, err := listener.AcceptTCP(); err == nil {
				_ = inside.SetKeepAlive(false) // its probes would wake a resting guest
				forwarding <- struct{}{}
				p.busy.Go(func() {
					carry(ctx, session, port, inside)
					<-forwarding
				})
			} else if errors.Is(err, net.ErrClosed) {
				return
			} else { // out of descriptors, for now
				time.Sleep(shortestTick)
			}
		}
	})
	return nil
}

func (p *ports) listen(port int) (*net.TCPListener, error) {
	fd, ok := p.parked.LoadAndDelete(port)
	if !ok {
		return net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	}
	socket := os.NewFile(uintptr(fd.(int)), "listener")
	defer func() { _ = socket.Close() }()
	listener, err := net.FileListener(socket)
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// park keeps a bare descriptor, since an old gVisor cannot save a socket that Go's poller watches.
func (p *ports) park(port int, listener *net.TCPListener) {
	if raw, err := listener.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if kept, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
				p.parked.Store(port, kept)
			}
		})
	}
	_ = listener.Close()
}

func carry(ctx context.Context, session *yamux.Session, port int, inside net.Conn) {
	defer context.AfterFunc(ctx, func() { _ = inside.Close() })()
	outside, err := session.OpenStream()
	if err != nil || wire.NewConn(outside, 0).SendMessage(wire.Request{Accepted: port}) != nil {
		_ = inside.Close()
		return
	}
	wire.Join(inside, outside)
}
