package worker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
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
		err = &forfeit{tasks.VerdictFailed, err}
	} else if verdict := scoring.Blame(err); verdict != "" {
		err = &forfeit{verdict, fmt.Errorf("after the agent started: %w", err)}
	}
	return work, err
}

// act runs the agent's command, or its model's tools.
func (l *life) act(ctx context.Context, box *fork, t turn, who *tasks.Agent, plan agent.Plan, row *tasks.Result) error {
	watch := t.inPlace() && row == l.row && len(t.task.Steps) == 0
	var before []string
	if watch {
		before = processes(ctx, box)
	}
	plan.Command.KeepBackground, plan.Command.Trace = t.lasting(), l.agentTrace(who, row)
	outcome, err := l.perform(ctx, box, t, plan, row)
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

// roots are where the agent's work is taken from.
func (l *life) roots(t turn) []string {
	score := t.task.Score
	switch {
	case t.inPlace():
		return []string{"/"}
	case score.Environment != nil:
		return scoring.Carried(l.site, score)
	}
	return l.site.Roots(score.Paths)
}

// take fetches what the turn's grader needs of the agent's files.
func (l *life) take(ctx context.Context, box *fork, t turn, plan agent.Plan) (changes *layer.Changes, err error) {
	for _, hook := range t.task.Score.Collect {
		if err := runHook(ctx, box, hook); err != nil && !errors.As(err, new(*unready)) {
			return nil, err
		}
	}
	score, limits, roots := t.task.Score, t.task.Environment.Limits, l.roots(t)
	// What was laid comes back too, and is not the agent's to pay for.
	limit := cmp.Or(limits.Changes, tasks.DefaultLimits().Changes) + l.site.TarSize(roots, t.task.Files) + l.site.TarSize(roots, plan.Files)
	switch {
	case score.Environment != nil:
		changes, err = layer.Spool(l.tempDir, roots, limit, func(w io.Writer) error { return box.Get(ctx, roots, limit, w) })
		if err == nil {
			dropWhere(changes, func(name string) bool { return excluded(name, roots, score.Exclude) })
		}
	case t.inPlace():
		whole := limit + 2*limits.Disk
		changes, err = layer.Survey(l.tempDir, limit, whole, func(w io.Writer) error { return box.Changes(ctx, roots, whole, w) })
	default:
		changes, err = layer.Spool(l.tempDir, roots, limit, func(w io.Writer) error { return box.Changes(ctx, roots, limit, w) })
	}
	if err == nil && score.Environment == nil {
		err = changes.Subtract(ctx, box, l.site, roots, t.task.Files, plan.Files)
	}
	if err != nil {
		changes.Close()
		return nil, fmt.Errorf("carry its changes: %w", err)
	}
	return changes, nil
}

// restore reads a row's patch, which is as hostile as when it was made.
func (l *life) restore(t turn, patch []byte) (*layer.Changes, error) {
	if len(patch) == 0 {
		return nil, nil
	}
	changes, err := layer.Spool(l.tempDir, l.roots(t), int64(len(patch)), func(w io.Writer) error {
		_, err := w.Write(patch)
		return err
	})
	if scoring.Blame(err) != "" {
		err = &scoring.TaskError{Reason: "the stored patch is damaged: " + err.Error()}
	}
	return changes, err
}

func dropWhere(changes *layer.Changes, unwanted func(name string) bool) {
	for _, e := range changes.Entries() {
		if unwanted(e.Path) {
			changes.Drop(e.Path)
		}
	}
}

// excluded reports whether a pattern matches a path or a folder that holds it: whole, or any end of it.
func excluded(name string, roots, patterns []string) bool {
	for _, pattern := range patterns {
		pattern = path.Clean(pattern)
		for at := name; layer.Within(at, roots...) && at != "/"; at = path.Dir(at) {
			for rest, more := at, true; more; _, rest, more = strings.Cut(rest, "/") {
				if matches, _ := path.Match(pattern, rest); matches {
					return true
				}
			}
		}
	}
	return false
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
			err = &scoring.TaskError{Reason: "grading needs a control, and the task's own solution or setup gives none: " + err.Error()}
		}
		if err != nil {
			return scoring.Work{}, err
		}
	}
	return work, nil
}
