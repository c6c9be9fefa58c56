package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

type job struct {
	text string
	want rig.Verdicts
}

func (j job) run(ctx context.Context, scratch string) (rig.Usage, error) {
	return rig.RunJob(ctx, scratch, j.text, j.want, "--runtime", "namespace")
}

// scaleTable compares a job with one of ten times its size. It takes off what a
// job of one rollout costs, which would otherwise flatter the larger.
func scaleTable(ctx context.Context, scratch, name, where string, n int, write func(scratch string, n int) (job, error)) (table figure.Table, err error) {
	if n < 2 {
		return table, fmt.Errorf("the smaller job needs at least 2 rollouts, not %d", n)
	}
	sizes := []int{1, n, 10 * n}
	memory := make([]figure.Series, len(sizes))
	var contenders []figure.Contender
	for i, size := range sizes {
		j, err := write(scratch, size)
		if err == nil && size == 1 {
			_, err = j.run(ctx, scratch) // builds the image
		}
		if err != nil {
			return table, err
		}
		contenders = append(contenders, figure.Contender{Name: figure.Number(float64(size)), Measure: func(ctx context.Context) (float64, error) {
			usage, err := j.run(ctx, scratch)
			memory[i].Samples = append(memory[i].Samples, float64(usage.PeakMemory)/(1<<20))
			return milliseconds(usage.Wall), err
		}})
	}
	wall, err := figure.Interleave(ctx, *rounds, contenders...)
	if err != nil {
		return table, err
	}
	each := func(i int) float64 { return 1000 * (wall[i].Median() - wall[0].Median()) / float64(sizes[i]-1) }
	if each(1) <= 0 {
		return table, fmt.Errorf("%d rollouts took no longer than one; measure a larger job", n)
	}
	table = figure.Table{
		Name:   "scale-" + name,
		Header: []string{"Rollouts", "Start to exit, ms", "Range", "Each further rollout, µs", "Peak memory, MiB", "Range"},
		Targets: []figure.Target{
			{Measure: "Time for each rollout at 10× the job size, " + where, Got: each(2) / each(1), Must: 1.2, Aim: 1, LowerIsBetter: true, Unit: "×"},
			{Measure: "Peak memory at 10× the job size, " + where, Got: memory[2].Median() / memory[1].Median(), Must: 1.2, Aim: 1, LowerIsBetter: true, Unit: "×"},
		},
	}
	for i, series := range wall {
		further := ""
		if i > 0 {
			further = figure.Number(each(i))
		}
		table.Rows = append(table.Rows, []string{series.Name, figure.Number(series.Median()), series.Spread(), further, figure.Number(memory[i].Median()), memory[i].Spread()})
	}
	return table, nil
}

// writeAnswers makes a job of sums with four samples each, of which the last is wrong.
func writeAnswers(scratch string, n int) (job, error) {
	sums, samples := filepath.Join(scratch, fmt.Sprint("sums-", n, ".jsonl")), filepath.Join(scratch, fmt.Sprint("answers-", n, ".jsonl"))
	j := job{text: fmt.Sprintf("tasks: {from: %q, format: gsm8k}\nagent: {samples: %q}\n", sums, samples), want: rig.Verdicts{}}
	return j, errors.Join(
		writeRows(sums, (n+3)/4, func(i int) map[string]string {
			return map[string]string{"question": fmt.Sprintf("What is %d plus 7?", i), "answer": fmt.Sprint("#### ", i+7)}
		}),
		writeRows(samples, n, func(i int) map[string]string {
			sum, verdict := i/4+7, "passed"
			if i%4 == 3 {
				sum, verdict = sum+1, "failed"
			}
			j.want[verdict]++
			return map[string]string{"task_id": fmt.Sprint(i / 4), "completion": fmt.Sprintf("Counting on seven from %d gives the sum.\n#### %d", i/4, sum)}
		}),
	)
}

// writeSolutions makes a job of HumanEval's reference solutions.
func writeSolutions(scratch string, n int) (job, error) {
	problems, path, err := rig.HumanEval()
	if err != nil {
		return job{}, err
	}
	samples := filepath.Join(scratch, fmt.Sprint("solutions-", n, ".jsonl"))
	j := job{text: fmt.Sprintf("tasks: {from: %q}\nagent: {samples: %q}\n", path, samples), want: rig.AllPass(n)}
	return j, writeRows(samples, n, func(i int) map[string]string {
		problem := problems[i%len(problems)]
		return map[string]string{"task_id": problem.ID, "completion": problem.Solution}
	})
}

// writeRows holds one row at a time, since a child's peak memory starts at its parent's.
func writeRows(path string, n int, row func(i int) map[string]string) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	buffer := bufio.NewWriter(f)
	rows := json.NewEncoder(buffer)
	for i := 0; i < n && err == nil; i++ {
		err = rows.Encode(row(i))
	}
	return errors.Join(err, buffer.Flush(), f.Close())
}
