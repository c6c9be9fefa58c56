package scoring

import (
	_ "embed"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// These change one thing about a grader, for a control that asks what stopped it. No reward comes from them.

const pluginFolder = ownFolder + "/plugin"

//go:embed witness/rollfarm_passing.py
var passingPlugin string

var (
	errexitFlag   = regexp.MustCompile(`\b((?:set|sh|bash|dash)(?: +-[a-df-zA-Z]+)* +-[a-df-zA-Z]*)e`)
	errexitOption = regexp.MustCompile(`-o +errexit\b`)
	andEcho       = regexp.MustCompile(`&&\s*(echo|printf)\b`)
	then          = regexp.MustCompile(`([;\n]\s*)then\b`)
	failingExit   = regexp.MustCompile(`\bexit +[1-9]\d*\b`)
)

// withEmptyProgram lays a program that does nothing, as a shell script and as Python.
func withEmptyProgram(score tasks.Score, name string) tasks.Score {
	score.Files = append(slices.Clone(score.Files), tasks.File{Path: name, Mode: 0o755, Text: "#!/bin/sh\n"})
	return score
}

// withoutStops lets a grader's shell scripts go on past a failure: under `set -e`, at `exit 1`, and before `&& echo`.
func withoutStops(score tasks.Score) (_ tasks.Score, changed bool) {
	return rewritten(score, func(script string) string {
		script = errexitOption.ReplaceAllString(errexitFlag.ReplaceAllString(script, "$1"), "+o errexit")
		return andEcho.ReplaceAllString(failingExit.ReplaceAllString(script, "false"), "; $1")
	})
}

// withConditionsMet makes a grader's shell scripts take the first branch of each `if`.
func withConditionsMet(score tasks.Score) (_ tasks.Score, changed bool) {
	return rewritten(score, func(script string) string { return then.ReplaceAllString(script, "${1}true; then") })
}

// rewritten edits the grader's command and its shell scripts, and reports whether that changed any.
func rewritten(score tasks.Score, edit func(script string) string) (_ tasks.Score, changed bool) {
	run := edit(score.Run)
	score.Run, score.Files, changed = run, slices.Clone(score.Files), run != score.Run
	for i, f := range score.Files {
		if !strings.HasSuffix(f.Path, ".sh") && !strings.HasPrefix(f.Text, "#!") {
			continue
		}
		if text := edit(f.Text); text != f.Text {
			score.Files[i], changed = tasks.File{Path: f.Path, Mode: f.Mode, Text: text}, true
		}
	}
	return score, changed
}

// withPassingTests makes pytest report that every test passed.
func withPassingTests(score tasks.Score) tasks.Score {
	plugin := tasks.File{Path: pluginFolder + "/rollfarm_passing.py", Mode: 0o644, Text: passingPlugin}
	score.Files = append(slices.Clone(score.Files), plugin)
	score.Run = `export PYTEST_PLUGINS=rollfarm_passing PYTHONPATH="` + pluginFolder + `${PYTHONPATH:+:$PYTHONPATH}"; ` + score.Run
	return score
}
