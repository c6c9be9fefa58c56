// Command fleet measures a real server, with its NATS and Temporal, under simulated hosts:
// real workers on real tunnels, which run no sandbox and pass each rollout at once.
// Bare JetStream, doing the least that a queue of tasks and a log of results need, is the yardstick.
package main

import (
	"context"
	"flag"
	"fmt"
	"runtime/debug"
	"syscall"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

var (
	rollouts = flag.Int("rollouts", 400_000, "rollouts of each job, and tasks for bare JetStream")
	workers  = flag.Int("workers", 1000, "simulated hosts")
	slots    = flag.Int("slots", 8, "slots on each")
	rounds   = flag.Int("rounds", 3, "times to measure each")
)

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) error {
	if min(*rollouts, *workers, *slots) < 1 {
		return fmt.Errorf("-rollouts, -workers and -slots must be at least 1, not %d, %d and %d", *rollouts, *workers, *slots)
	}
	debug.SetGCPercent(400) // the hosts share the server's cores, and their memory is not what is measured
	fleets := []*fleet{{hosts: *workers, slots: *slots}, {hosts: 16, slots: 192}}
	var bareCPU figure.Series
	contenders := []figure.Contender{{Name: "Bare JetStream", Measure: func(ctx context.Context) (float64, error) {
		defer noteCPU(&bareCPU, *rollouts)()
		return bareJetStream(ctx, scratch, *rollouts)
	}}}
	for _, f := range fleets {
		contenders = append(contenders, figure.Contender{
			Name:    fmt.Sprintf("rollfarm, %s hosts of %d slots", figure.Number(float64(f.hosts)), f.slots),
			Measure: func(ctx context.Context) (float64, error) { return f.measure(ctx, scratch, *rollouts) },
		})
	}
	rates, err := figure.Interleave(ctx, *rounds, contenders...)
	if err != nil {
		return err
	}
	bare := rates[0]
	share := func(s figure.Series) float64 { return 100 * s.Median() / bare.Median() }
	table := figure.Table{
		Name:   "fleet",
		Header: []string{"", "A second", "Range", "Against bare", "Server's CPU for each", "Hosts' CPU for each", "Server's peak memory", "Hosts with rows"},
		Rows:   [][]string{{bare.Name, figure.Number(bare.Median()), bare.Spread(), "", figure.Number(bareCPU.Median()) + " µs", "in the server's", "", ""}},
		Targets: []figure.Target{{
			Measure: "Rollouts a second with " + figure.Number(float64(*workers)) + " simulated hosts, against bare JetStream",
			Got:     share(rates[1]), Must: 40, Aim: 80, Unit: "%",
		}},
	}
	for i, f := range fleets {
		rate := rates[i+1]
		table.Rows = append(table.Rows, []string{
			rate.Name, figure.Number(rate.Median()), rate.Spread(), figure.Number(share(rate)) + "%",
			figure.Number(f.cpu.Median()) + " µs", figure.Number(f.hostsCPU.Median()) + " µs",
			figure.Number(f.memory.Median()) + " MiB", figure.Number(f.used.Min()),
		})
	}
	return figure.Publish(table)
}

// noteCPU adds a sample: the microseconds that this process spends on each of n things, until stop is called.
func noteCPU(series *figure.Series, n int) (stop func()) {
	spent := func() float64 {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
		return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1000
	}
	before := spent()
	return func() { series.Samples = append(series.Samples, (spent()-before)/float64(n)) }
}
