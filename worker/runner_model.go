package worker

import (
	"cmp"
	"context"
	"errors"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/model"
)

// openModel readies the rollout's model, if it has one. One without tools
// is asked at once, so that it holds no sandbox while it waits.
func (l *life) openModel(ctx context.Context, r *Runner) error {
	who := l.rollout.Agent
	if l.rollout.Stored != nil || who.Model == nil {
		return nil
	} else if r.Egress == nil {
		return errors.New("this worker can reach no model")
	}
	client, err := r.Egress.Client(tasks.ModelEndpoint, who.Model.Endpoint)
	if err != nil {
		return notPermitted(err)
	}
	l.model = &model.Agent{
		Model: who.Model, Client: client, Seed: l.rollout.Seed, Row: l.row, Script: l.script,
		EndpointTime: who.EndpointTime, Output: l.rollout.Task.Environment.Limits.Output,
	}
	if first := l.turns[0]; !l.hasTools(first) {
		defer l.forks.time(&l.row.AgentMS)()
		l.firstReply = new(model.Outcome)
		*l.firstReply, err = l.converse(ctx, first, nil)
	}
	return err
}

func (l *life) hasTools(t turn) bool {
	return l.model != nil && len(l.model.Model.ToolsFor(t.scorer.GradesFiles())) > 0
}

// reply returns what a model without tools says in a turn, asking only once.
func (l *life) reply(ctx context.Context, t turn) (model.Outcome, error) {
	if t.index == 0 && l.firstReply != nil {
		return *l.firstReply, nil
	}
	return l.converse(ctx, t, nil)
}

func (l *life) converse(ctx context.Context, t turn, toolbox model.Toolbox) (model.Outcome, error) {
	outcome, err := l.model.Converse(ctx, t.step.Name, t.task.Prompt, toolbox)
	if outage, down := errors.AsType[*model.Outage](err); down {
		err = &scoring.TaskError{Reason: outage.Reason}
	}
	return outcome, err
}

// planFor plans a turn's agent, and says how one that runs nothing has ended.
func (l *life) planFor(ctx context.Context, t turn, rollout tasks.Rollout) (_ agent.Plan, status string, err error) {
	var said model.Outcome
	if l.model != nil && rollout.Agent.Model != nil && !l.hasTools(t) {
		if said, err = l.reply(ctx, t); err != nil {
			return agent.Plan{}, "", err
		}
		rollout.Completion = said.Completion
	}
	plan, err := agent.For(rollout, t.scorer.GradesFiles())
	if err != nil {
		return plan, "", &scoring.TaskError{Reason: err.Error()}
	}
	return plan, cmp.Or(said.Status, string(process.Exited)), nil
}

// perform runs a plan's command or its model's tool loop, and fills in what it said.
func (l *life) perform(ctx context.Context, box *fork, t turn, plan agent.Plan, row *tasks.Result) (process.Exit, error) {
	if len(plan.Tools) == 0 {
		outcome, err := plan.Run(ctx, box)
		row.Completion, row.Stdout, row.Stderr = outcome.Stdout, row.Stdout+outcome.Stdout, row.Stderr+outcome.Stderr
		return outcome.Exit, err
	}
	toolbox := plan.Toolbox(box, l.model.Model, row.CPUScale)
	outcome, err := l.converse(ctx, t, toolbox)
	if row.Completion = outcome.Completion; err == nil {
		err = toolbox.Close(ctx)
	}
	return process.Exit{Status: process.Status(outcome.Status)}, err
}
