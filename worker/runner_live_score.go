package worker

import (
	"cmp"
	"context"
	"errors"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
)

// Score grades the sandbox as it stands, by the path that a job's rollouts take. A fault of the
// farm gives a row without a reward. spent says that the grader has been inside: close it at once.
func (s *Live) Score(ctx context.Context, completion string) (row tasks.Result, spent bool, err error) {
	s.alone.Lock()
	defer s.alone.Unlock()
	if s.closed {
		return row, true, errClosed
	}
	// A fork could take such a grader in its place, but the agent has a hand in
	// whether a capture works, and a failure there would become the reward's.
	spent = s.life.turns[0].lasting() && s.wreck.Load() == nil
	row = s.grade(ctx, completion)
	// Whatever a cancelled sandbox seemed to say is no verdict.
	return row, spent, ctx.Err()
}

func (s *Live) grade(ctx context.Context, completion string) tasks.Result {
	row := s.forks.row
	*row = tasks.NewResult(s.life.rollout)
	l := s.newLife(s)
	l.rollout.Completion, l.leftRunning = completion, true // so no patch is made
	defer s.forks.destroy(&s.forks.control, &s.forks.grader)
	err := l.run(ctx, s.runner)
	if err = cmp.Or(l.verify(), err); err != nil {
		row.Status, row.Error, row.Reward, row.Passed, row.Verdict = tasks.StatusError, err.Error(), nil, nil, ""
		if task, ok := errors.AsType[*scoring.TaskError](err); ok {
			row.GraderOutput = task.Output
		}
	}
	makeValid(row)
	return *row
}

// handIn is what is left of attempt when the agent has already acted.
func (l *life) handIn(ctx context.Context, t turn) (work scoring.Work, err error) {
	work.Completion = l.rollout.Completion
	if wreck := l.live.wreck.Load(); wreck != nil {
		err = *wreck
	} else if t.scorer.GradesFiles() {
		work.Changes, err = l.take(ctx, l.live.box, t, l.live.plan)
	}
	if t.inPlace() {
		work.Place = l.live.box
	}
	return work, blameAgent(err)
}
