package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

const pilotRounds = 2

type sample struct {
	rig.Problem
	completion string
	right      bool
}

// program is the sample and its tests, joined as OpenAI's harness joins them.
func (s sample) program() string {
	return s.Prompt + s.completion + "\n" + s.Test + "\ncheck(" + s.EntryPoint + ")\n"
}

func references(problems []rig.Problem, copies int) (samples []sample) {
	for _, problem := range problems {
		samples = append(samples, slices.Repeat([]sample{{problem, problem.Solution, true}}, copies)...)
	}
	return samples
}

// grader is one way to grade samples.
type grader struct {
	// grade says which samples passed, and how long it ran.
	grade func(ctx context.Context, samples []sample, workers int) (passed []bool, took time.Duration, err error)
	// ownWorkers says that it chooses how many samples run at a time.
	ownWorkers bool
	// note follows its name in the table.
	note string
}

// entrant is a row of a table.
type entrant struct {
	name string
	// copies counts the samples of each problem in a round, and pilot the problems in the pilot.
	copies, pilot int
	open          func(context.Context) (grader, error)
	// target holds rollfarm's rate against this entrant's.
	target figure.Target

	grader
	workers int
}

// prepare runs the pilot, which warms caches, shows that a wrong completion fails, and finds the best worker count.
func (e *entrant) prepare(ctx context.Context, problems []rig.Problem) (err error) {
	if e.grader, err = e.open(ctx); err != nil {
		return err
	}
	samples := references(problems[:min(e.pilot, len(problems))], 1)
	samples[0].completion, samples[0].right = "    return 'wrong'\n", false
	if e.ownWorkers {
		_, err := e.rate(ctx, samples, 0)
		return err
	}
	counts := []int{runtime.NumCPU(), 2 * runtime.NumCPU(), 4 * runtime.NumCPU()}
	var contenders []figure.Contender
	for _, count := range counts {
		contenders = append(contenders, e.contender(fmt.Sprintf("pilot of %s, %d at a time", e.name, count), samples, count))
	}
	series, err := figure.Interleave(ctx, pilotRounds, contenders...)
	best := 0.0
	for i, s := range series {
		if s.Max() > best {
			best, e.workers = s.Max(), counts[i]
		}
	}
	return err
}

func (e *entrant) contender(name string, samples []sample, workers int) figure.Contender {
	return figure.Contender{Name: name, Measure: func(ctx context.Context) (float64, error) { return e.rate(ctx, samples, workers) }}
}

// rate is in samples a second. It fails unless every verdict is right.
func (g grader) rate(ctx context.Context, samples []sample, workers int) (float64, error) {
	passed, took, err := g.grade(ctx, samples, workers)
	if err != nil {
		return 0, err
	}
	if len(passed) != len(samples) {
		return 0, fmt.Errorf("%d samples got %d verdicts", len(samples), len(passed))
	}
	for i, s := range samples {
		if passed[i] && !s.right {
			return 0, fmt.Errorf("a wrong completion of %s passed", s.ID)
		} else if !passed[i] && s.right {
			return 0, fmt.Errorf("the reference solution of %s failed", s.ID)
		}
	}
	return float64(len(samples)) / took.Seconds(), nil
}
