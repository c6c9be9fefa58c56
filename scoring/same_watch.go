package scoring

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// watch is a path that the agent's processes can reach, and must leave as it is. A nil file is none.
type watch struct {
	path string
	file *tasks.File
}

// tampered names the watched paths that changed while the grader ran.
func (b *bench) tampered(ctx context.Context) (found doubts, err error) {
	if len(b.watched) == 0 {
		return nil, nil
	}
	byName := map[string][]tasks.File{}
	for _, f := range b.score.Files {
		byName[path.Base(f.Path)] = append(byName[path.Base(f.Path)], f)
	}
	for _, w := range b.watched {
		var allowed []tasks.File
		if w.file != nil {
			allowed = append(allowed, *w.file)
		}
		if !b.isHidden(w.path) { // a grader may copy a file of its own there
			allowed = append(allowed, byName[path.Base(w.path)]...)
		}
		// A file that is longer than any that may be there has changed, and is not worth reading.
		const tarOverhead = 64 << 10
		longest := int64(0)
		for _, f := range allowed {
			longest = max(longest, f.Size, int64(len(f.Text)))
		}
		now, err := layer.Fingerprint(ctx, b.box, w.path, longest+tarOverhead)
		if err != nil && !errors.Is(err, process.ErrTooLarge) {
			return nil, err
		}
		matches := func(f tasks.File) bool { return now != nil && now.Link == f.Link && now.Blob == digestOf(f) }
		if unchanged := err == nil && (now == nil && w.file == nil || slices.ContainsFunc(allowed, matches)); !unchanged {
			found = append(found, fmt.Sprintf("%q changed during grading", w.path))
		}
	}
	return found, nil
}

func digestOf(f tasks.File) string {
	if f.Blob != "" {
		return f.Blob
	}
	return blob.Digest([]byte(f.Text))
}
