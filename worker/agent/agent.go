// Package agent runs what attempts a task.
package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	promptFile   = "/tmp/.rollfarm/prompt"
	solutionFile = "/tmp/.rollfarm/solution"
)

// Plan is what an agent does in one rollout.
type Plan struct {
	// Command is nil for an agent that runs no process, and so needs no sandbox.
	Command *process.Command
	// Tools are a model's. Command then runs nothing itself, but holds what their calls have in common.
	Tools []string
	// Files are laid after the task's, before Command runs.
	Files []tasks.File
	// Completion is the answer of an agent without a Command.
	Completion string
	// Diff, if set, is the work of an agent without a Command; see Apply.
	Diff *string
}

// For plans a rollout's agent. Its errors are the job's, so no retry mends them.
// With solutionRuns, a task's solution is a script or a diff; without, it is the completion.
func For(r tasks.Rollout, solutionRuns bool) (Plan, error) {
	if r.Stored != nil {
		return Plan{Completion: r.Stored.Completion}, nil
	}
	switch r.Agent.Kind {
	case tasks.AgentNop:
		return Plan{}, nil
	case tasks.AgentModel:
		if tools := r.Agent.Model.ToolsFor(solutionRuns); len(tools) > 0 {
			plan := running(r, nil)
			plan.Tools = tools
			return plan, checkVariables(plan.Command.Env)
		}
		fallthrough // the caller has put its reply in Completion
	case tasks.AgentSamples:
		plan := Plan{Completion: r.Completion}
		if r.Task.Score.HasSuite() {
			plan.Diff = &r.Completion
		}
		return plan, nil
	case tasks.AgentOracle:
		if r.Task.Solution == "" {
			return Plan{}, fmt.Errorf("task %q has no solution for the oracle agent: add `solution`, or use another agent", r.Task.ID)
		}
		if !solutionRuns {
			return Plan{Completion: r.Task.Solution}, nil
		}
		if layer.IsDiff(r.Task.Solution) {
			return Plan{Completion: r.Task.Solution, Diff: &r.Task.Solution}, nil
		}
		plan := running(r, append(interpreter(r.Task.Solution), solutionFile))
		maps.Copy(plan.Command.Env, r.Task.SolutionEnv)
		plan.Files = append(plan.Files, r.Task.SolutionFiles...)
		plan.Files = append(plan.Files, tasks.File{Path: solutionFile, Mode: 0o755, Text: r.Task.Solution})
		return plan, nil
	case tasks.AgentCommand:
		plan := running(r, []string{"sh", "-c", r.Agent.Command})
		plan.Command.Python = warmPython(r.Agent.Command, r.Seed)
		return plan, nil
	}
	return Plan{}, fmt.Errorf("this worker knows no agent of kind %q: upgrade it", r.Agent.Kind)
}

// Shell plans an interactive shell in the agent's place, free of its limits on time and output.
func Shell(r tasks.Rollout) Plan {
	plan := running(r, []string{"sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"})
	plan.Command.CPUTime, plan.Command.WallTime, plan.Command.Output = 0, 0, 0
	return plan
}

func running(r tasks.Rollout, argv []string) Plan {
	env := map[string]string{}
	maps.Copy(env, r.Task.Agent.Env)
	maps.Copy(env, r.Agent.Env)
	env["ROLLFARM_PROMPT_FILE"] = promptFile
	env["ROLLFARM_TASK_ID"] = r.Task.ID
	env["ROLLFARM_SAMPLE"] = strconv.FormatInt(r.Sample, 10)
	env["ROLLFARM_SEED"] = strconv.FormatInt(r.Seed, 10)
	return Plan{
		Files: append(slices.Clone(r.Agent.Files), tasks.File{Path: promptFile, Text: r.Task.Prompt}),
		Command: &process.Command{
			Argv: argv, Env: env, User: r.Task.Agent.User,
			CPUTime: r.Agent.CPUTime, WallTime: cmp.Or(r.Task.Agent.WallTime, r.Agent.WallTime), Output: r.Task.Environment.Limits.Output,
		},
	}
}

// checkVariables refuses a variable with which no tool could start. A model would take that for its own mistake.
func checkVariables(env map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if len(name)+len("=")+len(env[name]) > process.MaxArgument {
			return fmt.Errorf("the agent's variable %s is over the 128 KiB that Linux allows: put its text in a file", name)
		}
	}
	return nil
}

// interpreter reads a #! line as the kernel does: a program and at most one argument.
func interpreter(script string) []string {
	line, _, _ := strings.Cut(script, "\n")
	line, ok := strings.CutPrefix(line, "#!")
	if line = strings.TrimSpace(line); !ok || line == "" {
		return []string{"sh"}
	}
	if i := strings.IndexAny(line, " \t"); i >= 0 {
		return []string{line[:i], strings.TrimSpace(line[i:])}
	}
	return []string{line}
}

// Sandbox is what an agent needs of a fork.
type Sandbox interface {
	Exec(ctx context.Context, command process.Command) (process.Exit, error)
}

// Outcome is how an agent's process ended, and what it printed.
type Outcome struct {
	process.Exit
	Stdout, Stderr string
}

// Run runs the plan's Command. The output is filled in even when the sandbox fails.
func (p Plan) Run(ctx context.Context, box Sandbox) (Outcome, error) {
	var stdout, stderr bytes.Buffer
	command := *p.Command
	command.Stdout, command.Stderr = &stdout, &stderr
	exit, err := box.Exec(ctx, command)
	return Outcome{Exit: exit, Stdout: stdout.String(), Stderr: stderr.String()}, err
}

// Files is what a diff needs of a fork.
type Files interface {
	layer.Source
	layer.Target
}

// Apply makes the changes of the plan's Diff. One that is empty or does not apply gives layer.ErrDiff.
func (p Plan) Apply(ctx context.Context, box Files, site layer.Site) error {
	written, removed, err := site.Patch(ctx, box, *p.Diff)
	if err != nil {
		return err
	}
	site.ModTime = time.Now() // so that make and Python's caches see an edit
	return layer.Put(ctx, box, layer.Remove(removed...), site.Files(written...))
}

// Artifacts fetches the files at or below the paths, up to limit bytes in all.
// A path that does not fit or cannot be read is left out, and the list is then not complete.
func Artifacts(ctx context.Context, box layer.Source, site layer.Site, paths []string, limit int64) (kept []tasks.Artifact, complete bool, err error) {
	complete = true
	seen := map[string]bool{}
	for _, name := range paths {
		files, err := layer.Read(ctx, box, site.Abs(name), limit)
		if errors.Is(err, process.ErrTooLarge) || errors.Is(err, process.ErrRefused) {
			complete = false
		} else if err != nil {
			return kept, false, err
		}
		for _, f := range files {
			if !seen[f.Path] {
				seen[f.Path] = true
				limit = max(1, limit-int64(len(f.Path)+len(f.Data)))
				if !path.IsAbs(name) {
					f.Path = strings.TrimPrefix(f.Path, strings.TrimSuffix(site.Abs("."), "/")+"/")
				}
				kept = append(kept, f)
			}
		}
	}
	return kept, complete, nil
}
