package orchestrator

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

func testJob(t *testing.T, rollouts int64) Job {
	return Job{Identity: Identity{ID: "job", Plan: "plan", RangeSize: 10}, Rollouts: rollouts, Dir: t.TempDir()}
}

func TestOnlyOneOfTwoCollectorsPublishes(t *testing.T) {
	job := testJob(t, 13)
	if err := writePart(job, 10, 0, make([]tasks.Result, 2), []int64{12, 10}); err != nil {
		t.Fatal(err)
	}
	if err := writePart(job, 10, 0, make([]tasks.Result, 1), []int64{11}); !errors.Is(err, fs.ErrExist) {
		t.Fatalf("the second writer got %v", err)
	}
	c, err := newCollector(nil, job, 10)
	if err != nil {
		t.Fatal(err)
	}
	if missing := c.missing(); len(missing) != 1 || missing[0].Index != 11 || c.nextPart != 1 {
		t.Errorf("missing %v, next part %d", missing, c.nextPart)
	}
	if entries, _ := os.ReadDir(job.Dir); len(entries) != 1 {
		t.Errorf("the folder holds %v", entries)
	}
}

func TestSummaryIsBoundedWhateverTheRowsHold(t *testing.T) {
	job := testJob(t, 20)
	for index := range job.Rollouts {
		row := tasks.Result{Status: tasks.StatusScored, Reward: new(math.MaxFloat64)}
		if index >= 2 {
			row = tasks.Result{Status: tasks.StatusError, Error: fmt.Sprint(index/2, "x", strings.Repeat("é", 5000))}
		}
		if err := writePart(job, index/10*10, int(index), []tasks.Result{row}, []int64{index}); err != nil {
			t.Fatal(err)
		}
	}
	published, err := Survey(job)
	if err == nil {
		err = published.writeSummary()
	}
	if err != nil {
		t.Fatal(err)
	}
	s, err := ReadSummary(job.Dir)
	if err != nil || s.Scored != 2 || s.Statuses[tasks.StatusError] != 18 || len(slices.Compact(s.Errors)) != keptErrors {
		t.Fatalf("%+v, %v", s, err)
	}
	for _, message := range s.Errors {
		if len(message) > keptErrorBytes || strings.ContainsRune(message, utf8.RuneError) {
			t.Errorf("kept %q", message)
		}
	}
}

func TestALongRangeLeavesFewParts(t *testing.T) {
	parts := 0
	for elapsed := time.Duration(0); elapsed < 24*time.Hour; parts++ {
		elapsed += partAge(parts)
	}
	if parts > 500 {
		t.Errorf("a day of results makes %d parts", parts)
	}
}
