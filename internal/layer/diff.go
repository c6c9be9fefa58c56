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
	maxFuzz    = 2        // lines of context that may differ at each end of a hunk, as in patch(1)
	// maxComparisons bounds the search for hunks that have moved.
	maxComparisons = 200_000_000
	modeLink       = 0o120000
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

// Patch applies a unified diff to the files in source's workdir, on the host.
// It returns the files to lay and the absolute paths to remove, and changes nothing.
func (s Site) Patch(ctx context.Context, source Source, diff string) (written []tasks.File, removed []string, err error) {
	if !strings.HasSuffix(diff, "\n") {
		diff += "\n"
	}
	// Trimming a diff takes its last lines of context if they are blank. patch(1) forgives three.
	diff += "\n\n\n"
	files, _, err := gitdiff.Parse(strings.NewReader(diff))
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %v", ErrDiff, err)
	} else if len(files) == 0 {
		return nil, nil, fmt.Errorf("%w: it changes no file", ErrDiff)
	}
	p := patcher{site: s, source: source, diff: "\n" + diff, trees: treesOf(diff), results: map[string]*tasks.File{}, room: maxPatched, effort: maxComparisons}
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
	diff         string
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
	file := tasks.File{Mode: 0o644}
	if !f.IsNew {
		old, err := p.read(ctx, from, f.IsCopy)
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
		} else if f.BinaryFragment == nil {
			return "", errors.New("the diff lacks its binary content")
		}
		var patched bytes.Buffer
		err := gitdiff.Apply(&boundedWriter{w: &patched, left: int64(p.room)}, strings.NewReader(old), f)
		return patched.String(), err
	}
	// The library wants exact line numbers, which git and patch(1) do not.
	lines := slices.Collect(strings.Lines(old))
	var patched []string
	done, shift := 0, 0
	for i, hunk := range f.TextFragments {
		var before, after []string
		for _, line := range hunk.Lines {
			if line.Old() {
				before = append(before, line.Line)
			}
			if line.New() {
				after = append(after, line.Line)
			}
		}
		stated := int(min(max(hunk.OldPosition, 0), maxPatched)) - min(len(before), 1)
		at, head, tail := -1, 0, 0
		for fuzz := 0; at < 0 && fuzz <= maxFuzz; fuzz++ {
			head, tail = min(fuzz, int(hunk.LeadingContext)), min(fuzz, int(hunk.TrailingContext))
			if fuzz == 0 || head+tail < len(before) {
				at = p.find(lines, before[head:len(before)-tail], done, stated+shift+head)
			}
		}
		if at < 0 {
			return "", fmt.Errorf("hunk %d matches no lines", i+1)
		}
		patched = append(append(patched, lines[done:at]...), after[head:len(after)-tail]...)
		done, shift = at+len(before)-head-tail, at-head-stated
	}
	return joinLines(append(patched, lines[done:]...)), nil
}

// joinLines ends a line that was a file's last and no longer is, so that it does not run into the next.
func joinLines(lines []string) string {
	var text strings.Builder
	for i, line := range lines {
		if text.WriteString(line); i < len(lines)-1 && !strings.HasSuffix(line, "\n") {
			text.WriteByte('\n')
		}
	}
	return text.String()
}

// find returns where wanted is in lines, from first on and nearest to near, or -1.
func (p *patcher) find(lines, wanted []string, first, near int) int {
	last := len(lines) - len(wanted)
	near = max(first, min(near, last))
	for distance := 0; (near+distance <= last || near-distance >= first) && p.effort > 0; distance++ {
		for _, at := range [...]int{near + distance, near - distance} {
			if at < first || at > last {
				continue
			}
			n := 0
			for n < len(wanted) && lines[at+n] == wanted[n] {
				n++
			}
			if p.effort -= n + 1; n == len(wanted) {
				return at
			}
		}
	}
	return -1
}
