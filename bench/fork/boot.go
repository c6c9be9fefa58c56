package main

import (
	"context"
	"os"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	forksInARow = 5
	// lull is time enough for the next fork to be restored.
	lull = 500 * time.Millisecond
)

// againstBoots times the same completion through the same runner, from asking for a sandbox to the verdict.
func (s subject) againstBoots(ctx context.Context, dir string, table *figure.Table) error {
	// One that is not timed comes first where a fork may be waiting already.
	inARow := func(snapshot sandbox.Snapshot, untimed int, pause time.Duration) func(context.Context) (float64, error) {
		return func(ctx context.Context) (float64, error) {
			var total float64
			for i := range untimed + forksInARow {
				time.Sleep(pause)
				took, err := timeVerdict(ctx, snapshot)
				if err != nil {
					return 0, err
				} else if i >= untimed {
					total += took
				}
			}
			time.Sleep(lull) // or the next contender would pay for the last restore
			return total / forksInARow, nil
		}
	}
	all, err := figure.Interleave(ctx, *boots,
		figure.Contender{Name: "Booted, with Python started", Measure: func(ctx context.Context) (float64, error) {
			return timeVerdict(ctx, booter{s.warm, s, dir})
		}},
		figure.Contender{Name: "A fork, restored during the rollout before it, back to back", Measure: inARow(s.warm, 2, 0)},
		figure.Contender{Name: "A fork that is ready, half a second after the rollout before it", Measure: inARow(s.warm, 0, lull)},
		figure.Contender{Name: "A fork, restored on demand", Measure: inARow(onDemand{s.warm}, 0, 0)},
	)
	if err != nil {
		return err
	}
	for _, series := range all {
		table.Rows = append(table.Rows, []string{s.name(), series.Name, figure.Number(series.Median()), series.Spread(), figure.Number(all[0].Median()/series.Median()) + "×"})
	}
	info := s.warm.Info()
	for i, when := range []string{"back to back", "from a ready fork"} {
		table.Targets = append(table.Targets, figure.Target{
			Measure: "Fork to verdict on " + info.Runtime + ", " + when + ", against a boot for each rollout",
			Got:     all[0].Median() / all[1+i].Median(), Must: 30, Aim: 60, Unit: "×", Emulated: info.Emulated,
		})
	}
	return nil
}

func timeVerdict(ctx context.Context, snapshot sandbox.Snapshot) (took float64, err error) {
	start := time.Now()
	err = (&worker.Runner{Snapshots: fixed{snapshot}}).Run(ctx, rollout, func(row tasks.Result) error {
		took = milliseconds(time.Since(start))
		return rig.MustPass(row)
	})
	return took, err
}

type onDemand struct{ sandbox.Snapshot }

func (o onDemand) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	options.OnDemand = true
	return o.Snapshot.Fork(ctx, options)
}

type fixed struct{ snapshot sandbox.Snapshot }

func (f fixed) Acquire(context.Context, tasks.Environment) (sandbox.Snapshot, func(), error) {
	return f.snapshot, func() {}, nil
}

// booter is a snapshot whose every "fork" is a boot.
type booter struct {
	sandbox.Snapshot
	subject
	dir string
}

func (b booter) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	dir, err := os.MkdirTemp(b.dir, "")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }() // or its memory would be written out while forks are timed
	return b.runtime.Boot(ctx, dir, b.spec, b.Info().CPUScale)
}
