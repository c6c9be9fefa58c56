package remote

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

type fakeMachine struct{ cpu time.Duration }

func (m *fakeMachine) CPU() (time.Duration, bool) { return m.cpu, true }
func (m *fakeMachine) Fault(bool) error           { return nil }
func (m *fakeMachine) Destroy() error             { return nil }

// Invariant 4: a second of work is a second, however long load and emulation stretch it.
func TestClockLeavesOutLoadAndEmulation(t *testing.T) {
	for _, scale := range []float64{1, 10} {
		machine, now := &fakeMachine{}, time.Now()
		c := newClock(machine, scale, now)
		// The host gives one twentieth of a CPU, and the guest believes that it had all of it.
		for tick := range time.Duration(20 * scale) {
			now, machine.cpu = now.Add(time.Second), machine.cpu+time.Second/20
			c.advance(now, wire.Event{CPU: (tick + 1) * time.Second, Runnable: true}, false)
		}
		const margin = 10 * time.Millisecond
		if c.overCPU(time.Second+margin) || !c.overCPU(time.Second-margin) || c.overWall(time.Second+margin) || !c.overWall(time.Second-margin) {
			t.Errorf("at scale %v: %v of CPU and %v of wall time", scale, c.cpu, c.wall)
		}
		c.advance(now.Add(time.Second), wire.Event{}, false)
		if !c.overWall(2*time.Second - margin) {
			t.Errorf("at scale %v, a second asleep brought wall time to %v", scale, c.wall)
		}
	}
}

// hostileGuest answers every request with answer.
func hostileGuest(t *testing.T, answer func(conn *wire.Conn, raw io.Writer)) sandbox.Sandbox {
	ours, theirs := net.Pipe()
	go func() {
		hello := wire.NewConn(theirs, wire.GuestLimit)
		_, _ = hello.ReceiveMessage(new(wire.Hello)), hello.SendMessage(wire.Ready{})
		session, _ := yamux.Server(theirs, wire.Multiplexing())
		for {
			stream, err := session.AcceptStream()
			if err != nil {
				return
			}
			go answer(wire.NewConn(stream, wire.GuestLimit), stream)
		}
	}()
	box, err := Connect(t.Context(), ours, &fakeMachine{}, sandbox.Info{CPUScale: 1})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = box.Destroy() })
	return box
}

// Invariant 8.
func TestHostileGuest(t *testing.T) {
	for name, answer := range map[string]func(*wire.Conn, io.Writer){
		"a giant frame":    func(_ *wire.Conn, raw io.Writer) { _, _ = raw.Write([]byte{1, 255, 255, 255, 255}) },
		"nonsense":         func(conn *wire.Conn, _ io.Writer) { _ = conn.Send(99, []byte("\xff")) },
		"its own verdict":  func(conn *wire.Conn, _ io.Writer) { _ = conn.SendMessage(wire.Event{Status: "passed"}) },
		"a sudden goodbye": func(_ *wire.Conn, raw io.Writer) { _ = raw.(io.Closer).Close() },
	} {
		if _, err := hostileGuest(t, answer).Exec(t.Context(), process.Command{}); !errors.Is(err, process.ErrBroken) {
			t.Errorf("%s gave %v", name, err)
		}
	}
	flood := hostileGuest(t, func(conn *wire.Conn, _ io.Writer) {
		for conn.Send(wire.KindData, make([]byte, 1<<10)) == nil {
		}
	})
	if err := flood.Changes(t.Context(), nil, 1<<20, io.Discard); !errors.Is(err, process.ErrTooLarge) {
		t.Errorf("endless changes gave %v", err)
	}
}

// Invariant 2: only a guest that has been given something can have been broken by it.
func TestAGuestThatDiesBetweenRequests(t *testing.T) {
	ping := func(box *remote) error { return box.Ping(t.Context()) }
	put := func(box *remote) error { return box.Put(t.Context(), strings.NewReader("")) }
	exec := func(box *remote) error {
		_, err := box.Exec(t.Context(), process.Command{})
		return err
	}
	for name, c := range map[string]struct {
		before func(*remote) error
		broken bool
	}{"a ping": {ping, false}, "files": {put, false}, "a command": {exec, true}} {
		box := hostileGuest(t, func(conn *wire.Conn, _ io.Writer) {
			_ = conn.SendMessage(wire.Event{Status: process.Exited})
		}).(*remote)
		if err := c.before(box); err != nil {
			t.Fatal(err)
		}
		_ = box.session.Close()
		for range 2 {
			if err := exec(box); err == nil || errors.Is(err, process.ErrBroken) != c.broken {
				t.Errorf("a death after %s gave %v", name, err)
			}
		}
	}

	box := hostileGuest(t, func(_ *wire.Conn, raw io.Writer) { _ = raw.(io.Closer).Close() }).(*remote)
	for _, request := range []func(*remote) error{put, exec} {
		if err := request(box); !errors.Is(err, process.ErrBroken) {
			t.Errorf("a guest that died of its files gave %v", err)
		}
	}
}
