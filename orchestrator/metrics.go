package orchestrator

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

type metrics struct {
	parts, stalls prometheus.Counter
	rows          *prometheus.CounterVec
	scheduler     *schedule.Metrics
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(registry)
	return &metrics{
		parts:     with.NewCounter(prometheus.CounterOpts{Name: "rollfarm_parts_total", Help: "Parquet parts published."}),
		stalls:    with.NewCounter(prometheus.CounterOpts{Name: "rollfarm_stalls_total", Help: "Steps of a workflow that failed, and will be tried again."}),
		rows:      with.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_rows_total", Help: "Rows published in Parquet parts."}, []string{"status"}),
		scheduler: schedule.NewMetrics(registry),
	}
}

func (m *metrics) observe(rows map[int64]tasks.Result) {
	m.parts.Inc()
	statuses := map[string]float64{}
	for _, row := range rows {
		statuses[row.Status]++
	}
	for _, status := range []string{tasks.StatusScored, tasks.StatusError, tasks.StatusCancelled} {
		m.rows.WithLabelValues(status).Add(statuses[status])
	}
}
