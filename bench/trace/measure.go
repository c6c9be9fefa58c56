package main

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/tasks"
)

// batchTime is short, so that a round's batches meet the same load.
const batchTime = 150 * time.Millisecond

// side is the traced or the untraced half of a measurement.
type side struct {
	workload
	host   *rig.Host
	traced bool
	// batch is how many rollouts make a sample.
	batch, done int
	// cpu is that of the worker and its sandboxes.
	cpu time.Duration
}

type measurement struct {
	plain, traced *side
	// wall has the percent that tracing added in each round.
	wall figure.Series
}

func measure(ctx context.Context, h *rig.Host, w workload, span time.Duration) (m measurement, err error) {
	warm, seconds := &side{workload: w, host: h, traced: true, batch: *concurrency}, 0.0
	for range 2 { // the first builds the snapshot
		if seconds, err = warm.sample(ctx); err != nil {
			return m, err
		}
	}
	batch := *concurrency * max(1, int(batchTime.Seconds()/seconds))
	m.plain, m.traced = &side{workload: w, host: h, batch: batch}, &side{workload: w, host: h, batch: batch, traced: true}
	for start := time.Now(); len(m.wall.Samples) == 0 || time.Since(start) < span; {
		// Two rounds put each side first once, which cancels drift.
		sides, err := figure.Interleave(ctx, 2,
			figure.Contender{Name: "untraced", Measure: m.plain.sample}, figure.Contender{Name: "traced", Measure: m.traced.sample})
		if err != nil {
			return m, err
		}
		for i, plain := range sides[0].Samples {
			m.wall.Add(extra(sides[1].Samples[i], plain))
		}
	}
	return m, nil
}

func extra(traced, plain float64) float64 { return 100 * (traced/plain - 1) }

// sample returns the seconds that its next batch takes.
func (s *side) sample(ctx context.Context) (float64, error) {
	var group errgroup.Group
	group.SetLimit(*concurrency)
	before, errBefore := usedCPU(s.host)
	start := time.Now()
	for range s.batch {
		rollout := s.rollouts[s.done%len(s.rollouts)]
		rollout.Agent = new(*rollout.Agent)
		rollout.Agent.Untraced = !s.traced
		s.done++
		group.Go(func() error { return s.host.Runner.Run(ctx, rollout, s.check) })
	}
	err := group.Wait()
	wall := time.Since(start)
	after, errAfter := usedCPU(s.host)
	s.cpu += after - before
	return wall.Seconds(), errors.Join(err, errBefore, errAfter)
}

func (s *side) check(row tasks.Result) error {
	if err := rig.MustPass(row); err != nil {
		return err
	} else if s.traced && (row.Trace == nil || row.Trace.Truncated || len(row.Trace.Processes) < s.processes) {
		return errors.New("a traced rollout has no whole trace")
	}
	return nil
}
