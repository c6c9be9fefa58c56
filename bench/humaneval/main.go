// Command humaneval grades HumanEval's reference solutions with `rollfarm run` and with
// each peer that is installed, turn by turn, each from its start to its exit.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

var (
	tables       = flag.String("tables", "namespace,gvisor", "the runtimes to measure, each in a table of its own")
	rounds       = flag.Int("rounds", 3, "how often to measure each contender")
	copies       = flag.Int("copies", 31, "samples of each problem for namespace and OpenAI's harness")
	gvisorCopies = flag.Int("gvisor-copies", 2, "samples of each problem for gvisor")
	python       = flag.String("python", "/usr/bin/python3", "the Python for the floors and OpenAI's harness, which needs human_eval")
)

// floorCopies keeps the floors' own start to a few hundredths of their time.
const floorCopies = 5

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) error {
	runtimes := strings.Split(*tables, ",")
	if slices.ContainsFunc(runtimes, func(name string) bool { return name != "namespace" && name != "gvisor" }) {
		return fmt.Errorf("-tables takes namespace, gvisor or both, not %q", *tables)
	}
	if min(*rounds, *copies, *gvisorCopies) < 1 {
		return errors.New("-rounds, -copies and -gvisor-copies must be 1 or more")
	}
	b := &bench{scratch: scratch}
	var err error
	if b.problems, b.problemsFile, err = rig.HumanEval(); err != nil {
		return err
	}
	if b.host, err = rig.OpenHost(ctx, "namespace"); err != nil {
		return err
	}
	defer func() { _ = b.host.Close() }()
	root, release, err := b.host.ImageRoot(ctx)
	if b.root, b.noRoot = root, err; err == nil {
		defer release()
	}
	for _, runtime := range runtimes {
		table, err := b.compare(ctx, runtime)
		if errors.Is(err, rig.ErrMissing) {
			rig.Notice(err.Error())
			continue
		}
		if err == nil {
			err = figure.Publish(table)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type bench struct {
	scratch, problemsFile string
	problems              []rig.Problem
	host                  *rig.Host
	// root is the default image, unpacked, unless noRoot says why not.
	root   string
	noRoot error
}

// entrants lists rollfarm first.
func (b *bench) entrants(runtime string) []*entrant {
	if runtime == "gvisor" {
		return []*entrant{
			{name: "rollfarm on `gvisor`", copies: *gvisorCopies, pilot: 4, open: b.rollfarm(runtime)},
			{name: "`runsc run` for each sample, cold Python", copies: 1, pilot: 24, open: b.runsc,
				target: figure.Target{Measure: "HumanEval on `gvisor`, against a cold `runsc run` for each sample", Must: 1.2, Aim: 3}},
		}
	}
	return []*entrant{
		{name: "rollfarm on `namespace`", copies: *copies, pilot: 4, open: b.rollfarm(runtime)},
		{name: "OpenAI's `human-eval`, no sandbox", copies: *copies, pilot: 164, open: b.harness,
			target: figure.Target{Measure: "HumanEval on `namespace`, against OpenAI's harness", Must: 2.5, Aim: 5}},
		{name: "`runc run` for each sample, cold Python", copies: 1, pilot: 41, open: b.runc,
			target: figure.Target{Measure: "HumanEval on `namespace`, against a `runc run` for each sample", Must: 5, Aim: 10}},
		{name: "bubblewrap for each sample, cold Python", copies: 1, pilot: 41, open: b.bubblewrap},
		{name: "Floor: the next, with rollfarm's grader passing values between the two", copies: floorCopies, pilot: 164, open: b.graderFloor},
		{name: "Floor: the next, and a second process", copies: floorCopies, pilot: 164, open: b.floor(sample.program, true, "apart")},
		{name: "Floor: a warm Python forks into six namespaces, an overlay and `/proc`", copies: floorCopies, pilot: 164, open: b.floor(sample.program, true)},
		{name: "Floor: a warm Python only forks", copies: floorCopies, pilot: 164, open: b.floor(sample.program, false)},
	}
}

func (b *bench) compare(ctx context.Context, runtime string) (figure.Table, error) {
	table := figure.Table{Name: "humaneval-" + runtime, Header: []string{"Contender", "Samples in a run", "At a time", "Median samples a second", "Range"}}
	var present []*entrant
	var contenders []figure.Contender
	var absent [][]string
	for i, e := range b.entrants(runtime) {
		if err := e.prepare(ctx, b.problems); i > 0 && errors.Is(err, rig.ErrMissing) {
			rig.Notice(e.name + ": " + err.Error())
			absent = append(absent, []string{e.name, "", "", rig.ErrMissing.Error(), ""})
			continue
		} else if err != nil {
			return table, fmt.Errorf("%s: %w", e.name, err)
		}
		present, contenders = append(present, e), append(contenders, e.contender(e.name, references(b.problems, e.copies), e.workers))
	}
	if runtime == "gvisor" {
		contenders = append(contenders, figure.Contender{Name: "Floor: our checkpoint is restored and destroyed, and grades nothing", Measure: restoreRate})
	}
	series, err := figure.Interleave(ctx, *rounds, contenders...)
	if err != nil {
		return table, err
	}
	for i, e := range present {
		workers := "its default"
		if i > 0 {
			workers = fmt.Sprint(e.workers)
		}
		table.Rows = append(table.Rows, []string{
			e.name + e.note, figure.Number(float64(e.copies * len(b.problems))), workers, figure.Number(series[i].Median()), series[i].Spread(),
		})
		if target := e.target; target.Measure != "" {
			target.Got, target.Unit = series[0].Median()/series[i].Median(), "×"
			table.Targets = append(table.Targets, target)
		}
	}
	for _, floor := range series[len(present):] {
		table.Rows = append(table.Rows, []string{floor.Name, fmt.Sprint(restoresInRun), fmt.Sprint(restoresAtOnce), figure.Number(floor.Median()), floor.Spread()})
	}
	table.Rows = append(table.Rows, absent...)
	return table, nil
}
