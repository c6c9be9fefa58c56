package scoring

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

const maxNotes = 20

// layout knows whose each path in a grading fork is. Its paths are clean and absolute.
type layout struct {
	task    *tasks.Task
	score   tasks.Score
	site    layer.Site
	workdir string
	roots   []string
	// rewardFiles are in the order in which they are tried.
	rewardFiles []string
	// tools are our own files, laid with the grader's; gone is what the grader's patch deletes.
	tools   []tasks.File
	gone    []string
	visible map[string]tasks.File // the task's files
	hidden  map[string]tasks.File // the grader's, with the reward and completion files
	holders map[string]bool       // the directories above hidden files
}

func newLayout(r Request, score tasks.Score, tools ...tasks.File) *layout {
	l := &layout{
		tools: tools,
		task:  r.Task, score: score, site: r.Site, workdir: r.Site.Abs("."), roots: r.Site.Roots(score.Paths),
		visible: map[string]tasks.File{}, hidden: map[string]tasks.File{completionFile: {}}, holders: map[string]bool{"/": true},
	}
	for _, f := range r.Task.Files {
		l.visible[l.site.Abs(f.Path)] = f
	}
	for _, f := range score.Files {
		l.hidden[l.site.Abs(f.Path)] = f
	}
	for _, f := range tools {
		l.hidden[f.Path] = tasks.File{Dir: f.Dir}
	}
	if score.Logs {
		l.rewardFiles = []string{verifierLogs + "/reward.json", verifierLogs + "/reward.txt"}
	} else if score.RewardFile != "" {
		l.rewardFiles = []string{l.site.Abs(score.RewardFile)}
	}
	for _, name := range l.rewardFiles {
		l.hidden[name] = tasks.File{}
	}
	for name, f := range l.hidden {
		if f.Dir {
			l.holders[name] = true
		}
		for _, parent := range layer.Parents(name) {
			l.holders[parent] = true
		}
	}
	return l
}

// stage fills a clean fork: the task's files, what may be carried of the agent's
// changes, then the grader's files. The notes say what was not carried.
func (l *layout) stage(ctx context.Context, box Sandbox, work Work) (notes []string, err error) {
	graders, unwanted := l.graders(work), slices.Concat(l.rewardFiles, l.gone)
	if work.Changes == nil {
		if err := layer.Put(ctx, box, append([]layer.Part{l.site.Files(l.task.Files...)}, graders...)...); err != nil {
			return nil, err
		}
		return nil, remove(ctx, box, unwanted)
	}
	if len(l.task.Files) > 0 {
		if err := Lay(ctx, box, l.site.Files(l.task.Files...)); err != nil {
			return nil, err
		}
	}

	changes := work.Changes.Clone()
	drop := func(name, why string) {
		changes.Drop(name)
		if why != "" && len(notes) < maxNotes {
			notes = append(notes, fmt.Sprintf("ignored the agent's %q: %s", name, why))
		}
	}
	if err := l.screen(ctx, box, changes, drop); err != nil {
		return nil, err
	}
	links := l.screenLinks(changes, drop)
	parts := append([]layer.Part{changes.Part, l.site.Files(l.configuration()...)}, graders...)
	if err := layer.Put(ctx, box, parts...); err != nil {
		return nil, err
	}

	// The image's own links are unknown on the host, so the fork has the last word.
	answers, err := ask(ctx, box, linkScript, links, slices.Concat(slices.Collect(maps.Keys(l.hidden)), slices.Collect(maps.Keys(l.holders))))
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(answers)) {
		drop(name, "it leads nowhere, or to the grader's files")
		unwanted = append(unwanted, name)
	}
	return notes, remove(ctx, box, unwanted)
}

// graders lays the grader's files. Laying a reward file and taking it away leaves its directory, and no stale reward.
func (l *layout) graders(work Work) []layer.Part {
	files := slices.Concat(l.score.Files, l.tools, []tasks.File{{Path: completionFile, Text: work.Completion}})
	for _, name := range l.rewardFiles {
		files = append(files, tasks.File{Path: name})
	}
	return []layer.Part{l.site.Files(files...)}
}

// remove needs a tar of its own, since a whiteout spares what its own tar wrote.
func remove(ctx context.Context, box Sandbox, names []string) error {
	if len(names) == 0 {
		return nil
	}
	return layer.Put(ctx, box, layer.Remove(names...))
}

// occupies reports whether a change is where a hidden file or its directory will go.
func (l *layout) occupies(e layer.Entry) bool {
	if l.holders[e.Path] || layer.Within(l.workdir, e.Path) {
		return e.Kind == layer.File || e.Kind == layer.Link
	}
	for _, name := range append(layer.Parents(e.Path), e.Path) {
		if f, ok := l.hidden[name]; ok && !f.Dir {
			return true
		}
	}
	return false
}

// stripped returns work that deletes the task's files, or nil if it has none that an agent may mend.
func (l *layout) stripped() *Work {
	var work *Work
	for name, f := range l.visible {
		if !f.Dir && len(l.carried(name)) > 0 {
			if work == nil {
				work = &Work{Changes: &layer.Changes{}}
			}
			work.Changes.Delete(name)
		}
	}
	return work
}
