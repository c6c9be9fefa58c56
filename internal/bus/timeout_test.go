package bus

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/tasks"
)

// lossy is a connection that stays up, and loses all that is sent once told to.
type lossy struct {
	net.Conn
	losing atomic.Bool
}

func (l *lossy) InProcessConn() (net.Conn, error) { return l, nil }

func (l *lossy) Write(p []byte) (int, error) {
	if l.losing.Load() {
		return len(p), nil
	}
	return l.Conn.Write(p)
}

func TestALostCallEndsLongBeforeAFarDeadline(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	s, err := server.NewServer(&server.Options{DontListen: true, NoSigs: true, JetStream: true, StoreDir: t.TempDir()})
	must(err)
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	pipe, err := s.InProcessConn()
	must(err)
	wire := &lossy{Conn: pipe}
	conn, err := nats.Connect("", nats.InProcessServer(wire), nats.Timeout(time.Minute))
	must(err)
	t.Cleanup(conn.Close)
	b, err := Open(t.Context(), conn, Config{})
	must(err)

	wire.losing.Store(true)
	ctx, cancel := context.WithTimeout(t.Context(), 3*callTimeout)
	defer cancel()
	r, table := Range{Job: "job"}, NewTable[int](b, "numbers")
	var calls sync.WaitGroup
	for name, call := range map[string]func() error{
		"Post":   func() error { return b.Post(ctx, Demand{Range: r}) },
		"Commit": func() error { return b.Commit(ctx, r, 0, tasks.Result{}) },
		"Read":   func() error { return b.Read(ctx, r, 0, func(Record) error { return nil }) },
		"Follow": func() error { _, err := b.Follow(ctx, r, 0); return err },
		"LoadAt": func() error { _, err := b.LoadAt(ctx, r, 1); return err },
		"Logged": func() error { _, err := b.Logged(ctx, "job"); return err },
		"Get":    func() error { _, _, err := table.Get(ctx, "key"); return err },
		"Swap":   func() error { _, err := table.Swap(ctx, "key", 1, 0); return err },
		"Delete": func() error { return table.Delete(ctx, "key") },
	} {
		calls.Go(func() {
			err := call()
			if deadline, _ := ctx.Deadline(); !errors.Is(err, context.DeadlineExceeded) || !time.Now().Before(deadline) {
				t.Errorf("%s gave %v with %v left, want a timeout of its own", name, err, time.Until(deadline))
			}
		})
	}
	calls.Wait()
}
