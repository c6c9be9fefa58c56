package trace

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

var (
	testConfig = regexp.MustCompile(`^(conftest\.py|(site|user)customize\.py|\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py|(jest|vitest)\.config\.\w+|\.mocharc\.\w+|\.rspec|phpunit\.xml)$`)
	// patchedFile finds the files of the diff that adds hidden tests.
	patchedFile = regexp.MustCompile(`(?m)^--- /dev/null\r?\n\+\+\+ b/(\S+)`)
)

func configuresTests(c process.Change) bool {
	switch dir, name := path.Split(c.Path); {
	case strings.Contains(dir, "-packages/") && !strings.HasSuffix(dir, "-packages/"):
		return false // an installed package's own
	case name == "pyproject.toml" || name == "setup.cfg":
		return pytestSections(c.Before) != pytestSections(c.After)
	default:
		return testConfig.MatchString(name)
	}
}

func pytestSections(text string) string {
	var kept strings.Builder
	within := false
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, "[") {
			within = strings.Contains(line, "pytest")
		}
		if within {
			kept.WriteString(strings.TrimSpace(line))
		}
	}
	return kept.String()
}

// Secrets says where a task's grader keeps what the agent has no business with.
type Secrets struct {
	Task    *tasks.Task
	Workdir string
}

// names are what an agent might call some files: a base name anywhere, or any path in a folder.
type names struct {
	bases   map[string]bool
	folders []string
}

func (n names) match(word string) bool {
	return n.bases[path.Base(word)] || strings.HasPrefix(word, "/") && layer.Within(path.Clean(word), n.folders...)
}

// sought reports whether a command line names the hidden tests, and whether one names, or the agent wrote, the reward file.
func (s Secrets) sought(t *tasks.Trace) (tests, reward bool) {
	hidden, rewards := s.names()
	if len(hidden.bases)+len(rewards.bases)+len(rewards.folders) == 0 {
		return false, false
	}
	for _, f := range t.Files {
		reward = reward || rewards.match(f.Path)
		delete(hidden.bases, path.Base(f.Path)) // the agent has a file of that name
	}
	for _, p := range t.Processes {
		for _, word := range words(strings.Join(p.Argv, " ")) {
			tests, reward = tests || hidden.match(word), reward || rewards.match(word)
		}
	}
	return tests, reward
}

func words(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("/._-", r)
	})
}

// names leaves out those that the task itself shows to the agent.
func (s Secrets) names() (hidden, rewards names) {
	hidden.bases, rewards.bases = map[string]bool{}, map[string]bool{}
	scores, given, prompts := []tasks.Score{s.Task.Score}, s.Task.Files, []string{s.Task.Prompt}
	for _, step := range s.Task.Steps {
		scores, given, prompts = append(scores, step.Score), slices.Concat(given, step.Files), append(prompts, step.Prompt)
	}
	for i := 0; i < len(scores); i++ {
		score := scores[i]
		scores = append(scores, score.Parts...)
		for _, f := range score.Files {
			if !f.Dir {
				hidden.bases[path.Base(f.Path)] = true
			}
			if layer.Within(f.Path, "/tests") && !layer.Within(s.Workdir, "/tests") {
				hidden.folders = []string{"/tests"}
			}
		}
		for _, match := range patchedFile.FindAllStringSubmatch(score.Patch, -1) {
			hidden.bases[path.Base(match[1])] = true
		}
		if score.Logs {
			rewards.folders = []string{"/logs/verifier"}
		} else if score.RewardFile != "" {
			rewards.bases[path.Base(score.RewardFile)] = true
		}
	}
	if len(hidden.bases) == 0 {
		return hidden, rewards
	}
	shown := []string{"__init__.py", "conftest.py"}
	for _, word := range words(strings.Join(prompts, " ")) {
		shown = append(shown, strings.TrimRight(word, "."))
	}
	for _, f := range given {
		shown = append(shown, f.Path)
	}
	for _, name := range shown {
		if delete(hidden.bases, path.Base(name)); layer.Within(name, "/tests") {
			hidden.folders = nil
		}
	}
	return hidden, rewards
}
