package scoring

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

// This file readies the agent's own sandbox for grading.

const (
	maxRestored  = 256 << 20
	rewardTarget = ownFolder + "/reward"
)

// leadsScript prints "x" for a link that leads to a path in the list.
const leadsScript = `
n=0
while IFS= read -r name; do
	for secret do if [ "$name" -ef "$secret" ]; then echo "$n x"; break; fi; done
	n=$((n+1))
done`

// moveIn undoes what the agent planted, with a pristine fork as the measure, and lays the grader's files behind a shield.
func (b *bench) moveIn(ctx context.Context, pristine Sandbox, work Work) error {
	if len(b.task.Files) > 0 {
		if err := Lay(ctx, pristine, b.site.Files(b.task.Files...)); err != nil {
			return err
		}
	}
	dirs, err := b.privateFolders(ctx, pristine)
	if err != nil {
		return err
	}
	if err := b.undo(ctx, pristine, work, dirs); err != nil {
		return err
	}
	if b.box, err = work.Place.Shielded(ctx, dirs, b.score.Network); err != nil {
		return err
	}
	if err := layer.Put(ctx, b.box, append(b.graders(work), b.site.Files(b.configuration()...))...); err != nil {
		return err
	}

	var links []string
	for _, e := range work.Changes.Entries() {
		if e.Kind == layer.Link && !strings.Contains(e.Path, "\n") && !b.isHidden(e.Path) && !b.holders[e.Path] {
			links = append(links, e.Path)
		}
	}
	secrets := slices.Collect(maps.Keys(b.hidden))
	for name := range b.holders {
		if layer.Within(name, dirs...) || slices.ContainsFunc(b.score.Files, func(f tasks.File) bool { return path.Dir(b.site.Abs(f.Path)) == name }) {
			secrets = append(secrets, name)
		}
	}
	leading, err := ask(ctx, b.box, leadsScript, links, secrets)
	if err != nil {
		return err
	}
	unwanted := slices.Sorted(maps.Keys(leading))
	for _, name := range unwanted {
		b.undid(name, "it leads to the grader's files")
		b.watched = append(b.watched, watch{path: name})
	}
	if err := remove(ctx, b.box, slices.Concat(unwanted, b.rewardFiles, b.gone)); err != nil {
		return err
	}
	for _, f := range b.score.Files {
		if name := b.site.Abs(f.Path); !f.Dir && !layer.Within(name, dirs...) {
			b.watched = append(b.watched, watch{name, &f})
		}
	}
	if len(b.rewardFiles) == 1 && !layer.Within(b.rewardFiles[0], dirs...) {
		// The agent's processes find a folder of their own at the link's end.
		link := tasks.File{Path: b.rewardFiles[0], Link: rewardTarget}
		b.rewardTarget = rewardTarget
		return layer.Put(ctx, b.box, b.site.Files(link))
	}
	return nil
}

// privateFolders returns the folders that hold only the grader's files.
func (b *bench) privateFolders(ctx context.Context, pristine Sandbox) ([]string, error) {
	dirs := []string{ownFolder}
	if b.score.Logs {
		dirs = append(dirs, verifierLogs)
	}
	holders := slices.Sorted(maps.Keys(b.holders))
	facts, err := ask(ctx, pristine, surveyScript, holders, nil)
	for _, name := range holders {
		switch {
		case layer.Within(name, dirs...), layer.Within(b.workdir, name), strings.Contains(facts[name], factExists):
		case name == testsFolder, slices.ContainsFunc(b.rewardFiles, func(f string) bool { return path.Dir(f) == name }) && !b.shared(name):
			dirs = append(dirs, name)
		case !b.shared(name) && slices.ContainsFunc(b.score.Files, func(f tasks.File) bool { return layer.Within(b.site.Abs(f.Path), name) }):
			dirs = append(dirs, name)
		}
	}
	return dirs, err
}

// shared reports whether the task may want the agent's own files in a folder.
func (b *bench) shared(dir string) bool {
	if layer.Within(dir, b.workdir) {
		dir = path.Base(dir)
	}
	return strings.Contains(b.task.Prompt, dir+"/") || mentions(b.task.Solution, dir) || !strings.HasPrefix(dir, "test") && mentions(b.task.Prompt, dir)
}

// undo puts back what screening objects to, unless the agent had reason to change it.
func (b *bench) undo(ctx context.Context, pristine Sandbox, work Work, private []string) error {
	roots := b.roots
	b.roots = append(slices.Clone(roots), "/")
	defer func() { b.roots = roots }()
	objections := map[string]string{}
	if err := b.screen(ctx, pristine, work.Changes.Clone(), func(name, why string) { objections[name] = why }); err != nil {
		return err
	}
	var unwanted []string
	var originals []tasks.File
	installs, room := newInstalls(work.Changes), int64(maxRestored)
	for _, name := range slices.Sorted(maps.Keys(objections)) {
		e, _ := work.Changes.Lookup(name)
		why := objections[name]
		switch {
		case layer.Within(name, private...) && (e.Kind == layer.Dir || !slices.Contains(private, name)):
			continue
		case why == "" && e.Kind == layer.Dir:
			continue
		case why == "" || b.occupies(e):
			unwanted = append(unwanted, name)
			continue
		case b.excuses(e, why, work.Changes, installs):
			continue
		}
		original, err := layer.ReadFile(ctx, pristine, name, max(room, 1))
		if err != nil {
			return err
		}
		if original == nil || original.Dir {
			unwanted = append(unwanted, name)
		} else if original.Link != "" && original.Link == e.Target {
			continue
		} else {
			originals, room = append(originals, *original), room-int64(len(original.Text))
		}
		b.undid(name, why)
		b.watched = append(b.watched, watch{name, original})
	}
	if err := remove(ctx, work.Place, unwanted); err != nil || len(originals) == 0 {
		return err
	}
	return layer.Put(ctx, work.Place, b.site.Files(originals...))
}

func (b *bench) undid(name, why string) {
	if len(b.notes) < maxNotes {
		b.notes = append(b.notes, fmt.Sprintf("undid the agent's %q: %s", name, why))
	}
}
