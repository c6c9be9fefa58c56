package browse

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
)

// Bounds limit an Excerpt.
type Bounds struct {
	// Cells is the most rollouts in the grid, and Details the most that can be opened.
	Cells, Details int
	// DetailBytes bounds the JSON of all details, and ColumnBytes each column of one.
	DetailBytes, ColumnBytes int
}

// Excerpt is as much of a job as a file should hold. Its Overview covers every row.
type Excerpt struct {
	Overview Overview                   `json:"overview"`
	Tasks    []GridRow                  `json:"tasks"`
	Cells    int                        `json:"cells"`
	Details  map[string]json.RawMessage `json:"details"`
}

// detailBatch bounds the whole rows that are in memory at once.
const detailBatch = 64

// Excerpt takes flagged, unscored, failed and passed rollouts in turn, so that the rare ones get in.
func (x *Index) Excerpt(ctx context.Context, bounds Bounds) (Excerpt, error) {
	chosen := x.choose(bounds.Cells)
	e := Excerpt{Overview: x.Overview(), Tasks: []GridRow{}, Cells: len(chosen), Details: map[string]json.RawMessage{}}
	byTask := map[uint32][]*cell{}
	for _, c := range chosen {
		byTask[c.task] = append(byTask[c.task], c)
	}
	x.arrange()
	for _, task := range x.order {
		if cells := byTask[task]; cells != nil {
			slices.SortFunc(cells, bySample)
			e.Tasks = append(e.Tasks, x.row(task, cells))
		}
	}

	// Each round reads a part once for all that it holds. Small first rounds keep the turns fair when rows are large.
	chosen, room := chosen[:min(len(chosen), bounds.Details)], bounds.DetailBytes
	for size := detailBatch; len(chosen) > 0 && room > 0; size *= 2 {
		round := chosen[:min(size, len(chosen))]
		chosen = chosen[len(round):]
		byPart := x.byPart(round)
		for _, name := range slices.Sorted(maps.Keys(byPart)) {
			for ids := range slices.Chunk(byPart[name], detailBatch) {
				if room <= 0 || ctx.Err() != nil {
					return e, ctx.Err()
				}
				details, err := readDetails(ctx, x.results, name, ids, bounds.ColumnBytes)
				if err != nil {
					return e, err
				}
				for _, detail := range details {
					text, err := json.Marshal(detail)
					if err != nil {
						return e, err
					}
					if id, _ := detail.Row["rollout_id"].(string); len(text) <= room {
						e.Details[id] = text
					}
					room -= len(text)
				}
			}
		}
	}
	return e, nil
}

func (x *Index) choose(most int) (chosen []*cell) {
	var classes [4]least
	for i := range classes {
		classes[i] = least{room: most, before: func(a, b *cell) int { return cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(a.kind, b.kind)) }}
	}
	for c := range x.cells {
		k := x.kinds.values[c.kind]
		classes[slices.Index([]bool{k.flags != "", !c.scored(), !k.passed, true}, true)].offer(c)
	}
	for i := range classes {
		classes[i].sorted()
	}
	for turn := range most {
		for _, class := range classes {
			if turn < len(class.kept) && len(chosen) < most {
				chosen = append(chosen, class.kept[turn])
			}
		}
	}
	return chosen
}

// byPart gives the ids of cells, in the order of their parts' rows.
func (x *Index) byPart(cells []*cell) map[string][]string {
	wanted, ids := map[*cell]bool{}, map[string][]string{}
	for _, c := range cells {
		wanted[c] = true
	}
	for name, p := range x.parts {
		for i := range p.cells {
			if wanted[&p.cells[i]] {
				ids[name] = append(ids[name], x.id(&p.cells[i]))
			}
		}
	}
	return ids
}
