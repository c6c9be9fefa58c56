package orchestrator

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
)

const markFile = "_farm.json"

// ErrOtherResults marks a results store that is not the one that the farm's state goes with.
var ErrOtherResults = errors.New("the results are not this farm's")

// mark is kept both on the bus and beside the results.
type mark struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// First is where the results were when the farm began.
	First string `json:"first"`
}

// pair checks that results is the store that the bus's other servers use, and that this one
// used before. Otherwise each would hold some of a job's parts, and run the rest again.
func pair(ctx context.Context, b *bus.Bus, results store.Store) error {
	marks := bus.NewDurableTable[mark](b, "marks")
	known, _, err := marks.Get(ctx, "results")
	isNew := errors.Is(err, fs.ErrNotExist)
	if isNew {
		data, _ := json.Marshal(mark{Version: 1, ID: rand.Text(), First: results.String()})
		if err = results.Create(ctx, markFile, store.Bytes(data)); errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("prepare %s for results: %w", results, err)
	}
	var found mark
	if data, err := store.ReadAll(ctx, results, markFile); err == nil {
		_ = json.Unmarshal(data, &found)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read from %s: %w", results, err)
	}
	if isNew && found.ID != "" {
		_, err = marks.Swap(ctx, "results", found, 0)
		return err
	}
	if found.ID == "" || found.ID != known.ID {
		return fmt.Errorf("%w: %s lacks its %s. All of its servers need the store that was first at %s; name that with --results, or copy it whole",
			ErrOtherResults, results, markFile, known.First)
	}
	return nil
}
