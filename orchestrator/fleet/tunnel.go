package fleet

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/coder/websocket"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

const (
	// silence ends the tunnel of a worker that is gone. One that lives pings far more often.
	silence = 30 * time.Second
	// bufferSize is small, since there are three for each of a thousand workers.
	bufferSize = 4 << 10
)

var errCutOff = errors.New("this server cannot reach NATS at present")

// connect serves one tunnel, until either end or the request's context ends it.
func (f *Fleet) connect(w http.ResponseWriter, r *http.Request) {
	instance := r.URL.Query().Get(fleetwire.InstanceParam)
	if len(instance) != fleetwire.InstanceLength || strings.Trim(instance, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789") != "" {
		refuse(w, http.StatusBadRequest, "%s must be %d capitals and digits; join with `rollfarm worker`", fleetwire.InstanceParam, fleetwire.InstanceLength)
		return
	}
	if !f.config.Bus.Connected() {
		refuse(w, http.StatusServiceUnavailable, "%v", errCutOff)
		return
	}
	// The instance has a fixed length, so no two tokens can come by the same id.
	worker := cmp.Or(access.From(r.Context()).TokenID, "local") + "-" + instance
	pipe, pass, err := f.config.Door.Admit(bus.Rights(worker))
	if err != nil {
		refuse(w, http.StatusServiceUnavailable, "open a tunnel: %v", err)
		return
	}
	defer func() { _ = pipe.Close() }()
	if f.bridge != nil {
		drop, err := f.bridge.Carry(worker)
		if err != nil {
			refuse(w, http.StatusServiceUnavailable, "open a tunnel: %v", err)
			return
		}
		defer drop()
	}
	w.Header().Set(fleetwire.WorkerHeader, worker)
	socket, err := websocket.Accept(w, r, nil)
	if err != nil {
		return // Accept has answered
	}
	stream := fleetwire.Stream(socket, silence)
	end := func() { _, _ = pipe.Close(), stream.Close() }
	defer end()
	defer context.AfterFunc(r.Context(), end)()
	defer context.AfterFunc(f.ctx, end)()
	go func() {
		_, _ = io.CopyBuffer(stream, pipe, make([]byte, bufferSize))
		end()
	}()

	err = newGuard(stream, pipe, worker, pass, f.config.Bus.Connected).run()
	level := slog.LevelDebug
	if errors.Is(err, errForbidden) {
		level = slog.LevelWarn
	}
	f.config.Log.Log(f.ctx, level, "closed a worker's tunnel", "worker", worker, "address", r.RemoteAddr, "reason", err)
}
