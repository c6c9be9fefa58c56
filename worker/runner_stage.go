package worker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	setupTime  = 30 * time.Minute
	hookOutput = 16 << 20
)

// unready is a sandbox that cannot be made ready for a turn.
type unready struct{ reason string }

func (u *unready) Error() string { return u.reason }

// prepare makes the sandbox at place what a turn's agent finds. The first turn starts it.
// Only in later turns, where an agent may be the cause, is the error an *unready.
func (l *life) prepare(ctx context.Context, place **fork, t turn, rollout tasks.Rollout, plan agent.Plan) error {
	if t.index == 0 {
		if err := l.start(ctx, place, rollout.Agent); err != nil {
			return err
		}
	}
	box := *place
	grant := agentGrant(t.task, rollout.Agent)
	grant.Observer = l.observer(place)
	if err := box.connect(ctx, grant); err != nil {
		return err
	}
	files := []layer.Part{l.site.Files(t.files...), l.site.Files(plan.Files...)}
	var err error
	if t.index > 0 {
		err = layer.Put(ctx, box, files...)
	} else if err = scoring.Lay(ctx, box, files...); err == nil {
		err = awaitHealth(ctx, box, t.task.Healthcheck, "")
	}
	if err == nil && t.step.Setup != "" {
		err = runHook(ctx, box, tasks.Hook{Command: t.step.Setup, User: t.task.Agent.User, WallTime: setupTime})
	}
	if err == nil {
		err = awaitHealth(ctx, box, t.step.Healthcheck, t.task.Agent.User)
	}
	var failed *unready
	switch {
	case t.index > 0 && scoring.Blame(err) != "":
		return &unready{err.Error()}
	case t.index == 0 && errors.As(err, &failed):
		return &scoring.TaskError{Reason: "the sandbox does not become ready: " + failed.reason}
	case scoring.Blame(err) != "":
		return fmt.Errorf("prepare the sandbox: %v", err) // no agent has run, so not wrapped
	}
	return err
}

func (l *life) start(ctx context.Context, place **fork, who *tasks.Agent) error {
	snapshot := l.plain
	if who.Image != nil {
		snapshot = l.equipped
	}
	box, err := *place, error(nil)
	if l.live == nil || place != &l.forks.agent {
		box, err = l.forks.start(ctx, place, snapshot, sandbox.ForkOptions{})
	}
	// Each grader's ports are taken now, before the agent can.
	for _, t := range l.turns {
		for _, score := range append([]tasks.Score{t.task.Score}, t.task.Score.Parts...) {
			if err == nil && t.inPlace() {
				err = box.connect(ctx, egress.Grant{Allow: score.Network.Allow})
			}
		}
	}
	return err
}

func agentGrant(task *tasks.Task, who *tasks.Agent) egress.Grant {
	return egress.Grant{Allow: task.Environment.Network.Allow, Endpoints: who.Endpoints, EndpointTime: who.EndpointTime}
}

// runHook fails with an *unready if the command does.
func runHook(ctx context.Context, box *fork, hook tasks.Hook) error {
	var output bytes.Buffer
	exit, err := box.Exec(ctx, process.Command{
		Argv: []string{"sh", "-c", hook.Command}, User: hook.User, Stdout: &output, Stderr: &output,
		WallTime: cmp.Or(hook.WallTime, time.Minute), Output: hookOutput, KeepBackground: true,
	})
	if err != nil || exit.Status == process.Exited && exit.Code == 0 {
		return err
	}
	last := bytes.TrimSpace(output.Bytes()[max(0, output.Len()-500):])
	return &unready{fmt.Sprintf("%.200q ended with %s, code %d: %s", hook.Command, exit.Status, exit.Code, last)}
}

func awaitHealth(ctx context.Context, box *fork, check *tasks.Healthcheck, user string) error {
	if check == nil {
		return nil
	}
	for started, failures := time.Now(), 0; ; {
		starting := time.Since(started) < check.StartPeriod
		err := runHook(ctx, box, tasks.Hook{Command: check.Command, User: user, WallTime: cmp.Or(check.Timeout, 30*time.Second)})
		var failed *unready
		if !errors.As(err, &failed) {
			return err
		}
		pause := check.StartInterval
		if !starting {
			if failures, pause = failures+1, check.Interval; failures >= cmp.Or(check.Retries, 3) {
				return &unready{"the healthcheck " + failed.reason}
			}
		}
		select {
		case <-time.After(cmp.Or(pause, 5*time.Second)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
