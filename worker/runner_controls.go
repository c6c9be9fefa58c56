package worker

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// reference produces the solution's work for a turn. It is nil unless that turn and those before it have a solution.
func (l *life) reference(last turn) func(context.Context) (scoring.Work, error) {
	unsolved := func(t turn) bool { return strings.TrimSpace(t.task.Solution) == "" }
	if slices.ContainsFunc(l.turns[:last.index+1], unsolved) {
		return nil
	}
	return func(ctx context.Context) (scoring.Work, error) { return l.rehearse(ctx, last, true) }
}

// setting is what a turn's controls depend on, besides the task and the grader's seed.
func (l *life) setting(t turn) any {
	setting := []any{t.index, l.rollout.Agent.WallTime}
	for _, snapshot := range []sandbox.Snapshot{l.plain, l.separate[t.task.Score.Environment]} {
		if snapshot != nil {
			setting = append(setting, snapshot.Info().Digest)
		}
	}
	return setting
}

// rehearse produces work that the agent had no hand in, as a control. Earlier
// turns are the solution's, where there is one; the last is if solved is set.
func (l *life) rehearse(ctx context.Context, last turn, solved bool) (work scoring.Work, err error) {
	l.forks.destroy(&l.forks.grader)
	for _, t := range l.turns[:last.index+1] {
		rollout := l.rollout
		rollout.Stored, rollout.Agent = nil, &tasks.Agent{Kind: tasks.AgentNop}
		if t.task.Solution != "" && (solved || t.index < last.index) {
			rollout.Agent = &tasks.Agent{Kind: tasks.AgentOracle, WallTime: max(l.rollout.Agent.WallTime, t.task.Score.WallTime)}
		}
		work.Changes.Close()
		work, err = l.attempt(ctx, &l.forks.control, t, rollout, &tasks.Result{})
		if errors.As(err, new(*forfeit)) || errors.As(err, new(*unready)) {
			err = &scoring.TaskError{Reason: "the task's own solution or setup leaves nothing to grade: " + err.Error()}
		}
		if err != nil {
			return scoring.Work{}, err
		}
	}
	return work, nil
}
