package remote

import (
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Invariant 8: no guest can hold up a capture.
func TestDetachFromHostileGuest(t *testing.T) {
	for name, behave := range map[string]func(*wire.Conn, net.Conn){
		"never reads":   func(*wire.Conn, net.Conn) {},
		"never answers": func(_ *wire.Conn, raw net.Conn) { _, _ = io.Copy(io.Discard, raw) },
		"never stops": func(conn *wire.Conn, raw net.Conn) {
			go func() { _, _ = io.Copy(io.Discard, raw) }()
			for conn.Send(wire.KindData, nil) == nil {
			}
		},
		"never pauses": func(conn *wire.Conn, _ net.Conn) {
			_, _, _ = conn.Receive()
			_ = conn.Send(wire.KindEnd, nil)
		},
		"ends first, and never reads": func(conn *wire.Conn, _ net.Conn) { _ = conn.Send(wire.KindEnd, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			ours, theirs := net.Pipe()
			go func() {
				conn := wire.NewConn(theirs, wire.GuestLimit)
				_, _ = conn.ReceiveMessage(new(wire.Hello)), conn.SendMessage(wire.Ready{})
				behave(conn, theirs)
			}()
			link, err := Attach(t.Context(), ours, &fakeMachine{}, sandbox.Info{CPUScale: 1}, false)
			if err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			if link.Detach(ctx) == nil {
				t.Error("it was taken to be ready for a capture")
			}
		})
	}
}
