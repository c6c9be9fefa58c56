// Package guest is the first process of every sandbox: it sets up the root,
// then runs commands and moves files for the worker.
package guest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// agent serves one sandbox. Each runtime's start-up fills in what it has.
type agent struct {
	// plain is the merged view, upper its writable layer and lower the image.
	plain        view
	upper, lower *os.Root
	// outside is the folder above the root, on a kernel without mount namespaces.
	outside  *os.File
	shielded sync.Map      // of *view, by number
	views    atomic.Uint32 // made so far, in all sessions
	ports    ports
	confine  confinement
	// ownKernel says that clock and entropy are this sandbox's to set.
	ownKernel bool
	paused    bool

	processes *processTable
	tracer    *tracer
	// given is the files as the first traced command found them.
	given  atomic.Pointer[survey]
	python *warmPython // nil without one
	env    wire.Environment
	user   account

	mu    sync.Mutex
	kills map[streamName]chan struct{}
	// resting has the commands that rest, by their kill signals, with their stopped timers.
	resting map[<-chan struct{}]*time.Timer
	standby []*launch
	roused  bool
	// ruled starts the commands that have program rules.
	ruled thread
}

// streamName tells a stream from those of earlier sessions.
type streamName struct {
	session *yamux.Session
	id      uint32
}

// serve answers Hellos on stream, and after the one that starts a fork,
// requests. It returns io.EOF if the host hangs up before that.
func (a *agent) serve(stream io.ReadWriteCloser) error {
	conn := wire.NewConn(stream, wire.GuestLimit)
	for {
		var hello wire.Hello
		if err := conn.ReceiveMessage(&hello); err != nil {
			return err
		}
		var ready wire.Ready
		var err error
		switch {
		case hello.Prepare != nil:
			ready, err = a.prepare(*hello.Prepare)
		case hello.Rehearse:
			a.rehearse()
		case hello.Calibrate:
			wire.Calibrate()
			a.confine.firstTick = longestTick // only an emulated guest is calibrated
		case hello.Pause && a.ownKernel:
			a.paused, err = true, a.confine.freeze(true)
		case hello.Start != nil && a.ownKernel:
			if err = assumeIdentity(*hello.Start); err == nil && a.paused {
				a.paused, err = false, a.confine.freeze(false)
			}
		}
		if err := conn.SendMessage(withError(ready, err)); err != nil {
			return err
		}
		if hello.Start == nil {
			continue
		}
		if !hello.Tunnel {
			return a.serveRequests(stream)
		}
		tunnel := wire.NewTunnel(stream)
		if err := a.serveRequests(tunnel); !tunnel.Ended() {
			return err
		}
		a.shielded.Clear()
		a.ports.busy.Wait()
	}
}

// environmentError is a failure that the job's own definition causes.
type environmentError struct{ error }

func withError(ready wire.Ready, err error) wire.Ready {
	if err != nil {
		ready.Error = err.Error()
		ready.BadEnvironment = errors.As(err, new(environmentError))
	}
	return ready
}

func (a *agent) serveRequests(stream io.ReadWriteCloser) error {
	session, err := yamux.Server(stream, wire.Multiplexing())
	if err != nil {
		return err
	}
	for {
		stream, err := session.AcceptStream()
		if err != nil {
			return fmt.Errorf("the host hung up: %v", err)
		}
		go a.handle(stream)
	}
}

func (a *agent) handle(stream *yamux.Stream) {
	defer func() { _ = stream.Close() }()
	conn := wire.NewConn(stream, wire.GuestLimit)
	var request wire.Request
	if conn.ReceiveMessage(&request) != nil {
		return
	}
	v := &a.plain
	if shielded, ok := a.shielded.Load(request.View); ok {
		v = shielded.(*view)
	}
	var err error
	switch {
	case request.Shield != nil:
		err = a.shield(request.View, *request.Shield)
	case request.Exec != nil:
		name := streamName{stream.Session(), stream.StreamID()}
		a.exec(v, conn, *request.Exec, a.killSignal(name))
		a.forgetKillSignal(name)
		return
	case request.Kill != 0:
		select {
		case a.killSignal(streamName{stream.Session(), request.Kill}) <- struct{}{}:
		default:
		}
		return
	case request.Rest != 0:
		a.rest(conn, a.killSignal(streamName{stream.Session(), request.Rest}))
		return
	case request.Ping:
		defer a.rouseStandby()
	case request.Put:
		data := &dataReader{conn: conn}
		err = a.confine.quota.admit(data, func(tar io.Reader) (err error) {
			v.withFiles(func() { err = unpack(v.root, tar) })
			return err
		})
		_, _ = io.Copy(io.Discard, data) // the host reads our answer only after its last write
	case request.Restore:
		data := &dataReader{conn: conn}
		err = a.restoreFiles(data)
		_, _ = io.Copy(io.Discard, data)
	case request.Get != nil && request.Get.Exact:
		err = a.saveFiles(request.Get.Limit, conn.Writer(wire.KindData))
	case request.Get != nil:
		v.withFiles(func() { err = a.pack(v, *request.Get, conn.Writer(wire.KindData)) })
	case request.PolledSockets:
		err = findPolledSocket()
	case request.Listen != 0:
		err = a.ports.forward(stream.Session(), request.Listen)
	}
	done := wire.Done{TooLarge: errors.Is(err, errTooLarge)}
	if err != nil {
		done.Error = err.Error()
	}
	_ = conn.SendMessage(done)
}

// killSignal is made by whichever comes first, the command or its kill.
func (a *agent) killSignal(id streamName) chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.kills == nil {
		a.kills = map[streamName]chan struct{}{}
	}
	if a.kills[id] == nil {
		a.kills[id] = make(chan struct{}, 1)
	}
	return a.kills[id]
}

func (a *agent) forgetKillSignal(id streamName) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.kills, id)
}

// dataReader reads data frames up to the end frame, and passes messages on.
type dataReader struct {
	conn      *wire.Conn
	onMessage func([]byte)
	rest      []byte
	err       error
}

func (r *dataReader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 && r.err == nil {
		kind, payload, err := r.conn.Receive()
		switch {
		case err != nil:
			r.err = io.ErrUnexpectedEOF
		case kind == wire.KindEnd:
			r.err = io.EOF
		case kind == wire.KindData:
			r.rest = payload
		case r.onMessage != nil:
			r.onMessage(payload)
		}
	}
	if len(r.rest) == 0 {
		return 0, r.err
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}
