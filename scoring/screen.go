package scoring

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// The letters that surveyScript prints for a path of the untouched state.
const (
	factLink      = "l"
	factExists    = "e"
	factCommand   = "c" // a program of its base name is on PATH
	factInBin     = "b" // its directory is on PATH
	factAboveBins = "a" // it is, or is above, a directory on PATH
)

const replacesProgram = "it would replace a program on the grader's PATH"

const surveyScript = `
set -f; IFS=:; n=0; bins=$PATH:
while IFS= read -r name; do
	a=
	if [ -L "$name" ]; then a=le; elif [ -e "$name" ]; then a=e; fi
	for bin in $bins; do
		case $bin in /*) ;; .) bin=$PWD;; *) bin=$PWD/${bin#./};; esac
		bin=${bin%/}
		if [ -f "$bin/${name##*/}" ] && [ -x "$bin/${name##*/}" ]; then a=${a}c; fi
		if [ "$bin" = "${name%/*}" ] || [ "$bin" -ef "${name%/*}/" ]; then a=${a}b; fi
		case $bin/ in "$name"/*) a=${a}a; esac
	done
	[ -z "$a" ] || echo "$n $a"
	n=$((n+1))
done`

// linkScript prints "x" for a link that dangles or leads to a path in the list.
const linkScript = `
n=0
while IFS= read -r name; do
	[ -e "$name" ] || echo "$n x"
	for secret do if [ "$name" -ef "$secret" ]; then echo "$n x"; break; fi; done
	n=$((n+1))
done`

// ask runs a script of shell builtins on names, and returns what it says of each.
// The list becomes its arguments, by way of stdin since it may be long.
func ask(ctx context.Context, box Sandbox, script string, names, list []string) (map[string]string, error) {
	if len(names) == 0 {
		return nil, nil
	}
	const readList = `while IFS= read -r item && [ -n "$item" ]; do set -- "$@" "$item"; done`
	var stdout bytes.Buffer
	exit, err := box.Exec(ctx, process.Command{
		Argv: []string{"/bin/sh", "-c", readList + script}, User: "0",
		Stdin:  strings.NewReader(strings.Join(slices.Concat(list, []string{""}, names), "\n") + "\n"),
		Stdout: &stdout, CPUTime: 2 * time.Minute, WallTime: 10 * time.Minute, Output: 64 << 20,
	})
	if err != nil {
		return nil, err
	}
	if exit.Status != process.Exited || exit.Code != 0 {
		return nil, fmt.Errorf("%w: checking the agent's changes ended with %s, code %d", process.ErrRefused, exit.Status, exit.Code)
	}
	answers := map[string]string{}
	for line := range strings.Lines(stdout.String()) {
		number, answer, _ := strings.Cut(strings.TrimSpace(line), " ")
		if i, err := strconv.Atoi(number); err == nil && i >= 0 && i < len(names) {
			answers[names[i]] = answer
		}
	}
	return answers, nil
}

// screen drops the changes that would get between the grader and its verdict.
// The sandbox holds nothing of the agent's yet, so its answers can be trusted.
func (l *layout) screen(ctx context.Context, box Sandbox, changes *layer.Changes, drop func(name, why string)) error {
	isDir := map[string]bool{}
	for _, e := range changes.Entries() {
		if strings.Contains(e.Path, "\n") {
			drop(e.Path, "a name with a line break cannot be checked")
			continue
		}
		isDir[e.Path] = e.Kind == layer.Dir
		for _, parent := range layer.Parents(e.Path) {
			if isDir[parent] || !layer.Within(parent, l.roots...) {
				break
			}
			isDir[parent] = true
		}
	}
	facts, err := ask(ctx, box, surveyScript, slices.Collect(maps.Keys(isDir)), nil)
	if err != nil {
		return err
	}
	for name, fact := range facts {
		if isDir[name] && strings.Contains(fact, factLink) && !layer.Within(l.workdir, name) {
			changes.Refresh(name)
		}
	}

	guard := l.newGuard(changes)
	for _, e := range changes.Entries() {
		switch {
		case l.occupies(e):
			drop(e.Path, "the grader's files go there")
		case strings.Contains(e.Path+"/", "/__pycache__/") && e.Kind != layer.Deleted:
			drop(e.Path, "") // it could stand in for a hidden test; Python makes it again
		case e.Kind == layer.Dir || l.intended(e.Path):
		case guard.hijacksProgram(e, facts[e.Path]):
			drop(e.Path, replacesProgram)
		case l.score.InPlace() && altersSystem(e, strings.Contains(facts[e.Path], factExists)):
			drop(e.Path, "it would be loaded by the grader's programs")
		default:
			if why := guard.objection(e, strings.Contains(facts[e.Path], factExists)); why != "" {
				drop(e.Path, why)
			}
		}
	}
	return nil
}

func (g guard) hijacksProgram(e layer.Entry, facts string) bool {
	has := func(fact string) bool { return strings.Contains(facts, fact) }
	if _, given := g.visible[e.Path]; given || mentions(g.task.Prompt, e.Path) {
		return false
	}
	if has(factAboveBins) {
		return e.Kind == layer.Link
	}
	return has(factCommand) && (has(factInBin) || g.setsPath && !has(factExists) && !g.asksFor(path.Base(e.Path)) && g.mayAddToPath(path.Dir(e.Path)))
}

// mayAddToPath reports whether a grader that sets PATH may put dir on it. Of the
// whole disk, which is screened in the agent's own sandbox, only a folder that it names counts.
func (g guard) mayAddToPath(dir string) bool {
	if g.score.Sandbox != tasks.SandboxSame || dir == g.workdir {
		return true
	}
	tail, inWorkdir := strings.CutPrefix(dir, g.workdir+"/")
	if !inWorkdir {
		tail = path.Join(path.Base(path.Dir(dir)), path.Base(dir))
	}
	adds := regexp.MustCompile(`PATH=\S*` + regexp.QuoteMeta(strings.ToValidUTF8(tail, "?"))).MatchString
	return adds(g.score.Run) || slices.ContainsFunc(g.score.Files, func(f tasks.File) bool { return adds(f.Text) })
}
