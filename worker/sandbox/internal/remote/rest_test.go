package remote

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// sleeper is a machine, and a guest whose one command runs until it is killed.
type sleeper struct {
	cpu atomic.Int64
	// onRest is called once the guest has been told to rest.
	onRest          func()
	resting, killed atomic.Bool
}

func (s *sleeper) CPU() (time.Duration, bool) { return time.Duration(s.cpu.Load()), true }
func (s *sleeper) Fault(bool) error           { return nil }
func (s *sleeper) Destroy() error             { return nil }
func (s *sleeper) Rest(context.Context)       {}

func (s *sleeper) answer(conn *wire.Conn) {
	var request wire.Request
	switch _ = conn.ReceiveMessage(&request); {
	case request.Kill != 0:
		s.killed.Store(true)
	case request.Rest != 0:
		s.resting.Store(true)
		s.onRest()
		_, _, _ = conn.Receive()
		s.resting.Store(false)
	default:
		for ; !s.killed.Load(); time.Sleep(50 * time.Millisecond) {
			if !s.resting.Load() {
				_ = conn.SendMessage(wire.Event{CPU: time.Duration(s.cpu.Load())})
			}
		}
		_ = conn.SendMessage(wire.Event{Status: process.Exited})
	}
}

// Invariant 4: a silent guest is woken in time for either limit.
func TestRestLiftsNoLimit(t *testing.T) {
	for name, during := range map[string]func(*sleeper, *atomic.Bool){
		"the endpoint answers": func(_ *sleeper, waiting *atomic.Bool) { waiting.Store(false) },
		"the command computes": func(s *sleeper, _ *atomic.Bool) { s.cpu.Add(int64(time.Minute)) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var waiting atomic.Bool
			waiting.Store(true)
			guest := &sleeper{}
			guest.onRest = func() { during(guest, &waiting) }
			ours, theirs := net.Pipe()
			go func() {
				hello := wire.NewConn(theirs, wire.GuestLimit)
				_, _ = hello.ReceiveMessage(new(wire.Hello)), hello.SendMessage(wire.Ready{})
				session, _ := yamux.Server(theirs, wire.Multiplexing())
				for stream, err := session.AcceptStream(); err == nil; stream, err = session.AcceptStream() {
					go guest.answer(wire.NewConn(stream, wire.GuestLimit))
				}
			}()
			box, err := Connect(t.Context(), ours, guest, sandbox.Info{CPUScale: 1})
			if err != nil {
				t.Fatal(err)
			}
			defer func() { _ = box.Destroy() }()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			exit, err := box.Exec(ctx, process.Command{WallTime: 100 * time.Millisecond, CPUTime: time.Second, Paused: waiting.Load})
			if err != nil || exit.Status != process.Timeout {
				t.Errorf("got %+v, %v", exit, err)
			}
		})
	}
}
