package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/agent"
)

// roots are where the agent's work is taken from.
func (l *life) roots(t turn) []string {
	score := t.task.Score
	switch {
	case t.inPlace():
		return []string{"/"}
	case score.Environment != nil:
		return scoring.Carried(l.site, score)
	}
	return l.site.Roots(score.Paths)
}

// take fetches what the turn's grader needs of the agent's files.
func (l *life) take(ctx context.Context, box *fork, t turn, plan agent.Plan) (changes *layer.Changes, err error) {
	for _, hook := range t.task.Score.Collect {
		if err := runHook(ctx, box, hook); err != nil && !errors.As(err, new(*unready)) {
			return nil, err
		}
	}
	score, limits, roots := t.task.Score, t.task.Environment.Limits, l.roots(t)
	// What was laid comes back too, and is not the agent's to pay for.
	limit := cmp.Or(limits.Changes, tasks.DefaultLimits().Changes) + l.site.TarSize(roots, t.task.Files) + l.site.TarSize(roots, plan.Files)
	switch {
	case score.Environment != nil:
		changes, err = layer.Spool(l.tempDir, roots, limit, func(w io.Writer) error { return box.Get(ctx, roots, limit, w) })
		if err == nil {
			dropWhere(changes, func(name string) bool { return excluded(name, roots, score.Exclude) })
		}
	case t.inPlace():
		whole := limit + 2*limits.Disk
		changes, err = layer.Survey(l.tempDir, limit, whole, func(w io.Writer) error { return box.Changes(ctx, roots, whole, w) })
	default:
		changes, err = layer.Spool(l.tempDir, roots, limit, func(w io.Writer) error { return box.Changes(ctx, roots, limit, w) })
	}
	if err == nil && score.Environment == nil {
		err = changes.Subtract(ctx, box, l.site, roots, t.task.Files, plan.Files)
	}
	if err != nil {
		changes.Close()
		return nil, fmt.Errorf("carry its changes: %w", err)
	}
	return changes, nil
}

// restore reads a row's patch, which is as hostile as when it was made.
func (l *life) restore(t turn, patch []byte) (*layer.Changes, error) {
	if len(patch) == 0 {
		return nil, nil
	}
	changes, err := layer.Spool(l.tempDir, l.roots(t), int64(len(patch)), func(w io.Writer) error {
		_, err := w.Write(patch)
		return err
	})
	if scoring.Blame(err) != "" {
		err = &scoring.TaskError{Reason: "the stored patch is damaged: " + err.Error()}
	}
	return changes, err
}

func dropWhere(changes *layer.Changes, unwanted func(name string) bool) {
	for _, e := range changes.Entries() {
		if unwanted(e.Path) {
			changes.Drop(e.Path)
		}
	}
}

// excluded reports whether a pattern matches a path or a folder that holds it: whole, or any end of it.
func excluded(name string, roots, patterns []string) bool {
	for _, pattern := range patterns {
		pattern = path.Clean(pattern)
		for at := name; layer.Within(at, roots...) && at != "/"; at = path.Dir(at) {
			for rest, more := at, true; more; _, rest, more = strings.Cut(rest, "/") {
				if matches, _ := path.Match(pattern, rest); matches {
					return true
				}
			}
		}
	}
	return false
}
