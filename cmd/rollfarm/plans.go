//go:build linux

package main

import (
	"context"
	"iter"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
)

// firstRollouts yields each task's first rollout, in the job's order. An error ends the sequence.
func firstRollouts(ctx context.Context, dir home.Dir, digest string) iter.Seq2[tasks.Rollout, error] {
	return func(yield func(tasks.Rollout, error) bool) {
		plans := plan.NewReader(dir.Blobs())
		// The first task often settles a question, and needs no pass over the plan.
		if rollout, err := plans.Rollout(ctx, digest, "", 0); !yield(rollout, err) || err != nil {
			return
		}
		first, err := plans.FirstRollouts(ctx, digest)
		if err != nil {
			yield(tasks.Rollout{}, err)
			return
		}
		for _, index := range slices.Sorted(maps.Values(first))[1:] {
			if rollout, err := plans.Rollout(ctx, digest, "", index); !yield(rollout, err) || err != nil {
				return
			}
		}
	}
}

// needsSandboxes is false for a job whose agent runs no process and whose scorers fork nothing.
func needsSandboxes(ctx context.Context, dir home.Dir, compiled datasets.Compiled) bool {
	agent := compiled.Manifest.Agent
	onlyReplies := agent.Model != nil && len(agent.Model.Tools) == 0
	if !onlyReplies && !slices.Contains([]string{tasks.AgentSamples, tasks.AgentNop, tasks.AgentOracle}, agent.Kind) {
		return true
	}
	for task, err := range plan.NewReader(dir.Blobs()).Tasks(ctx, compiled.Digest) {
		if err != nil || len(task.Steps) > 0 {
			return true
		}
		if scorer, err := scoring.For(task.Score); err != nil || scorer.NeedsSandbox() {
			return true
		}
	}
	return false
}
