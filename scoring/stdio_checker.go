package scoring

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const checkerCPUTime = time.Minute

// brokenChecker is the last line of a checker that may have failed for reasons of its own.
var brokenChecker = regexp.MustCompile(`^(?:Syntax|Indentation|Tab|Name|Import|ModuleNotFound)Error\b|can't open|cannot open|: not found$|No such file|[Ss]yntax error`)

// caseOutput is what the program printed for the case with that index.
type caseOutput struct {
	index  int
	actual string
}

// check gives outputs their verdicts, in a fork where the program has never run.
func (s *stdioRun) check(ctx context.Context, outputs []caseOutput) error {
	var box Sandbox
	for _, o := range outputs {
		c := s.Cases[o.index]
		result, err := s.ask(ctx, &box, c, o.actual)
		if d := (*death)(nil); errors.As(err, &d) {
			result = outcome{d.verdict, "the checker gave no verdict: " + d.reason, d.output}
			// The output is to blame if the checker can judge the expected one.
			if _, err = s.ask(ctx, &box, c, c.Output); errors.As(err, &d) {
				return &TaskError{Output: d.output, Reason: fmt.Sprintf(
					"the checker gives no verdict, even on the expected output: %s (%.300s)", d.reason, lastLine(d.output))}
			}
		}
		if err != nil {
			return err
		}
		if s.record(o.index, result); result.verdict != tasks.VerdictPassed && !s.Partial {
			break
		}
	}
	return nil
}

// ask runs the checker once. It forks if box is nil, and leaves it so after a death.
func (s *stdioRun) ask(ctx context.Context, reusable *Sandbox, c tasks.Case, actual string) (_ outcome, err error) {
	box := *reusable
	if *reusable = nil; box == nil {
		if box, err = s.r.Fork(ctx, false); err == nil {
			err = Lay(ctx, box, s.r.Site.Files(s.r.Task.Files...), s.r.Site.Files(s.Files...))
		}
		if err != nil {
			return outcome{}, err
		}
	}
	run := s.Checker
	if run = strings.TrimSpace(run); !strings.ContainsAny(run, "$;&|<>()`#\n") {
		run += ` "$@"`
	}
	log := newExcerpt(4 << 10)
	command := process.Command{
		Argv: []string{"sh", "-c", run, "checker"}, Env: map[string]string{"ROLLFARM_SEED": strconv.FormatInt(s.r.GraderSeed, 10)},
		Stdout: log, Stderr: log, CPUTime: checkerCPUTime, WallTime: 5 * checkerCPUTime, Output: spareOutput,
	}
	files := []tasks.File{{Path: "input", Text: c.Input}, {Path: "expected", Text: c.Output}, {Path: "actual", Text: actual}}
	for i, f := range files {
		files[i].Path, files[i].Mode = stdioDir+"/"+f.Path, 0o644
		command.Argv = append(command.Argv, files[i].Path)
		command.Env["ROLLFARM_"+strings.ToUpper(f.Path)+"_FILE"] = files[i].Path
	}
	var exit process.Exit
	if err = layer.Put(ctx, box, s.r.Site.Files(files...)); err == nil {
		exit, err = box.Exec(ctx, command)
	}
	if err := deathOf(exit, err, log.String()); err != nil {
		return outcome{}, err
	}
	if exit.Code == 126 || exit.Code == 127 || signalled(exit.Code) || exit.Code != 0 && brokenChecker.MatchString(lastLine(log.String())) {
		return outcome{}, exitDeath(exit.Code, log.String())
	}
	if *reusable = box; exit.Code != 0 {
		return outcome{tasks.VerdictFailed, "the checker rejects the output", log.String()}, nil
	}
	return outcome{verdict: tasks.VerdictPassed}, nil
}
