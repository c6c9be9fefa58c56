package schedule

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Metrics are a scheduler's. Those of one that does not lead are zero, so they add up over servers.
type Metrics struct {
	leading, depth, slots, running prometheus.Gauge
	workers, jobs                  *prometheus.GaugeVec
	retries                        *prometheus.CounterVec
	requeued                       prometheus.Counter
}

// NewMetrics registers them. The registry may be nil.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	with := promauto.With(registry)
	gauge := func(name, help string) prometheus.Gauge {
		return with.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	return &Metrics{
		leading: gauge("rollfarm_scheduler_leading", "1 on the server whose scheduler hands out the work."),
		depth:   gauge("rollfarm_queue_depth", "Rollouts of open ranges that wait for a slot."),
		slots:   gauge("rollfarm_fleet_slots", "Slots of the workers that are ready."),
		running: gauge("rollfarm_fleet_slots_busy", "Slots that have a rollout."),
		workers: with.NewGaugeVec(prometheus.GaugeOpts{Name: "rollfarm_workers", Help: "Workers that have joined."}, []string{"state"}),
		jobs:    with.NewGaugeVec(prometheus.GaugeOpts{Name: "rollfarm_jobs", Help: "Unfinished jobs."}, []string{"state"}),
		retries: with.NewCounterVec(prometheus.CounterOpts{
			Name: "rollfarm_attempts_failed_total", Help: "Attempts that ended in a farm fault, or in their worker's silence.",
		}, []string{"cause"}),
		requeued: with.NewCounter(prometheus.CounterOpts{Name: "rollfarm_requeued_total", Help: "Rollouts queued again because their result was lost."}),
	}
}

// observe takes nil for a scheduler that does not lead.
func (m *Metrics) observe(b *board) {
	var leading, depth, slots, running int
	workers := map[string]int{WorkerReady: 0, WorkerDraining: 0, WorkerSetAside: 0}
	jobs := map[string]int{"running": 0, "waiting": 0, "unrunnable": 0, "stalled": 0}
	if b != nil {
		leading = 1
		for _, h := range b.hosts {
			if workers[h.state()]++; h.state() == WorkerReady {
				slots += h.offer.Slots
			}
			running += h.running()
		}
		for _, j := range b.jobs {
			switch depth += j.waiting; {
			case len(j.stalls) > 0:
				jobs["stalled"]++
			case j.running > 0:
				jobs["running"]++
			case j.waiting > 0 && b.unsuited(j) != "":
				jobs["unrunnable"]++
			case j.waiting > 0:
				jobs["waiting"]++
			}
		}
	}
	for gauge, n := range map[prometheus.Gauge]int{m.leading: leading, m.depth: depth, m.slots: slots, m.running: running} {
		gauge.Set(float64(n))
	}
	for vector, counts := range map[*prometheus.GaugeVec]map[string]int{m.workers: workers, m.jobs: jobs} {
		for state, n := range counts {
			vector.WithLabelValues(state).Set(float64(n))
		}
	}
}
