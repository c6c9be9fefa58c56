// Package api is a farm's HTTP interface. Every route is added with operation or
// handle, and so passes the same guard: origin, token, role, rate, size, memory and audit.
package api

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"sync"

	"github.com/danielgtaylor/huma/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/direct"
	"github.com/rollfarm/rollfarm/orchestrator/lane"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
)

// Farm is what the API needs of an *orchestrator.Farm.
type Farm interface {
	Submit(ctx context.Context, submission orchestrator.Submission) (status orchestrator.Status, created bool, err error)
	Get(ctx context.Context, id string) (orchestrator.Status, error)
	List(ctx context.Context) ([]orchestrator.Status, error)
	Cancel(ctx context.Context, id string) (orchestrator.Status, error)
	Retry(ctx context.Context, id string) (orchestrator.Status, error)
	Workers(ctx context.Context) ([]schedule.WorkerStatus, error)
	Results(id string) store.Store
}

// Registry is a *prometheus.Registry.
type Registry interface {
	prometheus.Gatherer
	prometheus.Registerer
}

// Config needs Farm, Blobs, Store and Tokens. The rest may be zero.
type Config struct {
	Farm  Farm
	Blobs *blob.Shelf
	// Store keeps the marks that say who uploaded which blob. All servers share it.
	Store  store.Store
	Tokens *access.Tokens
	Audit  *access.Audit
	// RequireTokens is false only for a server on loopback.
	RequireTokens bool
	// Fleet serves workers under /v1/fleet/, and sees whole paths.
	Fleet  http.Handler
	Stream *orchestrator.Stream
	// Hosts reaches workers directly.
	Hosts *direct.Hosts
	// Claims counts live sandboxes against quotas. It is needed with Hosts.
	Claims Claims
	// Tasksets holds each user's named tasks.
	Tasksets *tasksets.Sets
	// Lane scores and runs code on demand.
	Lane *lane.Lane
	// Health says why the server cannot do its work, to anyone who asks.
	Health  func() error
	Metrics Registry
	Log     *slog.Logger

	// Budget bounds the memory of all requests together. The Lane should have the same one.
	Budget *budget.Budget
	// SpoolDir holds large bodies and answers, in files that have no name. Empty means the system's.
	SpoolDir string
	// MaxJobBytes bounds a job file; zero means 16 MiB.
	MaxJobBytes int64
	// MaxBlobBytes bounds an upload; zero means 16 GiB.
	MaxBlobBytes int64
	// Rate is each user's requests a second at this server; zero means 200. Five seconds' worth may come at once.
	Rate float64
}

type server struct {
	Config
	mux          *http.ServeMux
	huma         huma.API
	unmatched    http.Handler
	metrics      requestMetrics
	requests     *access.Limiter
	failedLogins *access.Limiter
}

// New returns the handler of every route.
func New(config Config) http.Handler { return newServer(config) }

func newServer(config Config) *server {
	config.MaxJobBytes = cmp.Or(config.MaxJobBytes, 16<<20)
	config.MaxBlobBytes = cmp.Or(config.MaxBlobBytes, 16<<30)
	config.Budget = cmp.Or(config.Budget, budget.New(budget.DefaultSize))
	config.Rate = cmp.Or(config.Rate, 200)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Metrics == nil {
		config.Metrics = prometheus.NewRegistry()
	}
	s := &server{
		Config: config, mux: http.NewServeMux(), metrics: newRequestMetrics(config.Metrics),
		requests:     access.NewLimiter(config.Rate, max(1, int(5*config.Rate))),
		failedLogins: access.NewLimiter(1, 20),
	}
	s.huma = newHuma(s)
	s.unmatched = s.guard("other", rule{anyone: true, quiet: true}, http.HandlerFunc(s.noRoute))

	s.addService()
	s.addSubmit()
	s.addJobs()
	s.addFiles()
	s.addDashboard()
	s.addStream()
	s.addBlobs()
	s.addLane()
	s.addTokens()
	s.addSandboxes()
	if s.Fleet != nil {
		s.handle("/v1/fleet/", rule{role: access.Worker, maxBody: unbounded, unmetered: true, quiet: true}, s.Fleet)
	}
	return s
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, pattern := s.mux.Handler(r); pattern == "" {
		s.unmatched.ServeHTTP(w, r)
	} else {
		s.mux.ServeHTTP(w, r)
	}
}

type health struct {
	Status string `json:"status" enum:"ok"`
}

func (s *server) addService() {
	operation(s, "GET /healthz", "getHealth", "Say whether this server works", rule{anyone: true},
		func(context.Context, *struct{}) (*reply[health], error) {
			if s.Health != nil {
				if err := s.Health(); err != nil {
					return nil, problem(http.StatusServiceUnavailable, "%v", err)
				}
			}
			return &reply[health]{health{"ok"}}, nil
		})
	s.handle("GET /metrics", rule{role: access.Viewer}, promhttp.HandlerFor(s.Metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}))
	document := sync.OnceValues(s.huma.OpenAPI().MarshalJSON)
	s.handle("GET /openapi.json", rule{role: access.Viewer}, fallible(s, func(w http.ResponseWriter, _ *http.Request) error {
		data, err := document()
		if err == nil {
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(data)
		}
		return err
	}))
}
