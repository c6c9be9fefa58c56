package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
	graded := s
	if s.life.turns[0].lasting() && s.wreck.Load() == nil {
		if copied, discard := s.double(ctx); copied != nil {
			defer discard()
			graded = copied
		} else if ctx.Err() != nil {
			return row, false, ctx.Err()
		} else {
			spent = s.wreck.Load() == nil
		}
	}
	row = graded.grade(ctx, completion)
	// Whatever a cancelled sandbox seemed to say is no verdict.
	return row, spent, ctx.Err()
}

// double returns a copy that lacks nothing, or nil. No failure here may
// become the reward's, since the agent has a hand in how large a capture is.
func (s *Live) double(ctx context.Context) (_ *Live, discard func()) {
	if !s.Info().CapturesMemory {
		running := processes(ctx, s.box)
		if running == nil || slices.ContainsFunc(running, func(pid string) bool { return !slices.Contains(s.idle, pid) }) {
			return nil, nil
		}
	}
	frozen, err := s.freeze(ctx)
	if err != nil {
		return nil, nil
	}
	copied, err := frozen.thaw(ctx, 0) // as in a job, graders run on the rollout's admission
	if err != nil {
		_ = frozen.Close()
		return nil, nil
	}
	return copied, func() {
		copied.Close()
		_ = frozen.Close()
	}
}

func (s *Live) grade(ctx context.Context, completion string) tasks.Result {
	row := s.forks.row
	*row = tasks.NewResult(s.life.rollout)
	l := s.newLife(s)
	l.rollout.Completion, l.leftRunning = completion, true // so no patch is made
	defer s.forks.destroy(&s.forks.control, &s.forks.grader)
	if err := l.run(ctx, s.runner); err != nil {
		row.Status, row.Error = tasks.StatusError, err.Error()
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
	if verdict := scoring.Blame(err); verdict != "" {
		err = &forfeit{verdict, fmt.Errorf("after the agent started: %w", err)}
	}
	return work, err
}
