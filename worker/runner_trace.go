package worker

import (
	"context"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/trace"
)

// openTrace starts the trace of a rollout that runs its agent. Call it once the row has its start.
func (l *life) openTrace() {
	if l.live == nil && l.rollout.Stored == nil && !l.rollout.Agent.Untraced && l.needsSandbox() {
		l.forks.trace = trace.New(l.row.StartedAt)
	}
}

func (l *life) closeTrace() {
	if l.forks.trace != nil {
		l.row.Trace, l.row.Flags = l.forks.trace.Finish(trace.Secrets{Task: l.rollout.Task, Workdir: l.site.Workdir})
	}
}

// agentTrace is what to ask of the agent's commands. Controls, which have other rows, get nil.
func (l *life) agentTrace(who *tasks.Agent, row *tasks.Result) *process.Trace {
	if row != l.row || l.forks.trace == nil && who.Programs == nil {
		return nil
	} else if who.Programs == nil {
		return &process.Trace{}
	}
	return &process.Trace{Allow: who.Programs.Allow, Deny: who.Programs.Deny}
}

// observer hears of the requests from the sandbox at place, if that is the agent's.
func (l *life) observer(place **fork) egress.Observer {
	if l.forks.trace == nil || place != &l.forks.agent {
		return nil
	}
	return l.forks.trace.Request
}

// traceFiles asks what the agent has changed. No reward rests on it, so a failure only shortens the trace.
func (f *fork) traceFiles(ctx context.Context) {
	if f.trace != nil {
		_, _ = f.Exec(ctx, process.Command{Trace: &process.Trace{Files: true}, WallTime: time.Minute})
	}
}

// checkRules finds out whether the sandbox can enforce rules, before the rollout's first command that has any.
// A guest that says so later may have been taken over by the agent, which must not earn a null by it.
func (f *fork) checkRules(ctx context.Context, request *process.Trace) error {
	if !request.HasRules() || f.forks.rulesChecked {
		return nil
	}
	f.forks.rulesChecked = true
	nothing := &process.Trace{Allow: []string{"no digest"}}
	exit, err := f.Sandbox.Exec(ctx, process.Command{Argv: []string{"/bin/sh", "-c", ""}, Trace: nothing, WallTime: time.Minute})
	if err == nil && exit.Report != nil && exit.Report.Unfollowed {
		return &scoring.TaskError{Reason: "the " + f.forks.row.Runtime + " runtime cannot enforce agent.programs on this host, " +
			"whose kernel forbids ptrace or seccomp; use another runtime, or remove the rules"}
	}
	return err
}

// record keeps the report of a traced command.
func (f *fork) record(request *process.Trace, report *process.Report) {
	if request == nil || f.forks.trace == nil {
		return
	}
	if f.trace == nil {
		f.trace = f.forks.trace.Sandbox()
	}
	f.trace.Add(request, report)
}
