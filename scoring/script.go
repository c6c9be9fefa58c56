package scoring

import (
	"context"
	"errors"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/testlog"
	"github.com/rollfarm/rollfarm/tasks"
)

var errNoReward = errors.New("was not written")

// script runs a shell command on what the agent left.
type script struct{ tasks.Score }

func (script) GradesFiles() bool  { return true }
func (script) NeedsSandbox() bool { return true }

func (s script) Grade(ctx context.Context, r Request) (Grade, error) {
	r, score, err := unfold(ctx, r, s.Score)
	if err != nil {
		return Grade{}, err
	}
	return gradeFiles(ctx, r, score, tryScript)
}

func tryScript(ctx context.Context, r Request, score tasks.Score, work Work) (result, error) {
	b, err := openBench(ctx, r, score, work, nil, nil)
	if err != nil {
		return result{}, err
	}
	code, output, err := b.run(ctx, r, score.Run, nil)
	if err != nil {
		return result{}, err
	}
	grade, err := script{score}.verdict(ctx, b, code, output)
	return b.conclude(ctx, r, result{Grade: grade, code: code}, err, output)
}

func (s script) verdict(ctx context.Context, b *bench, code int, output string) (Grade, error) {
	if len(b.rewardFiles) == 0 {
		switch {
		case code == 0:
			return Grade{Reward: 1, Verdict: tasks.VerdictPassed}, nil
		case code == 126 || code == 127 || signalled(code):
			return Grade{}, exitDeath(code, output)
		}
		return Grade{Verdict: tasks.VerdictFailed}, nil
	}
	if signalled(code) && !s.Logs {
		return Grade{}, exitDeath(code, output)
	}
	var grade Grade
	name, problem := "", error(nil)
	for _, name = range b.rewardFiles {
		source := name
		if b.rewardTarget != "" {
			source = b.rewardTarget
		}
		files, err := layer.Read(ctx, b.box, source, maxRewardFile)
		if errors.Is(err, process.ErrTooLarge) {
			problem = errors.New("is too large")
			break
		} else if err != nil {
			return Grade{}, deathOf(process.Exit{}, err, output)
		}
		if problem = errNoReward; len(files) == 1 && files[0].Path == source {
			grade.Reward, grade.Metrics, problem = parseReward(files[0].Data)
			break
		}
	}
	if problem == errNoReward && ordinaryFailure(code) && testlog.EndsInFailure(output) {
		// Under `set -e`, tests that fail end the grader before it can write its 0.
		return Grade{Verdict: tasks.VerdictFailed}, nil
	}
	if problem != nil {
		d := exitDeath(code, output)
		d.badReward = problem != errNoReward
		d.reason = fmt.Sprintf("the reward file %s %v; %s", name, problem, d.reason)
		return Grade{}, d
	}
	grade.Verdict = verdictOf(grade.Reward)
	return grade, nil
}
