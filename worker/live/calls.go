package live

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

// everyCall is the weight of a call that needs the sandbox to itself. The others weigh one.
const everyCall = 1 << 20

// busyWait is how long such a call waits for the others.
var busyWait = 10 * time.Second

// request is one from a server, and the writer of its answer.
type request struct {
	*http.Request
	w    http.ResponseWriter
	body *body
	user string
	host *Host
	// letGo gives back the memory that was held for the body, which the request's end does anyway.
	letGo  func()
	spools []*scratch.Spool
}

// body is a request's. A command's input may still be reading it while it is drained.
type body struct {
	mu   sync.Mutex
	from io.Reader
}

func (b *body) Read(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.from.Read(data)
}

// route adds a handler, which returns an error only if it has written nothing.
func (h *Host) route(pattern string, serve func(*request) error) {
	h.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		call := &request{Request: r, w: w, body: &body{from: r.Body}, user: r.Header.Get(livewire.UserHeader),
			host: h, letGo: func() {}}
		defer call.close()
		err := serve(call)
		if err == nil {
			return
		} else if r.Context().Err() != nil {
			err = errStopped // or else the client has gone, and hears nothing
		} else if !errors.As(err, new(*livewire.Failure)) {
			h.Log.Warn("a call to a live sandbox failed", "route", pattern, "error", err)
		}
		_, _ = io.Copy(io.Discard, call.body) // a client that is still sending would not hear the answer
		livewire.WriteFailure(w, err)
	})
}

func (r *request) sees(owner string) bool {
	return owner == r.user || r.Header.Get(livewire.SeesAllHeader) != ""
}

// mayHave is sees for what the request names.
func (r *request) mayHave(owner string) bool {
	if !r.sees(owner) {
		r.w.Header().Set(livewire.ConcealedHeader, "1")
	}
	return r.sees(owner)
}

func (r *request) close() {
	r.letGo()
	for _, s := range r.spools {
		s.Close()
	}
}

// spool returns an empty one, which lasts as long as the request.
func (r *request) spool() *scratch.Spool {
	s := &scratch.Spool{Dir: r.host.Runner.TempDir}
	r.spools = append(r.spools, s)
	return s
}

func (r *request) decode(into any) error { return r.decodeIf((*budget.Body).Check, into) }

// decodeIf takes the whole body, checks it, and waits for the memory to decode it.
func (r *request) decodeIf(check func(*budget.Body) error, into any) error {
	body, err := budget.Receive(r.host.Runner.TempDir, r.body)
	if err != nil {
		return err
	}
	defer body.Close()
	if err := check(body); err != nil {
		return livewire.TooLarge.Errorf("the body is refused: %v", err)
	}
	release, err := r.host.memory.Hold(r.Context(), r.user, body.Cost())
	if err != nil {
		return err
	}
	r.letGo = release
	return livewire.Decode(body.Open(), into)
}

func (r *request) reply(status int, value any) error {
	r.letGo() // the client may be slow to read
	return livewire.Write(r.w, status, value)
}

func (r *request) done() error {
	r.w.WriteHeader(http.StatusNoContent)
	return nil
}

// number reads a count of bytes from the query.
func (r *request) number(name string, fallback int64) (int64, error) {
	text := r.URL.Query().Get(name)
	n, err := strconv.ParseInt(cmp.Or(text, strconv.FormatInt(fallback, 10)), 10, 63)
	if err != nil || n < 0 {
		return 0, livewire.Invalid.Errorf("%s is %.40q; give a number of bytes", name, text)
	}
	return n, nil
}

// call is a request that uses a sandbox.
type call struct {
	*request
	box *box
	// ctx ends with the request, and when the sandbox ends or is restored.
	ctx context.Context
	*state
}

// use keeps the sandbox from being idle while serve runs.
func (h *Host) use(r *request, serve func(*call) error) error {
	b, err := h.find(r)
	if err != nil {
		return err
	}
	s, err := b.enter()
	if err != nil {
		return err
	}
	defer b.leave()
	ctx, cancel := context.WithCancel(s.life)
	defer cancel()
	defer context.AfterFunc(r.Context(), cancel)()
	c := &call{request: r, box: b, ctx: ctx, state: s}
	return c.explain(serve(c))
}

// explain says what an error means for the client.
func (c *call) explain(err error) error {
	switch {
	case err == nil, errors.As(err, new(*livewire.Failure)):
		return err
	case c.life.Err() != nil:
		return context.Cause(c.life)
	case errors.Is(err, process.ErrBroken):
		return livewire.SandboxBroken.Errorf("%v; restore a snapshot of it, or create another sandbox", err)
	case errors.Is(err, process.ErrTooLarge):
		return livewire.TooLarge.Errorf("%v", err)
	case errors.Is(err, process.ErrRefused):
		return livewire.FileError.Errorf("%v", err)
	}
	return explain(err)
}

// shared runs beside other calls, but never during a capture or a grading.
func (s *state) shared(ctx context.Context, work func() error) error {
	if err := s.gate.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.gate.Release(1)
	return work()
}

// alone runs with the sandbox to itself. Once begun, work goes on even if the client leaves.
func (c *call) alone(work func(context.Context) error) error {
	waiting, cancel := context.WithTimeout(c.ctx, busyWait)
	defer cancel()
	if err := c.gate.Acquire(waiting, everyCall); err != nil {
		return cmp.Or(c.ctx.Err(), livewire.SandboxBusy.Errorf("other calls are under way in the sandbox; let them end, or start long commands in the background"))
	}
	defer c.gate.Release(everyCall)
	return work(c.life)
}

// run runs a command, whose writers must not fail.
func (c *call) run(ctx context.Context, command process.Command) (exit process.Exit, err error) {
	err = c.shared(ctx, func() error {
		exit, err = c.runNow(ctx, command)
		return err
	})
	return exit, err
}

// runNow is run for a caller that is within shared.
func (c *call) runNow(ctx context.Context, command process.Command) (process.Exit, error) {
	exit, err := c.live.Exec(ctx, command)
	if err != nil && ctx.Err() == nil && !errors.Is(err, process.ErrBroken) && !errors.Is(err, process.ErrRefused) {
		err = livewire.SandboxLost.Errorf("a fault of the farm ended the sandbox (%v); create another", err)
		c.box.endIn(c.state, endedLost, err, nil)
	}
	return exit, err
}
