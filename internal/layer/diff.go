package layer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/bluekeyes/go-gitdiff/gitdiff"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	maxPatched = 64 << 20 // bytes, in all the files that a diff touches
	modeLink   = 0o120000
)

// ErrDiff means that a diff is malformed, empty or does not apply.
var ErrDiff = errors.New("the diff does not apply")

var (
	diffStart = regexp.MustCompile(`\A\s*(diff --git |diff -.*\n--- |--- .*\n\+\+\+ |Index: .*\n===|From [0-9a-f]{40} )`)
	// fileHeader splits the old name and the new one at their first slash.
	fileHeader = regexp.MustCompile(`(?m)^--- ([^/\t\n]+)/([^\t\n]+).*\n\+\+\+ ([^/\t\n]+)/([^\t\n]+)`)
)

// IsDiff reports whether text is a unified diff, rather than a script that holds one.
func IsDiff(text string) bool { return diffStart.MatchString(text) }

// manner is a way of applying a diff. SWE-bench's harness tries them in this order.
type manner int

const (
	// exact is git apply: hunks may have moved, but must match whole.
	exact manner = iota
	// fuzzy is patch(1), which forgives context and skips binary files whose content the diff lacks.
	fuzzy
	// reversed finds that the diff has been applied already.
	reversed
)

// Patch applies a unified diff to the files in source's workdir, on the host.
// It returns the files to lay and the absolute paths to remove, and changes nothing.
func (s Site) Patch(ctx context.Context, source Source, diff string) (written []tasks.File, removed []string, err error) {
	if !strings.HasSuffix(diff, "\n") {
		diff += "\n"
	}
	// Trimming a diff takes its last lines of context if they are blank. patch(1) forgives three.
	diff += "\n\n\n"
	if written, removed, err = s.patch(ctx, source, diff, exact); !errors.Is(err, ErrDiff) {
		return written, removed, err
	}
	if written, removed, err = s.patch(ctx, source, tidied(diff), fuzzy); !errors.Is(err, ErrDiff) {
		return written, removed, err
	}
	if _, _, again := s.patch(ctx, source, diff, reversed); !errors.Is(again, ErrDiff) {
		return nil, nil, again
	}
	return nil, nil, err
}

func (s Site) patch(ctx context.Context, source Source, diff string, how manner) (written []tasks.File, removed []string, err error) {
	files, _, err := gitdiff.Parse(strings.NewReader(diff))
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %v", ErrDiff, err)
	} else if !slices.ContainsFunc(files, changesAnything) {
		return nil, nil, fmt.Errorf("%w: it changes no file", ErrDiff)
	}
	p := patcher{
		site: s, source: source, manner: how, diff: "\n" + diff, trees: treesOf(diff), oldNames: oldNamesOf(diff),
		results: map[string]*tasks.File{}, room: maxPatched, effort: maxComparisons,
	}
	for _, f := range files {
		if err := p.apply(ctx, f); err != nil {
			return nil, nil, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p.results)) {
		if f := p.results[name]; f != nil {
			written = append(written, *f)
		} else {
			removed = append(removed, name)
		}
	}
	return written, removed, nil
}

func changesAnything(f *gitdiff.File) bool {
	return len(f.TextFragments) > 0 || f.IsBinary || f.IsNew || f.IsDelete || f.IsRename || f.IsCopy || f.NewMode != 0
}

// oldNamesOf maps the name after +++ to the one after ---, which the library drops where they differ.
func oldNamesOf(diff string) map[string]string {
	names := map[string]string{}
	for _, m := range fileHeader.FindAllStringSubmatch(diff, -1) {
		names[m[3]+"/"+m[4]] = m[1] + "/" + m[2]
	}
	return names
}

// treesOf returns the names of the folders that were compared, as in `diff -ru old new`.
func treesOf(diff string) map[string]bool {
	if strings.Contains("\n"+diff, "\ndiff --git ") {
		return nil
	}
	trees := map[string]bool{}
	for _, m := range fileHeader.FindAllStringSubmatch(diff, -1) {
		if m[1] != m[3] && m[2] == m[4] {
			trees[m[1]], trees[m[3]] = true, true
		}
	}
	return trees
}

type patcher struct {
	site         Site
	source       Source
	manner       manner
	diff         string
	oldNames     map[string]string
	trees        map[string]bool
	results      map[string]*tasks.File // nil for a file that is removed
	room, effort int
}

func (p *patcher) apply(ctx context.Context, f *gitdiff.File) error {
	from, to := p.locate(f.OldName), p.locate(f.NewName)
	refuse := func(why any) error {
		return fmt.Errorf("%w to %.200q: %v", ErrDiff, max(f.OldName, f.NewName), why)
	}
	if from == "" && !f.IsNew || to == "" && !f.IsDelete {
		return refuse("it is no file of the workdir")
	}
	if p.manner == reversed && (f.IsNew || f.IsDelete || from != to || len(f.TextFragments) == 0) {
		return refuse("it has not been applied")
	}
	file := tasks.File{Mode: 0o644}
	if !f.IsNew {
		old, err := p.read(ctx, from, f.IsCopy)
		if old == nil && err == nil && from == to {
			old, from, err = p.readElsewhere(ctx, f, from)
			to = from
		}
		if errors.Is(err, process.ErrTooLarge) || errors.Is(err, process.ErrRefused) {
			return refuse(err)
		} else if err != nil {
			return err
		} else if old == nil {
			return refuse("there is no such file")
		}
		file = *old
	}
	text, err := p.edit(file.Text+file.Link, f)
	if p.room -= len(text); err == nil && p.room < 0 {
		err = errors.New("the result is too large")
	}
	if err == nil && f.IsDelete && len(f.TextFragments) > 0 && text != "" {
		err = errors.New("the file has lines that the diff does not delete")
	}
	if err != nil {
		return refuse(err)
	}
	if f.IsDelete || f.IsRename {
		p.results[from] = nil
	}
	if f.IsDelete {
		return nil
	}
	link := file.Link != ""
	if f.NewMode != 0 {
		link, file.Mode = f.NewMode&0o170000 == modeLink, uint32(f.NewMode&0o777)
	}
	file.Path, file.Text, file.Link = to, text, ""
	if link {
		if text == "" || len(text) > maxPath || strings.Contains(text, "\x00") {
			return refuse("its link is not valid")
		}
		file.Text, file.Link = "", text
	}
	p.results[to] = &file
	return nil
}

// locate returns a name's absolute path, or "" for one that is not safely within the workdir.
func (p *patcher) locate(name string) string {
	// The library takes the first folder off under git's headers only.
	if tree, rest, ok := strings.Cut(name, "/"); ok && p.trees[tree] {
		name = rest
	} else if ok && (tree == "a" || tree == "b") && !strings.Contains(p.diff, "\ndiff --git a/"+name) && !strings.Contains(p.diff, " b/"+name+"\n") {
		name = rest
	}
	abs, ok := clean(strings.TrimPrefix(p.site.Abs("."), "/") + "/" + name)
	if !ok || path.IsAbs(name) || abs == p.site.Abs(".") || strings.HasPrefix(path.Base(abs), whiteoutPrefix) || strings.Contains(name, "\x00") {
		return ""
	}
	return abs
}

// readElsewhere tries the other names that patch -p1 would for a missing file.
// With none, a diff that only adds lines to nothing creates the file.
func (p *patcher) readElsewhere(ctx context.Context, f *gitdiff.File, missing string) (*tasks.File, string, error) {
	if len(f.TextFragments) == 1 && f.TextFragments[0].OldPosition == 0 && f.TextFragments[0].OldLines == 0 {
		return &tasks.File{Mode: 0o644}, missing, nil
	}
	for _, name := range []string{f.NewName, p.oldNames[f.NewName]} {
		if _, rest, ok := strings.Cut(name, "/"); ok && p.manner == fuzzy && p.locate(rest) != "" {
			if file, err := p.read(ctx, p.locate(rest), false); file != nil || err != nil {
				return file, p.locate(rest), err
			}
		}
	}
	return nil, missing, nil
}

// read returns a file as the diff has left it so far. Git's copies start from the original instead.
func (p *patcher) read(ctx context.Context, name string, original bool) (*tasks.File, error) {
	latest, changed := p.results[name]
	if changed && !original {
		return latest, nil
	}
	f, err := ReadFile(ctx, p.source, name, maxPatched)
	if f == nil || f.Dir {
		f = latest
	}
	return f, err
}

func (p *patcher) edit(old string, f *gitdiff.File) (string, error) {
	if f.IsBinary {
		if f.IsDelete {
			return "", nil
		} else if f.BinaryFragment == nil && p.manner == fuzzy {
			return old, nil
		} else if f.BinaryFragment == nil {
			return "", errors.New("the diff lacks its binary content")
		}
		var patched bytes.Buffer
		err := gitdiff.Apply(&boundedWriter{w: &patched, left: int64(p.room)}, strings.NewReader(old), f)
		return patched.String(), err
	}
	return p.applyHunks(old, f.TextFragments)
}
