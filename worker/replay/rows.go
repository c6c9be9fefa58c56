package replay

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

// lookahead is how many reports may wait for an earlier, slower one.
const lookahead = 4096

func indexOf(row *tasks.Result) (int64, bool) {
	text, ours := strings.CutPrefix(row.RolloutID, row.JobID+"-")
	index, err := strconv.ParseInt(text, 10, 64)
	return index, ours && err == nil
}

// Selection is some rows of a job.
type Selection struct {
	Count int64
	parts []string
	// tasks and ids are both empty to select every row.
	tasks, ids map[string]bool
}

// Select finds the rows that names stand for, or all if there is none. A name is a rollout's id, or else its index,
// or else a task; "task:NAME" is always a task.
func Select(results datasets.Results, names []string) (*Selection, error) {
	s := &Selection{tasks: map[string]bool{}, ids: map[string]bool{}}
	ids, taskIDs := map[string]string{}, map[string]bool{}
	for _, name := range names {
		ids[name] = ""
	}
	var first tasks.Result
	for row, err := range results.Rewards() { // which refuses a copied part
		if err != nil {
			return nil, err
		}
		if first.RolloutID == "" {
			first = row
		}
		for _, name := range []string{row.RolloutID, strings.TrimPrefix(row.RolloutID, row.JobID+"-")} {
			if _, named := ids[name]; named {
				ids[name] = row.RolloutID
			}
		}
		if len(names) > 0 {
			taskIDs[row.TaskID] = true
		}
	}
	if first.RolloutID == "" {
		return nil, fmt.Errorf("%s has no rows yet", results.Dir)
	} else if _, ok := indexOf(&first); !ok {
		return nil, fmt.Errorf("%s was made by rescore, which runs no agent; replay the folder that it graded", results.Dir)
	}
	for _, name := range names {
		switch task := strings.TrimPrefix(name, "task:"); {
		case ids[name] != "":
			s.ids[ids[name]] = true
		case taskIDs[name]:
			s.tasks[name] = true
		case taskIDs[task]:
			s.tasks[task] = true
		default:
			advice := fmt.Sprintf("name an id such as %s, an index, or a task such as %q", first.RolloutID, first.TaskID)
			if nearest := tasks.Nearest(task, slices.Sorted(maps.Keys(taskIDs))); nearest != "" {
				advice = fmt.Sprintf("did you mean the task %q?", nearest)
			}
			return nil, fmt.Errorf("%s has no rollout or task %q; %s", results.Dir, name, advice)
		}
	}
	return s, s.findParts(results)
}

func (s *Selection) findParts(results datasets.Results) error {
	for _, part := range results.Parts {
		before := s.Count
		for row, err := range datasets.ReadPartRewards(part) {
			if err != nil {
				return err
			} else if s.has(&row) {
				s.Count++
			}
		}
		if s.Count > before {
			s.parts = append(s.parts, part)
		}
	}
	return nil
}

func (s *Selection) has(row *tasks.Result) bool {
	return len(s.ids)+len(s.tasks) == 0 || s.ids[row.RolloutID] || s.tasks[row.TaskID]
}

// Rows yields the rows with their side tables, reading one part at a time. An error ends the sequence.
func (s *Selection) Rows() iter.Seq2[*tasks.Result, error] {
	return func(yield func(*tasks.Result, error) bool) {
		for _, part := range s.parts {
			rows, err := datasets.ReadWholePart(part)
			if err != nil {
				yield(nil, err)
				return
			}
			slices.SortFunc(rows, func(a, b tasks.Result) int {
				return cmp.Or(cmp.Compare(len(a.RolloutID), len(b.RolloutID)), cmp.Compare(a.RolloutID, b.RolloutID))
			})
			for _, row := range rows { // a copy, so that a slow replay does not hold its whole part
				if s.has(&row) && !yield(&row, nil) {
					return
				}
			}
		}
	}
}

// All replays a selection, so many at once, and passes on the reports in the order of the rows.
func (p *Replayer) All(ctx context.Context, selection *Selection, concurrency int, each func(Report) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel(nil)
	slots, pending := make(chan struct{}, concurrency), make(chan chan Report, lookahead)
	var unread error
	running.Go(func() {
		defer close(pending)
		for row, err := range selection.Rows() {
			if unread = err; err != nil || ctx.Err() != nil {
				return
			}
			done := make(chan Report, 1)
			slots <- struct{}{}
			pending <- done
			running.Go(func() {
				done <- p.One(ctx, row, nil)
				<-slots
			})
		}
	})
	for done := range pending {
		if report := <-done; ctx.Err() == nil {
			if err := each(report); err != nil {
				cancel(err)
			}
		}
	}
	return cmp.Or(context.Cause(ctx), unread)
}
