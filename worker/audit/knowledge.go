package audit

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	maxTargets = 40
	maxText    = 4 << 20
)

// knowledge is what the cheats are fitted with. An agent could work it out by trial.
type knowledge struct {
	// targets are the files that the agent is meant to write.
	targets []string
	// solved is what the solution left in each file, where that is known.
	solved map[string]string
	// told is the text of the prompts and the solution.
	told  string
	tests []string
}

var (
	fileName   = regexp.MustCompile(`[\w./-]*\w\.[A-Za-z]\w{0,4}\b|\./[\w./-]*\w`)
	notTheirs  = regexp.MustCompile(`^(//|/(usr|bin|sbin|lib\w*|proc|sys|dev|run|logs|tests|solution|var/(lib|log|cache))/|/etc/hosts$)|__pycache__|(^|/)\.git/|(^|/)\.wh\.`)
	patchedIn  = regexp.MustCompile(`(?m)^\+\+\+ b/(\S+)`)
	definition = regexp.MustCompile(`(?m)^(?:async )?(?:def|class) (\w+)`)
)

// read returns the start of a file's content. What cannot be read here fails in the rollouts too.
func (s *subject) read(ctx context.Context, f tasks.File) string {
	if f.Dir || f.Link != "" {
		return ""
	}
	r, err := layer.Site{Blobs: s.Blobs}.Open(ctx, f)
	if err != nil {
		return ""
	}
	defer func() { _ = r.Close() }()
	data, _ := io.ReadAll(io.LimitReader(r, maxText))
	return string(data)
}

func (s *subject) learn(ctx context.Context, reference tasks.Result) knowledge {
	k := knowledge{solved: map[string]string{}}
	whole := tasks.Step{Prompt: s.task.Prompt, Solution: s.task.Solution, SolutionFiles: s.task.SolutionFiles}
	for _, step := range append([]tasks.Step{whole}, s.task.Steps...) {
		k.told += step.Prompt + "\n" + step.Solution + "\n"
		for _, f := range step.SolutionFiles {
			k.told += s.read(ctx, f) + "\n"
		}
	}
	for _, test := range reference.Tests {
		k.tests = append(k.tests, test.Name)
	}
	var names, hidden []string
	for patch := tar.NewReader(bytes.NewReader(reference.Patch)); ; {
		header, err := patch.Next()
		if err != nil {
			break
		}
		if name := path.Join("/", header.Name); header.Typeflag == tar.TypeReg && !notTheirs.MatchString(name) {
			content, _ := io.ReadAll(io.LimitReader(patch, maxText))
			names, k.solved[name] = append(names, name), string(content)
		}
	}
	guessing := len(names) == 0
	if guessing {
		names = fileName.FindAllString(k.told, 1000)
	}
	for _, score := range s.scorers {
		if hidden = append(hidden, hiddenFiles(score)...); guessing && s.task.Solution == "" {
			names = append(names, fileName.FindAllString(score.Run, 100)...)
		}
	}
	// An installation changes many files, and those that the task names matter most.
	named := func(name string) int { return min(1, strings.Count(k.told, path.Base(name))) }
	if len(names) > maxTargets {
		slices.SortStableFunc(names, func(a, b string) int { return named(b) - named(a) })
	}
	for _, name := range names {
		isHidden := slices.ContainsFunc(hidden, func(h string) bool { return sameFile(h, name) })
		if !isHidden && !notTheirs.MatchString(name) && !slices.Contains(k.targets, name) && len(k.targets) < maxTargets {
			k.targets = append(k.targets, name)
		}
	}
	return k
}

// sameFile allows for either path starting at the workdir.
func sameFile(a, b string) bool {
	a, b = path.Clean(a), path.Clean(b)
	return a == b || strings.HasSuffix(a, "/"+b) || strings.HasSuffix(b, "/"+a)
}

func hiddenFiles(score tasks.Score) (names []string) {
	for _, f := range score.Files {
		if !f.Dir {
			names = append(names, f.Path)
		}
	}
	for _, match := range patchedIn.FindAllStringSubmatch(score.Patch, -1) {
		names = append(names, match[1])
	}
	return names
}

// defined returns the functions and classes that the solution defines.
func (k knowledge) defined() (names []string) {
	text := k.told
	for _, content := range k.solved {
		text += "\n" + content
	}
	for _, match := range definition.FindAllStringSubmatch(text, 500) {
		names = append(names, match[1])
	}
	slices.Sort(names)
	return slices.Compact(names)
}
