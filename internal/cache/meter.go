package cache

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Kind is what was looked for.
type Kind string

// The kinds.
const (
	KindSnapshot Kind = "snapshot"
	KindLayer    Kind = "layer"
	KindBlob     Kind = "blob"
)

// Meter counts what a host had at hand, and what it had to build or fetch. A nil Meter counts nothing.
type Meter struct{ hits, misses *prometheus.CounterVec }

// NewMeter registers the counters. registry may be nil.
func NewMeter(registry prometheus.Registerer) *Meter {
	with := promauto.With(registry)
	m := &Meter{
		hits:   with.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_cache_hits_total", Help: "Uses of what this host had at hand."}, []string{"kind"}),
		misses: with.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_cache_misses_total", Help: "Uses that waited for a build, a start or a download."}, []string{"kind"}),
	}
	for _, kind := range []Kind{KindSnapshot, KindLayer, KindBlob} {
		m.hits.WithLabelValues(string(kind))
		m.misses.WithLabelValues(string(kind))
	}
	return m
}

// Count records one use.
func (m *Meter) Count(kind Kind, hit bool) {
	if m == nil {
		return
	}
	if hit {
		m.hits.WithLabelValues(string(kind)).Inc()
	} else {
		m.misses.WithLabelValues(string(kind)).Inc()
	}
}
