//go:build linux

package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

type runMetrics struct {
	registry *prometheus.Registry
	server   http.Server
	// mux takes further routes for the same address.
	mux http.ServeMux
}

// openMetrics makes a registry, and serves it if address is not empty.
func openMetrics(address string, notice func(string)) (*runMetrics, error) {
	m := &runMetrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{Namespace: "rollfarm"}))
	if address == "" {
		return m, nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, usagef("--metrics needs a free HOST:PORT, such as 127.0.0.1:9090: %w", err)
	}
	m.mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	m.server.Handler, m.server.ReadHeaderTimeout = &m.mux, 10*time.Second
	go func() { _ = m.server.Serve(listener) }()
	notice(fmt.Sprintf("Metrics are at http://%s/metrics", listener.Addr()))
	return m, nil
}

func (m *runMetrics) save(path string) error {
	err := atomicfile.Write(path, 0o644, func(w io.Writer) error {
		families, err := m.registry.Gather()
		for _, family := range families {
			if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
				return err
			}
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("save the metrics: %w", err)
	}
	return nil
}

func (m *runMetrics) close() { _ = m.server.Close() }
