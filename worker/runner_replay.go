package worker

import (
	"context"
	"errors"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/model"
)

// Replay gives one rollout recorded replies in place of the world's. Set it on a copy of a Runner.
type Replay struct {
	Player *egress.Player
	// Script is nil unless the agent is a model.
	Script *model.Script
	// Keep holds the agent's sandbox until the row is committed, for Shell.
	Keep bool

	life *life
}

// openTape has the rollout's replies served, or else recorded. Calling stop puts the recording in its row.
func (l *life) openTape(replay *Replay) (stop func()) {
	switch {
	case replay != nil:
		replay.life, l.forks.tape, l.script, l.keep = l, replay.Player, replay.Script, replay.Keep
	case l.rollout.Agent != nil && !l.rollout.Agent.Untraced:
		recorder := new(egress.Recorder)
		l.forks.tape = recorder
		return func() { l.row.Recording = recorder.Recording() }
	}
	return func() {}
}

// Shell is Runner.Shell in the sandbox that the agent left. Call it while the row is being committed.
func (r *Replay) Shell(ctx context.Context, attach func(*process.Command) error) (_ process.Exit, err error) {
	l := r.life
	if l.plain == nil {
		return process.Exit{}, errors.New("the rollout has no sandbox")
	}
	l.forks.destroy(&l.forks.control, &l.forks.grader)
	rollout := l.rollout
	rollout.Task = l.turns[0].task
	plan := agent.Shell(rollout)
	if box := l.forks.agent; box != nil {
		err = box.connect(ctx, agentGrant(rollout.Task, rollout.Agent))
	} else { // the agent ran nothing, so the end is as the start
		err = l.prepare(ctx, &l.forks.agent, l.turns[0], rollout, plan)
	}
	if err == nil {
		err = attach(plan.Command)
	}
	if err != nil {
		return process.Exit{}, err
	}
	return l.forks.agent.Exec(ctx, *plan.Command)
}
