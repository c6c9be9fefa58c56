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

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

func testJob(t *testing.T, rollouts int64) (Job, store.Dir) {
	return Job{Identity: Identity{ID: "job", Plan: "plan", RangeSize: 10}, Rollouts: rollouts}, store.Dir(t.TempDir())
}

func TestOnlyOneOfTwoCollectorsPublishes(t *testing.T) {
	job, dir := testJob(t, 13)
	if err := writePart(t.Context(), dir, job, 10, 0, map[int64]tasks.Result{12: {}, 10: {}}); err != nil {
		t.Fatal(err)
	}
	if err := writePart(t.Context(), dir, job, 10, 0, map[int64]tasks.Result{11: {}}); !errors.Is(err, fs.ErrExist) {
		t.Fatalf("the second writer got %v", err)
	}
	c, err := newCollector(t.Context(), nil, dir, job, 10)
	if err != nil {
		t.Fatal(err)
	}
	if missing := c.missing(); !slices.Equal(missing, bus.Bits{0b010}) || c.nextPart != 1 {
		t.Errorf("missing %v, next part %d", missing, c.nextPart)
	}
	if entries, _ := os.ReadDir(string(dir)); len(entries) != 1 {
		t.Errorf("the folder holds %v", entries)
	}
}

func TestANewGenerationDropsOnlyEarlierUnscoredRows(t *testing.T) {
	job, dir := testJob(t, 5)
	scored := tasks.Result{Status: tasks.StatusScored, Reward: new(0.0), Stdout: "kept"}
	failed := tasks.Result{Status: tasks.StatusError}
	err := errors.Join(
		writePart(t.Context(), dir, job, 0, 0, map[int64]tasks.Result{0: failed, 3: scored, 1: {Status: tasks.StatusCancelled}}),
		writePart(t.Context(), dir, job, 0, 1, map[int64]tasks.Result{2: failed}),
	)
	job.Generation = 1
	if err = errors.Join(err, writePart(t.Context(), dir, job, 0, 2, map[int64]tasks.Result{4: failed})); err != nil {
		t.Fatal(err)
	}
	for range 2 { // as when the activity is repeated
		c, err := newCollector(t.Context(), nil, dir, job, 0)
		if err != nil || !slices.Equal(c.missing(), bus.Bits{0b00111}) || c.nextPart != 3 {
			t.Fatalf("%+v, %v", c, err)
		}
	}
	var kept []string
	_, err = readPart(t.Context(), dir, partName(0, 0), func(index int64, row tasks.Result) { kept = append(kept, fmt.Sprint(index, row.Stdout)) })
	if err != nil || !slices.Equal(kept, []string{"3kept"}) {
		t.Errorf("kept %v (%v)", kept, err)
	}
	if err := writePart(t.Context(), dir, job, 0, 1, map[int64]tasks.Result{2: scored}); !errors.Is(err, fs.ErrExist) {
		t.Errorf("a late writer could use the emptied part's name: %v", err)
	}
}

func TestSummaryIsBoundedWhateverTheRowsHold(t *testing.T) {
	job, dir := testJob(t, 20)
	for index := range job.Rollouts {
		row := tasks.Result{Status: tasks.StatusScored, Reward: new(math.MaxFloat64)}
		if index >= 2 {
			row = tasks.Result{Status: tasks.StatusError, Error: fmt.Sprint(index/2, "x", strings.Repeat("é", 5000))}
		}
		if err := writePart(t.Context(), dir, job, index/10*10, int(index), map[int64]tasks.Result{index: row}); err != nil {
			t.Fatal(err)
		}
	}
	published, err := Survey(t.Context(), dir, job)
	if err == nil {
		_, err = published.writeSummary(t.Context())
	}
	if err != nil {
		t.Fatal(err)
	}
	s, err := ReadSummary(t.Context(), dir)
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
