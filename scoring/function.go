package scoring

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"strings"
	"sync"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	functionProgram = "rollfarm_function"
	maxReport       = 8 << 20
)

//go:embed harness/*.py
var harness embed.FS

// Programs returns the Python programs that scorers expect in the warm interpreter, by name.
func Programs() map[string]string { return map[string]string{functionProgram: functionSource()} }

// functionSource bundles the harness package into one module that needs no files.
var functionSource = sync.OnceValue(func() string {
	var b strings.Builder
	b.WriteString(`import sys, types
def _load(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__ = "_rollfarm_harness"
    exec(compile(source, "<" + name + ">", "exec"), vars(module))
    return module
_load("_rollfarm_harness", "__path__ = []")
`)
	// Each comes after those that it imports.
	for _, name := range []string{"values", "handles", "peer", "confine", "assemble", "solution", "proxy", "scope", "suite", "tally", "rehearsal", "grade"} {
		source, err := harness.ReadFile("harness/" + name + ".py")
		if err != nil {
			panic(err)
		}
		fmt.Fprintf(&b, "_last = _load(%q, %+q)\n", "_rollfarm_harness."+name, source)
	}
	b.WriteString("main, prepare = _last.main, _last.prepare\n")
	return b.String()
})

// function runs Python tests against a completion that lives in another process.
type function struct{ tasks.Score }

func (function) GradesFiles() bool  { return false }
func (function) NeedsSandbox() bool { return true }

func (f function) Grade(ctx context.Context, r Request) (Grade, error) {
	var reports []*bytes.Buffer // the agent's, then the controls'
	try := func(ctx context.Context, r Request, _ tasks.Score, work Work) (result, error) {
		reports = append(reports, new(bytes.Buffer))
		r.Traced = r.Traced && len(reports) == 1
		grade, err := f.try(ctx, r, work, reports[len(reports)-1])
		return result{Grade: grade}, err
	}
	// The harness itself tells broken tests from a wrong completion.
	r.TrustSolution = true
	// Tests may wait for ever on a prelude's stub; on code that does not load, they end at once.
	q := inquiry{Request: r, score: f.Score, try: try, stripped: &Work{Completion: "\n?\n"}}
	grade, err := q.grade(ctx)
	if err == nil && f.Partial {
		grade = withPartialCredit(grade, reports[0].Bytes())
	}
	return grade, err
}

// try leaves in stdout a line for each outcome, if credit is partial, and then the report.
func (f function) try(ctx context.Context, r Request, work Work, stdout *bytes.Buffer) (Grade, error) {
	order, err := json.Marshal(map[string]any{
		"prelude": f.Prelude, "completion": functionCode(work.Completion, f.EntryPoint), "tests": f.Tests, "entry_point": f.EntryPoint,
		"seed": r.Seed, "grader_seed": r.GraderSeed, "partial": f.Partial,
	})
	if err != nil {
		return Grade{}, err
	}
	box, err := r.Fork(ctx, len(r.Task.Files)+len(f.Files) == 0)
	if err != nil {
		return Grade{}, err
	}
	if err := f.lay(ctx, box, r); err != nil {
		return Grade{}, err
	}
	stderr := newExcerpt(64 << 10)
	command := process.Command{
		Python: &process.Python{Program: functionProgram, Seed: r.Seed}, User: "0",
		Stdin: bytes.NewReader(order), Stdout: stdout, Stderr: stderr,
		CPUTime: f.CPUTime, WallTime: f.WallTime, Output: maxReport,
		KeepBackground: true, // they end with the sandbox, after the result is in
	}
	if r.Traced {
		command.Trace = &process.Trace{Completion: true, FirstChild: true, Files: true}
	}
	if !r.WarmPython {
		command.Argv = []string{"python3", "-c", functionSource() + "sys.exit(main())"}
	}
	exit, err := box.Exec(ctx, command)

	var report struct {
		Verdict, Reason, Output string
		Tests                   []tasks.Test
	}
	last := stdout.Bytes()[bytes.LastIndexByte(stdout.Bytes(), '\n')+1:]
	if err == nil && json.Unmarshal(last, &report) == nil {
		grade := Grade{Verdict: report.Verdict, Output: report.Output + report.Reason, Tests: report.Tests}
		switch {
		case report.Verdict == "error":
			return Grade{}, &TaskError{Reason: report.Reason, Output: report.Output}
		case report.Verdict == tasks.VerdictFailed:
			if exit.Status != process.Exited {
				grade.Verdict = string(exit.Status)
			}
			return grade, nil
		case report.Verdict == tasks.VerdictPassed && exit.Status == process.Exited && exit.Code == 0:
			grade.Reward = 1
			return grade, nil
		}
	}
	if err := deathOf(exit, err, stderr.String()); err != nil {
		return Grade{}, err
	}
	return Grade{}, exitDeath(exit.Code, stderr.String())
}

// lay puts in the task's files, and the grader's where only root can read them.
func (f function) lay(ctx context.Context, box Sandbox, r Request) error {
	if len(r.Task.Files)+len(f.Files) == 0 {
		return nil
	}
	private, root := make([]tasks.File, len(f.Files)), r.Site
	root.UID, root.GID = 0, 0
	for i, file := range f.Files {
		if !file.Dir {
			file.Mode = file.Mode&0o700 | 0o600
		}
		private[i] = file
	}
	return Lay(ctx, box, r.Site.Files(r.Task.Files...), root.Files(private...))
}
