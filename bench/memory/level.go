package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

const (
	batchSize = 500
	groupSize = 4
	stretches = 10
)

func measureLevel(ctx context.Context, scratch string) (figure.Table, error) {
	table := figure.Table{Name: "memory-level", Header: []string{"Items scored", "Median memory, MiB", "Range",
		"Items a second"}}
	calls := max(1, *items/batchSize/stretches)
	var memory [stretches]figure.Series
	err := withServer(ctx, scratch, func(s *rig.Server) error {
		for i := range memory {
			began := time.Now()
			for call := range calls {
				if err := scoreBatch(ctx, s, i*calls+call); err != nil {
					return err
				}
				size, err := s.PrivateMemory()
				if err != nil {
					return err
				}
				memory[i].Add(float64(size) / mib)
			}
			table.Rows = append(table.Rows, []string{
				figure.Number(float64((i + 1) * calls * batchSize)), figure.Number(memory[i].Median()),
				memory[i].Spread(),
				figure.Number(float64(calls*batchSize) / time.Since(began).Seconds()),
			})
			rig.Notice(fmt.Sprint(table.Rows[i]))
		}
		return nil
	})
	if err != nil {
		return table, err
	}
	table.Targets = []figure.Target{{
		Measure: fmt.Sprintf("A server's memory over %s scored items: last tenth against second",
			table.Rows[stretches-1][0]),
		Got: memory[stretches-1].Median() / memory[1].Median(), Must: 1.1, Unit: "×", LowerIsBetter: true,
	}}
	return table, nil
}

// scoreBatch makes a call as a trainer does: with a key, and groups of completions
// for tasks that the farm has not seen.
func scoreBatch(ctx context.Context, s *rig.Server, call int) error {
	type object = map[string]any
	batch := make([]object, batchSize)
	for i := range batch {
		n := call*batchSize + i/groupSize*groupSize
		batch[i] = object{
			"task":       object{"question": fmt.Sprintf("What is %d + 1?", n), "answer": fmt.Sprintf("#### %d", n+1)},
			"completion": fmt.Sprintf("It is %d.", n+i%groupSize),
		}
	}
	request := object{"items": batch, "idempotency_key": rand.Text()}
	if call%10 == 9 {
		request["run"] = "bench"
	}
	var answer struct{ Results []struct{ Reward *float64 } }
	if err := s.Call(ctx, "POST", "/v1/score", request, &answer); err != nil {
		return err
	} else if len(answer.Results) != batchSize {
		return fmt.Errorf("call %d got %d results", call, len(answer.Results))
	}
	for i, row := range answer.Results {
		if row.Reward == nil || (*row.Reward == 1) != (i%groupSize == 1) {
			return fmt.Errorf("item %d of call %d got the wrong reward", i, call)
		}
	}
	return nil
}
