package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

//go:embed floors.py
var floors string

func writeLines[T any](path string, rows []T, line func(T) any) error {
	var text bytes.Buffer
	for _, row := range rows {
		if err := json.NewEncoder(&text).Encode(line(row)); err != nil {
			return err
		}
	}
	return os.WriteFile(path, text.Bytes(), 0o644)
}

func (b *bench) writeSamples(samples []sample) (path string, err error) {
	path = filepath.Join(b.scratch, "samples.jsonl")
	return path, writeLines(path, samples, func(s sample) any { return map[string]string{"task_id": s.ID, "completion": s.completion} })
}

func (b *bench) rollfarm(runtime string) func(context.Context) (grader, error) {
	grade := func(ctx context.Context, samples []sample, _ int) ([]bool, time.Duration, error) {
		path, err := b.writeSamples(samples)
		if err != nil {
			return nil, 0, err
		}
		want, places := rig.Verdicts{}, map[string][]int{}
		for i, s := range samples {
			verdict := tasks.VerdictFailed
			if places[s.ID] = append(places[s.ID], i); s.right {
				verdict = tasks.VerdictPassed
			}
			want[verdict]++
		}
		usage, err := rig.RunJob(ctx, b.scratch, fmt.Sprintf("tasks: {from: %q}\nagent: {samples: %q}\n", b.problemsFile, path), want, "--runtime", runtime)
		if err != nil {
			return nil, 0, err
		}
		results, err := datasets.OpenResults(filepath.Join(b.scratch, "out"))
		if err != nil {
			return nil, 0, err
		}
		passed := make([]bool, len(samples))
		for row, err := range results.Rows() {
			if err != nil {
				return nil, 0, err
			}
			passed[places[row.TaskID][row.Sample]] = row.Passed != nil && *row.Passed
		}
		return passed, usage.Wall, nil
	}
	return func(ctx context.Context) (grader, error) {
		if _, err := runtimes.Choose(ctx, runtimes.All(b.host.Host, kernel.Source{}), runtimes.Wish{Name: runtime}); err != nil {
			return grader{}, fmt.Errorf("%w: %w", rig.ErrMissing, err)
		}
		return grader{grade: grade, ownWorkers: true}, nil
	}
}

const evaluate = `
import sys
from human_eval.evaluation import evaluate_functional_correctness as evaluate
evaluate(sys.argv[1], [1], int(sys.argv[2]), 3.0, sys.argv[3])`

func (b *bench) harness(ctx context.Context) (grader, error) {
	if rig.Command(ctx, *python, "-c", "import human_eval.evaluation").Run() != nil {
		return grader{}, fmt.Errorf("%w: %s cannot import human_eval; give -python one that can", rig.ErrMissing, *python)
	}
	note, err := b.pythonNote(ctx)
	return grader{note: note, grade: func(ctx context.Context, samples []sample, workers int) (passed []bool, _ time.Duration, _ error) {
		path, err := b.writeSamples(samples)
		if err != nil {
			return nil, 0, err
		}
		_, usage, err := rig.Output(rig.Command(ctx, *python, "-c", evaluate, path, fmt.Sprint(workers), b.problemsFile))
		if err != nil {
			return nil, 0, err
		}
		results, err := os.ReadFile(path + "_results.jsonl")
		for line := range bytes.Lines(results) {
			var result struct{ Passed bool }
			err = errors.Join(err, json.Unmarshal(line, &result))
			passed = append(passed, result.Passed)
		}
		return passed, usage.Wall, errors.Join(err, os.Remove(path+"_results.jsonl"))
	}}, err
}

// pythonNote says so if -python is not the sandbox's release and compiler, since builds differ in speed.
func (b *bench) pythonNote(ctx context.Context) (string, error) {
	const describe = "import platform as p; print(p.python_version(), p.python_compiler())"
	outside, _, err := rig.Output(rig.Command(ctx, *python, "-c", describe))
	if err != nil {
		return "", fmt.Errorf("%w: %w", rig.ErrMissing, err)
	}
	snapshot, release, err := b.host.Snapshots.Acquire(ctx, rig.DefaultEnvironment())
	if err != nil {
		return "", err
	}
	defer release()
	fork, err := snapshot.Fork(ctx, sandbox.ForkOptions{OnDemand: true})
	if err != nil {
		return "", err
	}
	var inside bytes.Buffer
	_, err = fork.Exec(ctx, process.Command{Argv: []string{"python3", "-c", describe}, Stdout: &inside})
	if err = errors.Join(err, fork.Destroy()); err != nil || bytes.Equal(inside.Bytes(), outside) {
		return "", err
	}
	return fmt.Sprintf(" (on Python %s, not the sandbox's build)", bytes.TrimSpace(outside)), nil
}

// graderFloor is the floor of any way to run the function scorer in a new sandbox.
func (b *bench) graderFloor(ctx context.Context) (grader, error) {
	path := filepath.Join(b.scratch, "grader.py")
	for _, source := range scoring.Programs() {
		if err := os.WriteFile(path, []byte(source), 0o644); err != nil {
			return grader{}, err
		}
	}
	order := func(s sample) string {
		text, _ := json.Marshal(map[string]any{
			"prelude": s.Prompt, "completion": s.completion, "tests": s.Test + "\ncheck(" + s.EntryPoint + ")\n",
			"entry_point": s.EntryPoint, "seed": 0, "grader_seed": 0, "partial": false,
		})
		return string(text)
	}
	return b.floor(order, true, path)(ctx)
}

func (b *bench) floor(line func(sample) string, isolated bool, more ...string) func(context.Context) (grader, error) {
	path := filepath.Join(b.scratch, "programs.jsonl")
	grade := func(ctx context.Context, samples []sample, workers int) (passed []bool, _ time.Duration, _ error) {
		if err := writeLines(path, samples, func(s sample) any { return line(s) }); err != nil {
			return nil, 0, err
		}
		args := []string{"-c", floors, path, fmt.Sprint(workers)}
		if isolated {
			args = append(append(args, b.root), more...)
		}
		printed, usage, err := rig.Output(rig.Command(ctx, *python, args...))
		if err == nil {
			err = json.Unmarshal(printed, &passed)
		}
		return passed, usage.Wall, err
	}
	return func(ctx context.Context) (grader, error) {
		if isolated && b.noRoot != nil {
			return grader{}, b.noRoot
		}
		note, err := b.pythonNote(ctx)
		return grader{grade: grade, note: note}, err
	}
}

func (b *bench) runc(ctx context.Context) (grader, error) {
	return b.cold(rig.Runc(ctx, b.scratch, b.root, "python3", "-"))
}

func (b *bench) runsc(ctx context.Context) (grader, error) {
	return b.cold(rig.Runsc(ctx, b.scratch, b.root, "python3", "-"))
}

func (b *bench) bubblewrap(context.Context) (grader, error) {
	return b.cold(rig.Bubblewrap(b.root, "python3", "-"))
}

// cold starts a container for each sample, whose Python reads it from standard input.
func (b *bench) cold(start rig.Cold, err error) (grader, error) {
	if b.noRoot != nil {
		return grader{}, b.noRoot
	}
	return grader{grade: func(ctx context.Context, samples []sample, workers int) ([]bool, time.Duration, error) {
		passed, began := make([]bool, len(samples)), time.Now()
		var group errgroup.Group
		group.SetLimit(workers)
		for i, s := range samples {
			group.Go(func() error {
				cmd := start(ctx)
				cmd.Stdin = strings.NewReader(s.program())
				_, _, err := rig.Output(cmd)
				passed[i] = err == nil
				if exit, ok := errors.AsType[*exec.ExitError](err); ok && bytes.Contains(exit.Stderr, []byte("AssertionError")) {
					return nil // a verdict, where anything else is the container's fault
				}
				return err
			})
		}
		err := group.Wait()
		return passed, time.Since(began), err
	}}, err
}
