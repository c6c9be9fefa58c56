// Command density counts the microVMs that one `rollfarm run` keeps alive at
// once and then grades, and measures their memory while they all wait.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

var (
	runtimeName = flag.String("runtime", "qemu", "qemu, or firecracker, which runs in the lab unless KVM works")
	vms         = flag.Int("vms", 0, "how many to keep alive (default 750 on qemu, 1000 on firecracker)")
	watch       = flag.Duration("watch", 10*time.Second, "how long to watch them wait")
	raw         = flag.Bool("raw", false, "measure on this machine and print JSON, as is done inside the lab")
)

// goals are by runtime.
var goals = map[string]struct {
	name      string
	must, aim int
}{"qemu": {"QEMU", 750, 1500}, "firecracker": {"Firecracker", 1000, 3000}}

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) error {
	goal, known := goals[*runtimeName]
	if !known || *vms < 0 {
		return fmt.Errorf("cannot keep %d VMs alive on %q; name qemu or firecracker", *vms, *runtimeName)
	}
	how := measure
	if *runtimeName == "firecracker" && !*raw {
		how = measureInLab
	}
	c, err := how(ctx, scratch, cmp.Or(*vms, goal.must))
	if err != nil {
		return err
	}
	if *raw {
		return json.NewEncoder(os.Stdout).Encode(c)
	}
	return figure.Publish(c.table())
}

func measure(ctx context.Context, scratch string, n int) (crowd, error) {
	// The image and the snapshot are made once for good, so that is no part of the run.
	if _, err := gather(ctx, scratch, *runtimeName, 1, 0); err != nil {
		return crowd{}, err
	}
	return gather(ctx, scratch, *runtimeName, n, *watch)
}

// checkRows wants a pass at the first attempt for each of n tasks.
func checkRows(dir, runtime string, n int) (emulated bool, err error) {
	results, err := datasets.OpenResults(dir)
	if err != nil {
		return false, err
	}
	passed := map[string]bool{}
	for row, err := range results.Rows() {
		if err != nil {
			return false, err
		}
		if row.Verdict != tasks.VerdictPassed || row.Runtime != runtime || row.Attempt > 1 || passed[row.TaskID] {
			return false, fmt.Errorf("task %s got %q on %s, at attempt %d: %s%s", row.TaskID, row.Verdict, row.Runtime, row.Attempt, row.Error, row.Stderr)
		}
		passed[row.TaskID], emulated = true, row.Emulated
	}
	if len(passed) != n {
		return false, fmt.Errorf("%d of %d rollouts have a row", len(passed), n)
	}
	return emulated, nil
}

func (c crowd) table() figure.Table {
	goal := goals[c.Runtime]
	name := goal.name
	if c.Emulated {
		name += ", emulated"
	}
	mib := func(bytes int64) string { return fmt.Sprintf("%.1f MiB", c.each(bytes)) }
	table := figure.Table{
		Name:   "density-" + c.Runtime,
		Header: []string{"VMM", "Host's memory", "Alive at once, then passed", "PSS each", "Page tables each", "Drop in `MemAvailable`, each", "CPU of all, waiting", "Until all were alive", "Whole run"},
		Rows: [][]string{{
			name, fmt.Sprintf("%.1f GiB", float64(c.Total)/(1<<30)), figure.Number(float64(c.VMs)), mib(c.PSS), mib(c.PageTables), mib(c.Drop),
			fmt.Sprintf("%.2f cores", c.IdleCores), c.Gathered.Round(time.Second).String(), c.Took.Round(time.Second).String(),
		}},
		Targets: []figure.Target{{
			Measure: goal.name + " microVMs alive at once in one run that grades them all",
			Got:     float64(c.VMs), Must: float64(goal.must), Aim: float64(goal.aim), Emulated: c.Emulated,
		}},
	}
	if c.Runtime == "firecracker" {
		table.Targets = append(table.Targets, figure.Target{
			Measure: "Memory of each of those Firecracker microVMs (PSS and page tables)",
			Got:     c.each(c.PSS + c.PageTables), Must: 10, Aim: 4, LowerIsBetter: true, Unit: "MiB", Emulated: c.Emulated,
		})
	}
	return table
}
