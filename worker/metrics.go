package worker

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/rollfarm/rollfarm/tasks"
)

// The label values that are kept; any other becomes "other".
var (
	statusLabels  = []string{tasks.StatusScored, tasks.StatusError, tasks.StatusCancelled}
	verdictLabels = []string{"", tasks.VerdictPassed, tasks.VerdictFailed, "timeout", "memory_limit", "output_limit"}
)

type workerMetrics struct {
	rollouts *prometheus.CounterVec
	faults   prometheus.Counter
	busy     prometheus.Gauge

	queue, fork, agent, score prometheus.Observer
}

func newWorkerMetrics(registry prometheus.Registerer, slots int) *workerMetrics {
	with := promauto.With(registry)
	with.NewGauge(prometheus.GaugeOpts{Name: "rollfarm_slots", Help: "Rollouts that may run at once."}).Set(float64(slots))
	phase := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "rollfarm_phase_seconds", Help: "Time that scored rollouts spent in each phase.",
		Buckets: prometheus.ExponentialBuckets(0.001, 3, 15),
	}, []string{"phase"}).WithLabelValues
	return &workerMetrics{
		rollouts: with.NewCounterVec(prometheus.CounterOpts{
			Name: "rollfarm_rollouts_total", Help: "Results committed to the log.",
		}, []string{"status", "verdict"}),
		queue: phase("queue"), fork: phase("fork"), agent: phase("agent"), score: phase("score"),
		faults: with.NewCounter(prometheus.CounterOpts{Name: "rollfarm_faults_total", Help: "Attempts that ended in a farm fault."}),
		busy:   with.NewGauge(prometheus.GaugeOpts{Name: "rollfarm_slots_busy", Help: "Rollouts that are running."}),
	}
}

func (m *workerMetrics) observe(row *tasks.Result) {
	m.rollouts.WithLabelValues(boundedLabel(row.Status, statusLabels), boundedLabel(row.Verdict, verdictLabels)).Inc()
	if row.Status == tasks.StatusScored {
		m.queue.Observe(row.QueueMS / 1000)
		m.fork.Observe(row.ForkMS / 1000)
		m.agent.Observe(row.AgentMS / 1000)
		m.score.Observe(row.ScoreMS / 1000)
	}
}

func boundedLabel(value string, known []string) string {
	if slices.Contains(known, value) {
		return value
	}
	return "other"
}
