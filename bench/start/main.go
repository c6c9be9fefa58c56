// Command start measures what `rollfarm run` costs apart from its rollouts: how
// long it takes to start and stop, and whether it grows with the job.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

var (
	wanted    = flag.String("tables", "start,answer,sandboxes", "the tables to measure")
	starts    = flag.Int("starts", 61, "rounds of the start table")
	rounds    = flag.Int("rounds", 2, "rounds of the other tables")
	answers   = flag.Int("answers", 20_000, "rollouts of the smaller job with no sandbox")
	sandboxes = flag.Int("sandboxes", 500, "rollouts of the smaller job with sandboxes")
)

func main() {
	rig.Main(func(ctx context.Context, scratch string) error {
		for name := range strings.SplitSeq(*wanted, ",") {
			var table figure.Table
			var err error
			switch name {
			case "start":
				table, err = startTable(ctx, scratch)
			case "answer":
				table, err = scaleTable(ctx, scratch, name, "no sandbox", *answers, writeAnswers)
			case "sandboxes":
				table, err = scaleTable(ctx, scratch, name, "on `namespace`", *sandboxes, writeSolutions)
			default:
				err = fmt.Errorf("there is no table %q; choose from start, answer and sandboxes", name)
			}
			if err == nil {
				err = figure.Publish(table)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func startTable(ctx context.Context, scratch string) (table figure.Table, err error) {
	// A program of its own, so that it pays for no package but Temporal's and NATS's.
	bare := filepath.Join(scratch, "temporal")
	build := rig.Command(ctx, "go", "build", "-ldflags=-s -w", "-o", bare, "github.com/rollfarm/rollfarm/bench/start/temporal")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if _, _, err := rig.Output(build); err != nil {
		return table, err
	}
	one, err := writeSolutions(scratch, 1)
	if err != nil {
		return table, err
	}
	sum, err := writeAnswers(scratch, 1)
	if err != nil {
		return table, err
	}
	contenders := []figure.Contender{
		{Name: "Embedded Temporal alone, until it serves", Measure: func(ctx context.Context) (float64, error) {
			return untilServing(ctx, bare, filepath.Join(scratch, "temporal-state"))
		}},
		{Name: "`rollfarm run` of one rollout, until it exits", Measure: func(ctx context.Context) (float64, error) {
			usage, err := one.run(ctx, scratch)
			return milliseconds(usage.Wall), err
		}},
		{Name: "Floor: the same, of a rollout that needs no sandbox", Measure: func(ctx context.Context) (float64, error) {
			usage, err := sum.run(ctx, scratch)
			return milliseconds(usage.Wall), err
		}},
		{Name: "Floor: Temporal alone, on a copy of an empty database", Measure: func(ctx context.Context) (float64, error) {
			return untilServing(ctx, bare, filepath.Join(scratch, "temporal-state"), filepath.Join(scratch, "temporal-cache"))
		}},
	}
	if _, err := figure.Interleave(ctx, 1, contenders...); err != nil { // builds the image, and fills the page cache
		return table, err
	}
	all, err := figure.Interleave(ctx, *starts, contenders...)
	if err != nil {
		return table, err
	}
	table = figure.Table{Name: "start", Header: []string{"", "Median, ms", "Range"}, Targets: []figure.Target{{
		Measure: "A warm one-rollout `run`, against embedded Temporal's own start",
		Got:     all[1].Median() / all[0].Median(), Must: 2, Aim: 1.2, LowerIsBetter: true, Unit: "×",
	}}}
	for _, series := range all {
		table.Rows = append(table.Rows, []string{series.Name, figure.Number(series.Median()), series.Spread()})
	}
	return table, nil
}

func untilServing(ctx context.Context, program, dir string, args ...string) (float64, error) {
	cmd := rig.Command(ctx, program, append([]string{dir}, args...)...)
	cmd.Stderr = os.Stderr
	said, err := cmd.StdoutPipe()
	began := time.Now()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return 0, err
	}
	_, err = bufio.NewReader(said).ReadString('\n')
	took := time.Since(began)
	return milliseconds(took), errors.Join(err, cmd.Wait(), os.RemoveAll(dir))
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
