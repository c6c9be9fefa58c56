package scoring

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	completionFile = "/tmp/.rollfarm/completion"
	// A grader may print this many times limits.output before it counts as a flood.
	floodFactor = 64
)

// script runs a shell command on the agent's changes, in a clean fork.
type script struct{ tasks.Score }

func (script) GradesFiles() bool  { return true }
func (script) NeedsSandbox() bool { return true }

func (s script) Grade(ctx context.Context, r Request) (Grade, error) {
	return controlled(ctx, r, s.try, newLayout(r, s.Score).stripped())
}

func (s script) try(ctx context.Context, r Request, work Work) (Grade, error) {
	box, err := r.Fork(ctx, false)
	if err != nil {
		return Grade{}, err
	}
	l := newLayout(r, s.Score)
	notes, err := l.stage(ctx, box, work)
	if err != nil {
		return Grade{}, deathOf(process.Exit{}, err, "")
	}
	limit := r.Task.Environment.Limits.Output
	printed := newExcerpt(limit)
	exit, err := box.Exec(ctx, process.Command{
		Argv: []string{"sh", "-c", s.Run},
		Env: map[string]string{
			"ROLLFARM_COMPLETION_FILE": completionFile,
			"ROLLFARM_TASK_ID":         r.Task.ID,
			"ROLLFARM_SEED":            strconv.FormatInt(r.GraderSeed, 10),
		},
		Stdout: printed, Stderr: printed,
		CPUTime: s.CPUTime, WallTime: s.WallTime, Output: limit * floodFactor,
	})
	output := printed.String()
	if err := deathOf(exit, err, output); err != nil {
		return Grade{}, err
	}

	grade, err := s.verdict(ctx, box, l, exit.Code, output)
	if d := (*death)(nil); errors.As(err, &d) && !d.violent {
		d.explained = l.blamesAgent(output, exit.Code)
	} else if name := l.missingProgram(output); err == nil && grade.Reward == 0 && name != "" {
		// Pipes and interpreters hide a missing program behind an ordinary failure.
		err = &death{verdict: tasks.VerdictFailed, reason: name + " does not exist", output: output}
	} else if err == nil && grade.Reward == 0 && r.Unreachable != nil && r.Unreachable() != "" {
		err = &death{verdict: tasks.VerdictFailed, reason: "its download failed: " + r.Unreachable(), output: output}
	}
	grade.Output = withNotes(output, notes...)
	return grade, err
}

func (s script) verdict(ctx context.Context, box Sandbox, l *layout, code int, output string) (Grade, error) {
	if s.RewardFile == "" {
		switch {
		case code == 0:
			return Grade{Reward: 1, Verdict: tasks.VerdictPassed}, nil
		case code == 126 || code == 127 || signalled(code):
			return Grade{}, exitDeath(code, output)
		}
		return Grade{Verdict: tasks.VerdictFailed}, nil
	}
	if signalled(code) {
		return Grade{}, exitDeath(code, output)
	}
	files, err := layer.Read(ctx, box, l.rewardFile, maxRewardFile)
	if err != nil && !errors.Is(err, process.ErrTooLarge) {
		return Grade{}, deathOf(process.Exit{}, err, output)
	}
	var grade Grade
	switch {
	case err != nil:
		err = errors.New("is too large")
	case len(files) != 1 || files[0].Path != l.rewardFile:
		err = errors.New("was not written")
	default:
		grade.Reward, grade.Metrics, err = parseReward(files[0].Data)
	}
	if err != nil {
		d := exitDeath(code, output)
		d.reason = fmt.Sprintf("the reward file %s %v; %s", l.rewardFile, err, d.reason)
		return Grade{}, d
	}
	grade.Verdict = verdictOf(grade.Reward)
	return grade, nil
}
