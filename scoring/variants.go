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
	failingExit   = regexp.MustCompile(`\bexit +[1-9]\d*\b`)
)

// withEmptyProgram lays a program that does nothing, as a shell script and as Python.
func withEmptyProgram(score tasks.Score, name string) tasks.Score {
	score.Files = append(slices.Clone(score.Files), tasks.File{Path: name, Mode: 0o755, Text: "#!/bin/sh\n"})
	return score
}

// withoutErrexit takes `set -e` and `exit 1` out of the grader's shell scripts, and reports whether there was any.
func withoutErrexit(score tasks.Score) (_ tasks.Score, changed bool) {
	relax := func(script string) string {
		relaxed := errexitOption.ReplaceAllString(errexitFlag.ReplaceAllString(script, "$1"), "+o errexit")
		relaxed = failingExit.ReplaceAllString(relaxed, "false")
		changed = changed || relaxed != script
		return relaxed
	}
	score.Run, score.Files = relax(score.Run), slices.Clone(score.Files)
	for i, f := range score.Files {
		if !strings.HasSuffix(f.Path, ".sh") && !strings.HasPrefix(f.Text, "#!") {
			continue
		}
		if relaxed := relax(f.Text); relaxed != f.Text {
			score.Files[i] = tasks.File{Path: f.Path, Mode: f.Mode, Text: relaxed}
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
