package main

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

func TestPilot(t *testing.T) {
	problems := []rig.Problem{{ID: "a"}, {ID: "b"}}
	for complaint, verdicts := range map[string][]bool{
		"":                                   {false, true},
		"a wrong completion of a passed":     {true, true},
		"the reference solution of b failed": {false, false},
		"2 samples got 1 verdicts":           {false},
	} {
		var tried []int
		g := grader{grade: func(_ context.Context, _ []sample, workers int) ([]bool, time.Duration, error) {
			if tried = append(tried, workers); len(tried) == 2 {
				return verdicts, time.Second, nil
			}
			return verdicts, time.Minute, nil
		}}
		e := entrant{pilot: 2, open: func(context.Context) (grader, error) { return g, nil }}
		err := e.prepare(t.Context(), problems)
		if complaint == "" && (err != nil || slices.Index(tried, e.workers) != 1) {
			t.Errorf("chose %d workers of %v, where the second was fastest: %v", e.workers, tried, err)
		} else if complaint != "" && (err == nil || !strings.HasSuffix(err.Error(), complaint)) {
			t.Errorf("got %v, not %s", err, complaint)
		}
	}
}
