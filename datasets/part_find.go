package datasets

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/tasks"
)

// Find returns the rows of those rollouts that the part has, in its own order.
func (p Part) Find(ids []string) (found []tasks.Result, err error) {
	err = findRows(p.file, ids, func(r *row) { found = append(found, r.result()) })
	return found, err
}

func (t sideTable[Row]) AttachFew(file Part, results []tasks.Result) error {
	ids := make([]string, len(results))
	for i := range results {
		ids[i] = results[i].RolloutID
	}
	return findRows(file.file, ids, func(r *Row) {
		if i := slices.Index(ids, t.rolloutID(r)); i >= 0 {
			t.attach(r, &results[i])
		}
	})
}

type idRow struct {
	RolloutID string `parquet:"rollout_id"`
}

// findRows reads the column of ids, and then whole rows only from the first that is wanted to the last.
func findRows[Row any](file *parquet.File, ids []string, visit func(*Row)) error {
	var places []int64
	var place int64
	err := readPartRows(file, 512, func(r *idRow) bool {
		if slices.Contains(ids, r.RolloutID) {
			places = append(places, place)
		}
		place++
		return len(places) < len(ids)
	})
	if err != nil || len(places) == 0 {
		return err
	}
	return guard(func() error {
		reader := parquet.NewGenericReader[Row](file)
		defer func() { _ = reader.Close() }()
		if err := reader.SeekToRow(places[0]); err != nil {
			return err
		}
		for place := places[0]; len(places) > 0; place++ {
			rows := make([]Row, 1)
			if n, err := reader.Read(rows); n == 0 || err != nil && !errors.Is(err, io.EOF) {
				return fmt.Errorf("read row %d: %w", place, err)
			}
			if place == places[0] {
				visit(&rows[0])
				places = places[1:]
			}
		}
		return nil
	})
}
