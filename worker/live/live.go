// Package live keeps the sandboxes that clients drive call by call, and serves their routes.
package live

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"runtime"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Config needs a Runner. The rest may be zero.
type Config struct {
	Runner *worker.Runner
	// Reserve takes a slot from the worker's jobs, as worker.Worker's does.
	Reserve func() (release func(), ok bool)
	// MaxSandboxes is by default 32 for each core, and at least 128.
	MaxSandboxes int
	// MaxSnapshotBytes bounds snapshots, and the states that forks were made from.
	MaxSnapshotBytes int64
	Metrics          prometheus.Registerer
	Log              *slog.Logger
}

// Host is an http.Handler. It believes the headers that say who calls.
type Host struct {
	Config
	mux     *http.ServeMux
	metrics hostMetrics
	// memory is for the bodies of requests.
	memory *budget.Budget
	// ctx ends when the Host is closed.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// open counts the places that are taken and the captures that are held.
	open sync.WaitGroup

	mu sync.Mutex
	// sandboxes has those that are starting too.
	sandboxes map[string]*box
	graves    graveyard
	snapshots map[string]*snapshot
	captured  int64
}

// New returns a Host with no sandboxes.
func New(config Config) *Host {
	config.MaxSandboxes = cmp.Or(config.MaxSandboxes, max(128, 32*runtime.GOMAXPROCS(0)))
	config.MaxSnapshotBytes = cmp.Or(config.MaxSnapshotBytes, 32<<30)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Reserve == nil {
		config.Reserve = func() (func(), bool) { return func() {}, true }
	}
	h := &Host{Config: config, mux: http.NewServeMux(), sandboxes: map[string]*box{}, snapshots: map[string]*snapshot{}}
	h.ctx, h.cancel = context.WithCancelCause(context.Background())
	h.metrics, h.memory = newHostMetrics(h), budget.New(budget.DefaultSize)

	h.route("POST "+livewire.CensusPath, h.census)
	h.route("POST /v1/sandboxes", h.create)
	h.route("GET /v1/sandboxes", h.list)
	h.route("GET /v1/snapshots", h.listSnapshots)
	h.route("GET /v1/snapshots/{id}", h.getSnapshot)
	h.route("DELETE /v1/snapshots/{id}", h.deleteSnapshot)
	const one = " /v1/sandboxes/{id}"
	h.route("GET"+one, h.get)
	h.route("DELETE"+one, h.destroy)
	h.route("POST"+one+"/score", h.score)
	for pattern, serve := range map[string]func(*call) error{
		"POST" + one + "/keepalive": keepAlive, "POST" + one + "/snapshot": saveSnapshot,
		"POST" + one + "/restore": restore, "POST" + one + "/fork": fork,
		"POST" + one + "/exec": exec, "POST" + one + "/exec/stream": streamExec,
		"POST" + one + "/processes": startProcess, "GET" + one + "/processes/{process}": pollProcess, "DELETE" + one + "/processes/{process}": killProcess,
		"GET" + one + "/file": readFile, "PUT" + one + "/file": writeFile, "GET" + one + "/directory": listDirectory,
		"GET" + one + "/archive": readArchive, "PUT" + one + "/archive": writeArchive,
	} {
		h.route(pattern, func(r *request) error { return h.use(r, serve) })
	}
	return h
}

func (h *Host) ServeHTTP(w http.ResponseWriter, r *http.Request) { h.mux.ServeHTTP(w, r) }

var errStopped = livewire.SandboxLost.Errorf("the sandbox's worker has stopped; create another sandbox")

// Close destroys every sandbox and snapshot.
func (h *Host) Close() {
	h.mu.Lock()
	h.cancel(errStopped)
	for _, b := range h.sandboxes {
		go b.end(endedLost, errStopped)
	}
	for _, s := range h.snapshots {
		go h.forget(s)
	}
	h.mu.Unlock()
	h.open.Wait()
}

// explain gives the errors of starting a sandbox their kinds.
func explain(err error) error {
	switch {
	case errors.Is(err, worker.ErrNoMemory):
		return livewire.NoRoom.Errorf("%v; try again, or lower environment.limits.memory", err)
	case errors.As(err, new(*sandbox.BuildError)), errors.As(err, new(*scoring.TaskError)):
		return livewire.BuildFailed.Errorf("%v", err)
	}
	return err
}

// The reasons for which a sandbox ends, as metrics name them.
const (
	endedDestroyed = "destroyed"
	endedExpired   = "expired"
	endedIdle      = "idle"
	endedScored    = "scored"
	endedLost      = "lost"
)

type hostMetrics struct{ ended *prometheus.CounterVec }

func newHostMetrics(h *Host) hostMetrics {
	m := hostMetrics{prometheus.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_live_sandboxes_ended_total", Help: "Live sandboxes that have ended, by reason."}, []string{"reason"})}
	gauge := func(name, help string, read func() int64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 {
			h.mu.Lock()
			defer h.mu.Unlock()
			return float64(read())
		})
	}
	if h.Metrics != nil {
		h.Metrics.MustRegister(m.ended,
			gauge("rollfarm_live_sandboxes", "Live sandboxes on this worker.", func() int64 { return int64(len(h.sandboxes)) }),
			gauge("rollfarm_live_snapshots", "Snapshots of live sandboxes on this worker.", func() int64 { return int64(len(h.snapshots)) }),
			gauge("rollfarm_live_snapshot_bytes", "Disk held by those, and by the states that forks were made from.", func() int64 { return h.captured }),
		)
	}
	return m
}
