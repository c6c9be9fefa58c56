package worker

import (
	"context"
	"fmt"
	"strings"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
)

// checkStarted returns a *scoring.TaskError if the job's command could not start, which is no failure of the agent's.
// Once a request has gone out, a model may have had a hand in what followed, so the command counts as started.
func (l *life) checkStarted(ctx context.Context, t turn, work scoring.Work) error {
	// In a later step, the agent may have removed its own harness.
	if t.index > 0 || l.row.ExitCode == nil || l.rollout.Agent.Kind != tasks.AgentCommand {
		return nil
	}
	if l.agentRequests > 0 || *l.row.ExitCode == 0 && l.row.Stderr == "" {
		return nil
	}
	rollout, who := l.rollout, *l.rollout.Agent
	rollout.Task = t.task
	idle := !work.Changes.HoldsWork() && (t.scorer.GradesFiles() || strings.TrimSpace(work.Completion) == "")
	plan, err := agent.For(rollout, false)
	if err == nil && idle { // only then are its files searched for the missing name
		who.Files, err = l.site.WithText(ctx, who.Files)
	}
	if err != nil {
		return err
	}
	suspect := agent.SuspectOf(&who, int(*l.row.ExitCode), l.row.Stderr, idle)
	if suspect == nil {
		return nil
	}
	l.forks.destroy(&l.forks.grader)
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
