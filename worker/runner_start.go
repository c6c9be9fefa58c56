package worker

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
)

// checkStarted returns a *scoring.TaskError if the job's command could not start, which is no failure of the agent's.
// Once a request has gone out, a model may have had a hand in what followed, so the command counts as started.
func (l *life) checkStarted(ctx context.Context, t turn, rollout tasks.Rollout, plan agent.Plan, work scoring.Work) error {
	if l.agentRequests > 0 || l.row.ExitCode == nil || *l.row.ExitCode == 0 && l.row.Stderr == "" {
		return nil
	}
	who := *rollout.Agent
	var err error
	if who.Files, err = l.site.WithText(ctx, who.Files); err != nil {
		return err
	}
	idle := strings.TrimSpace(work.Completion) == "" && !changesAFile(work.Changes)
	suspect := agent.SuspectOf(&who, int(*l.row.ExitCode), l.row.Stderr, idle)
	if suspect == nil {
		return nil
	}
	defer l.forks.destroy(&l.forks.control)
	if err := l.prepare(ctx, &l.forks.control, t, rollout, plan); err != nil {
		return err
	}
	reason, err := suspect.Confirm(ctx, l.forks.control, plan)
	if reason == "" {
		return err
	}
	return &scoring.TaskError{Reason: fmt.Sprintf(
		"the agent's command could not start: %.500s; check agent.command, agent.env and the image", reason)}
}

func changesAFile(changes *layer.Changes) bool {
	return changes != nil && slices.ContainsFunc(changes.Entries(), func(e layer.Entry) bool {
		return e.Kind != layer.Dir && !strings.Contains(e.Path, "/__pycache__/")
	})
}
