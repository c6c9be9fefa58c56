package worker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
)

// forfeit is the agent leaving nothing that can be graded, which earns 0.
type forfeit struct {
	verdict string
	cause   error
}

func (f *forfeit) Error() string { return f.cause.Error() }

// blameAgent makes a forfeit of an error that the code in the agent's sandbox may have caused.
func blameAgent(err error) error {
	if verdict := scoring.Blame(err); verdict != "" {
		return &forfeit{verdict, fmt.Errorf("after the agent started: %w", err)}
	}
	return err
}

// attempt runs a rollout's agent for one turn, in the sandbox at place, and fills
// in the agent's columns of row. The sandbox is left only if it is still of use.
func (l *life) attempt(ctx context.Context, place **fork, t turn, rollout tasks.Rollout, row *tasks.Result) (scoring.Work, error) {
	if l.live != nil && place == &l.forks.agent {
		return l.handIn(ctx, t)
	}
	rollout.Task = t.task
	gradesFiles, score := t.scorer.GradesFiles(), t.task.Score
	plan, status, err := l.planFor(ctx, t, rollout)
	if err != nil {
		return scoring.Work{}, err
	}
	work := scoring.Work{Completion: plan.Completion}
	row.Completion, row.AgentStatus = plan.Completion, status
	if stored := rollout.Stored; stored != nil && gradesFiles {
		if work.Changes, err = l.restore(t, stored.Patch); err != nil || !t.inPlace() {
			return work, err
		}
	}
	if plan.Command == nil && plan.Diff == nil && !t.lasting() && score.Environment == nil {
		return work, nil
	}
	stored := work.Changes
	work.Changes = nil
	defer stored.Close()
	if err := l.prepare(ctx, place, t, rollout, plan); err != nil {
		return work, err
	}
	box := *place
	if !t.inPlace() && len(t.task.Steps) == 0 && !l.keep {
		defer l.forks.destroy(place)
	}

	switch {
	case stored != nil:
		err = layer.Put(ctx, box, stored.Part)
	case plan.Diff != nil:
		err = plan.Apply(ctx, box, l.site)
	case plan.Command != nil:
		err = l.act(ctx, box, t, rollout.Agent, plan, row)
		work.Completion = row.Completion
	}
	if err == nil && gradesFiles {
		work.Changes, err = l.take(ctx, box, t, plan)
	}
	if t.inPlace() {
		work.Place = box
	}
	if work.Changes != nil && rollout.Agent.Image != nil {
		dropWhere(work.Changes, func(name string) bool { return layer.Within(name, "/agent") }) // the harness is no part of its own work
	}
	if errors.Is(err, layer.ErrDiff) {
		return work, &forfeit{tasks.VerdictFailed, err}
	}
	return work, blameAgent(err)
}

// act runs the agent's command, or its model's tools.
func (l *life) act(ctx context.Context, box *fork, t turn, who *tasks.Agent, plan agent.Plan, row *tasks.Result) error {
	watch := t.inPlace() && row == l.row && len(t.task.Steps) == 0
	var before []string
	if watch {
		before = processes(ctx, box)
	}
	plan.Command.KeepBackground, plan.Command.Trace = t.lasting(), l.agentTrace(who, row)
	requests := l.forks.requests.Load()
	outcome, err := l.perform(ctx, box, t, plan, row)
	l.agentRequests = l.forks.requests.Load() - requests
	if err == nil {
		box.traceFiles(ctx)
		code := int64(outcome.Code)
		row.AgentStatus, row.ExitCode = string(outcome.Status), &code
		var complete bool
		row.Artifacts, complete, err = agent.Artifacts(ctx, box, l.site, slices.Concat(who.Artifacts, t.task.Agent.Artifacts), maxArtifacts)
		row.Truncated = row.Truncated || !complete || outcome.Status == process.OutputLimit
	} else {
		row.AgentStatus = scoring.Blame(err)
	}
	if err == nil && watch {
		after := processes(ctx, box)
		l.leftRunning = after == nil || slices.ContainsFunc(after, func(pid string) bool { return !slices.Contains(before, pid) })
	}
	if err == nil || scoring.Blame(err) != "" {
		if outage := box.outage(ctx); outage != nil {
			return &scoring.TaskError{Reason: outage.Error()}
		}
	}
	return err
}

// processes lists what runs in a sandbox, or is nil. No reward rests on it.
func processes(ctx context.Context, box *fork) []string {
	const script = `echo -; for p in /proc/[0-9]*; do
		read -r _ _ state parent _ < "$p/stat" && [ "$p" != /proc/$$ -a "$p" != /proc/2 -a "$parent" != 2 -a "$state" != Z ] && echo "$p"
	done; true`
	var stdout bytes.Buffer
	exit, err := box.Exec(ctx, process.Command{Argv: []string{"/bin/sh", "-c", script}, User: "0", Stdout: &stdout, WallTime: time.Minute, Output: 1 << 20})
	if err != nil || exit.Code != 0 || stdout.Len() == 0 {
		return nil
	}
	return strings.Fields(stdout.String())
}
