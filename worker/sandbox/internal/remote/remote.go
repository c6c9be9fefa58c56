package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Machine is a runtime's hold on one running sandbox.
type Machine interface {
	// CPU is the time that the sandbox has used by the host's own count, if there is one.
	CPU() (time.Duration, bool)
	// Fault is asked after each command and each failure, and returns an error if
	// the host has done the sandbox harm. broken says that the guest has stopped answering.
	Fault(broken bool) error
	Destroy() error
}

var errDestroyed = errors.New("the sandbox was destroyed")

// transferTimeout bounds a guest that trickles, at far below any real rate.
const transferTimeout = time.Hour

// remote is a view of a connection; view 0 is the sandbox as it started.
type remote struct {
	*connection
	view uint32
}

type connection struct {
	views atomic.Uint32
	// used is set by the first command, whose effects may come at any later time.
	used atomic.Bool
	// suspects counts the transfers of files that the guest has begun and not finished.
	suspects atomic.Int32
	// noProgram makes Ping an empty request, which is answered and rouses nothing.
	noProgram bool

	session *yamux.Session
	machine Machine
	scale   float64

	listeners listeners

	destroyed   atomic.Bool
	destroyOnce sync.Once
	destroyErr  error
}

func (r *remote) Destroy() error {
	r.destroyOnce.Do(func() {
		r.destroyed.Store(true)
		r.destroyErr = r.machine.Destroy()
		_ = r.session.Close()
	})
	return r.destroyErr
}

// broke says who is to blame for a failed exchange with the guest.
func (r *remote) broke(ctx context.Context, cause error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if r.destroyed.Load() {
		return errDestroyed
	}
	_ = r.session.Close() // so that no other call waits it out again
	return r.Blame(cause)
}

// Blame turns a guest's failure into process.ErrBroken, unless the host has
// done it harm or nothing that the guest was given can have.
func (c *connection) Blame(cause error) error {
	if fault := c.machine.Fault(true); fault != nil {
		return fault
	}
	if machine, ok := c.machine.(interface{ Explain(error) error }); ok {
		cause = machine.Explain(cause)
	}
	if !c.used.Load() && c.suspects.Load() == 0 {
		return fmt.Errorf("the sandbox died before any command had run in it: %v", cause)
	}
	return fmt.Errorf("%w: %v", process.ErrBroken, cause)
}

// call is one request's stream.
type call struct {
	*wire.Conn
	stream *patientStream
}

func (r *remote) open(request wire.Request) (call, error) {
	stream, err := r.session.OpenStream()
	if err != nil {
		return call{}, err
	}
	request.View = r.view
	patient := &patientStream{Stream: stream}
	c := call{wire.NewConn(patient, wire.HostLimit), patient}
	return c, c.SendMessage(request)
}

// exchange makes a request that ends with Done. It sends input, if any, and
// writes the data that comes back to output.
func (r *remote) exchange(ctx context.Context, request wire.Request, input io.Reader, output io.Writer) error {
	c, err := r.open(request)
	if err != nil {
		return r.broke(ctx, err)
	}
	defer c.stream.abandon()
	// Files can be made to break the guest that packs or unpacks them.
	carriesFiles := input != nil || output != nil
	if carriesFiles {
		r.suspects.Add(1)
	}
	defer context.AfterFunc(ctx, c.stream.abandon)()
	defer time.AfterFunc(transferTimeout, c.stream.abandon).Stop()
	if input != nil {
		source := &watchedReader{Reader: input}
		if err := c.sendAll(source); source.err != nil {
			return source.err
		} else if err != nil {
			return r.broke(ctx, err)
		}
	}
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return r.broke(ctx, err)
		}
		if kind == wire.KindData && output != nil {
			if _, err := output.Write(payload); err != nil {
				go c.discard()
				return err
			}
			continue
		}
		var done wire.Done
		if err := json.Unmarshal(payload, &done); err != nil {
			return r.broke(ctx, err)
		}
		if carriesFiles {
			r.suspects.Add(-1)
		}
		return r.outcome(done)
	}
}

func (r *remote) outcome(done wire.Done) error {
	switch {
	case done.TooLarge:
		return process.ErrTooLarge
	case done.Error == "":
		return nil
	}
	if fault := r.machine.Fault(false); fault != nil {
		return fault
	}
	return fmt.Errorf("%w: %.500q", process.ErrRefused, done.Error)
}

func (c call) sendAll(input io.Reader) error {
	if _, err := io.Copy(c.Writer(wire.KindData), input); err != nil {
		return err
	}
	return c.Send(wire.KindEnd, nil)
}

// discard lets the guest finish what it is sending.
func (c call) discard() {
	_ = c.stream.SetReadDeadline(time.Now().Add(time.Minute))
	_, _ = io.Copy(io.Discard, c.stream.Stream)
}

// Ping checks that the guest answers, and lets it get ready for a first command.
func (r *remote) Ping(ctx context.Context) error {
	return r.exchange(ctx, wire.Request{Ping: !r.noProgram}, nil, nil)
}

// ExpectNoProgram tells a sandbox from Connect, before its first use, that it need not get the warm programs ready.
func ExpectNoProgram(box sandbox.Sandbox) { box.(*remote).noProgram = true }

func (r *remote) Put(ctx context.Context, tar io.Reader) error {
	return r.exchange(ctx, wire.Request{Put: true}, tar, nil)
}

func (r *remote) Shield(ctx context.Context, dirs []string) (sandbox.Sandbox, error) {
	view := &remote{r.connection, r.views.Add(1)}
	if err := view.exchange(ctx, wire.Request{Shield: &dirs}, nil, nil); err != nil {
		return nil, err
	}
	return view, nil
}

func (r *remote) Get(ctx context.Context, paths []string, limit int64, tar io.Writer) error {
	return r.get(ctx, wire.Get{Paths: paths, Limit: limit}, tar)
}

func (r *remote) Changes(ctx context.Context, paths []string, limit int64, tar io.Writer) error {
	return r.get(ctx, wire.Get{Paths: paths, Limit: limit, Changed: true}, tar)
}

func (r *remote) get(ctx context.Context, request wire.Get, tar io.Writer) error {
	const trailer = 4 << 10 // a tar's padding and end marks
	return r.exchange(ctx, wire.Request{Get: &request}, nil, &boundedWriter{tar, min(request.Limit, 1<<62) + trailer})
}

type boundedWriter struct {
	to   io.Writer
	left int64
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	if w.left -= int64(len(p)); w.left < 0 {
		return 0, process.ErrTooLarge
	}
	return w.to.Write(p)
}

// watchedReader tells the caller's own failure from the guest's.
type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != io.EOF {
		r.err = err
	}
	return n, err
}
