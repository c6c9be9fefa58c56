package scoring

import (
	"testing"

	"github.com/rollfarm/rollfarm/scoring/testlog"
	"github.com/rollfarm/rollfarm/tasks"
)

// The report is removed before the run, so a part of its path must not stand for it.
func TestOwnReportIsAWholePath(t *testing.T) {
	for run, want := range map[string]string{
		"pytest --junitxml=out/r.xml":        "out/r.xml",
		`pytest --junit-xml "r.xml"; true`:   "r.xml",
		"pytest --junitxml=./$NAME.xml":      "",
		`pytest --junitxml="/tmp/"$NAME.xml`: "",
		"pytest --junitxml=out/$(date).xml":  "",
	} {
		if got := (suite{Score: tasks.Score{Run: run}}).ownReport(); got != want {
			t.Errorf("%s: got %q, want %q", run, got, want)
		}
	}
}

func TestAPassThatASkipFollowsIsInDoubt(t *testing.T) {
	e := evidence{Report: testlog.Unittest("test_a (t.A) ... ok\nskipped 'no'\nRan 1 test in 0.1s\n"), namesSkips: true}
	grade, _ := suite{Score: tasks.Score{FailToPass: []string{"t.A.test_a"}}}.tally(&e)
	if grade.Reward != 1 || len(e.doubts) != 1 {
		t.Errorf("reward %v, with the doubts %q", grade.Reward, e.doubts)
	}
}
