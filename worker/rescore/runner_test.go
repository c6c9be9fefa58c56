package rescore

import (
	"cmp"
	"context"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

// lenient passes whatever it is given.
type lenient struct{}

func (lenient) Run(_ context.Context, _ tasks.Rollout, commit func(tasks.Result) error) error {
	return commit(tasks.Result{Status: tasks.StatusScored, Verdict: tasks.VerdictPassed})
}

func TestOnlyWholeWorkIsGradedAgain(t *testing.T) {
	const snapshot, patch = "sha256:1", "tar"
	for name, c := range map[string]struct {
		old         tasks.Result
		score, want string
	}{
		"a diff":                    {tasks.Result{Completion: "diff", Patch: []byte(patch), Snapshot: snapshot, ScoreMS: 1}, tasks.ScoreSuite, "passed"},
		"a diff that did not apply": {tasks.Result{Completion: "diff", Snapshot: snapshot}, tasks.ScoreSuite, "failed"},
		"a diff with no patch":      {tasks.Result{Completion: "diff", Snapshot: snapshot, ScoreMS: 1}, tasks.ScoreSuite, "error"},
		"a command with no patch":   {tasks.Result{ExitCode: new(int64), Snapshot: snapshot, ScoreMS: 1}, tasks.ScoreScript, "error"},
		"a completion for a script": {tasks.Result{Completion: "42", Snapshot: snapshot, ScoreMS: 1}, tasks.ScoreScript, "passed"},
		"doing nothing":             {tasks.Result{Snapshot: snapshot, ScoreMS: 1}, tasks.ScoreSuite, "passed"},
		"an answer in no time":      {tasks.Result{Completion: "42"}, tasks.ScoreAnswer, "passed"},
	} {
		c.old.Status, c.old.Verdict = tasks.StatusScored, tasks.VerdictFailed
		job := &Job{Rollouts: 1, starts: []int64{0}, tasks: map[string]int64{"t": 0}}
		job.open = []openPart{{0, func() ([]tasks.Result, error) { return []tasks.Result{c.old}, nil }}}
		var got string
		err := job.Runner(lenient{}).Run(t.Context(), tasks.Rollout{Task: &tasks.Task{ID: "t", Score: tasks.Score{Type: c.score}}}, func(row tasks.Result) error {
			got = cmp.Or(row.Verdict, row.Status)
			return nil
		})
		if err != nil || got != c.want {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, c.want)
		}
	}
}
