package guest

import (
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

var forwarding = make(chan struct{}, wire.MaxConnections)

// forward carries connections to a loopback port over to the host.
func forward(session *yamux.Session, port int) error {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		return err
	}
	go func() {
		for {
			inside, err := listener.Accept()
			if err != nil { // out of descriptors, for now
				time.Sleep(shortestTick)
				continue
			}
			forwarding <- struct{}{}
			outside, err := session.OpenStream()
			if err != nil || wire.NewConn(outside, 0).SendMessage(wire.Request{Accepted: port}) != nil {
				_ = inside.Close()
				<-forwarding
				continue
			}
			go func() {
				wire.Join(inside, outside)
				<-forwarding
			}()
		}
	}()
	return nil
}
