// Package bustest gives tests a real NATS server in their own process.
package bustest

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// Open returns a bus on a server that lasts until the test ends.
func Open(t testing.TB) *bus.Bus {
	t.Helper()
	b, _ := OpenShared(t)
	return b
}

// OpenShared also returns a way to make more connections to that server.
func OpenShared(t testing.TB) (*bus.Bus, func() *nats.Conn) {
	t.Helper()
	s, err := server.NewServer(&server.Options{DontListen: true, NoSigs: true, JetStream: true, StoreDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	connect := func() *nats.Conn {
		conn, err := nats.Connect("", nats.InProcessServer(s), nats.Timeout(time.Minute))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(conn.Close)
		return conn
	}
	b, err := bus.Open(t.Context(), connect(), bus.Config{})
	if err != nil {
		t.Fatal(err)
	}
	return b, connect
}
