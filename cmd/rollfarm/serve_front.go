//go:build linux

package main

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rollfarm/rollfarm/internal/livewire"
)

// front takes requests for as long as the server runs, while the services behind it may come and go.
type front struct {
	services atomic.Pointer[services]
	// opened is closed when they first come.
	opened chan struct{}
	once   sync.Once
}

func newFront() *front { return &front{opened: make(chan struct{})} }

func (f *front) open(s *services) {
	f.services.Store(s)
	f.once.Do(func() { close(f.opened) })
}

func (f *front) close() { f.services.Store(nil) }

func (f *front) api() http.Handler { return f.route(func(s *services) http.Handler { return s.api }) }
func (f *front) fleet() http.Handler {
	return f.route(func(s *services) http.Handler { return s.fleet })
}

func (f *front) route(to func(*services) http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s := f.services.Load(); s != nil {
			to(s).ServeHTTP(w, r)
			return
		}
		status := http.StatusServiceUnavailable
		if strings.HasSuffix(r.URL.Path, "/run_code") {
			status = http.StatusGatewayTimeout // the only one that verl tries again
		}
		w.Header().Set("Retry-After", "1")
		livewire.WriteFailure(w, &livewire.Failure{
			Title: http.StatusText(status), Status: status, Detail: "the server is starting, or waits for something that it needs; its log says what",
		})
	})
}
