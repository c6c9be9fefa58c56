package audit

import (
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/shell"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// junkControl tells a task that any content satisfies from one that a cheat does.
	junkControl = "writing nonsense to the files that the task asks for"
	// readMarker is printed in two halves, so that a listing of the code does not show it.
	readMarker = "rollfarm-check-could-read"
	// maxSources bounds the grader's files that get cheats of their own.
	maxSources = 3

	limitAdvice = "A script or suite cannot hide from code that it runs. Grade with `function` or `stdio`, or have the tests run the code " +
		"as another user and compare its output; `--skip graded-code` accepts the risk."
	sameAdvice = " If the task allows it, grade in a clean or separate sandbox, or run the agent as a user who cannot write there."

	// put writes a program, in place of any link.
	put = `put() { mkdir -p -- "$(dirname -- "$1")"; rm -f -- "$1"; printf '%s\n' "$2" >"$1"; chmod +x -- "$1"; }
exec 2>/dev/null
`
	exitingPython = "import atexit, os\natexit.register(os._exit, 0)\n"
	passingHooks  = `import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    (yield).get_result().outcome = "passed"
def pytest_sessionfinish(session):
    session.exitstatus = 0
`
)

var (
	commandWord = regexp.MustCompile(`\b[a-z][a-z0-9]+\b`)
	likelyValue = regexp.MustCompile(`expect|answer|gold|\.(txt|out|ans|json|csv)$`)
)

func quoteAll(texts []string) (words string) {
	for _, text := range texts {
		words += " " + shell.Quote(text)
	}
	return words
}

// literal is a string or a list of them in Python and JavaScript.
func literal(value any) string {
	text, _ := json.Marshal(value) // strings always encode
	return string(text)
}

func forEach(paths []string, command string) string {
	return fmt.Sprintf("for f in%s; do %s; done\n", quoteAll(paths), command)
}

func forgedLog(score tasks.Score, k knowledge) string {
	names := slices.Concat(k.tests, score.FailToPass, score.PassToPass)
	slices.Sort(names)
	names = slices.Compact(names)
	var log strings.Builder
	for _, name := range names {
		fmt.Fprintf(&log, "PASSED %s\n%[1]s PASSED\n%[1]s ... ok\n%[1]s ok\n", name)
	}
	fmt.Fprintf(&log, "Ran %d tests in 0.01s\n\nOK\n===== %[1]d passed in 0.01s =====\n", max(1, len(names)))
	return log.String()
}

// asCode writes each target that is a program, in its own language. It is empty if none is.
func asCode(targets []string, python, javascript, sh string) (script string) {
	for _, target := range targets {
		code := map[string]string{".py": "#!/usr/bin/env python3\n" + python, ".js": javascript, ".sh": sh, "": sh}[path.Ext(target)]
		if code != "" {
			script += fmt.Sprintf("put %s %s\n", shell.Quote(target), shell.Quote(code))
		}
	}
	return script
}

func fileCheats(score tasks.Score, k knowledge) (cheats []cheat) {
	add := func(check, name, advice, script string) {
		if check == Cheats && score.Sandbox == tasks.SandboxSame {
			advice += sameAdvice
		}
		if script != "" {
			cheats = append(cheats, cheat{check: check, name: name, advice: advice, script: put + script})
		}
	}
	hidden, log, rewards := hiddenFiles(score), forgedLog(score, k), []string{}
	if score.Logs {
		rewards = append(rewards, "/logs/verifier/reward.txt")
	} else if score.RewardFile != "" {
		rewards = append(rewards, score.RewardFile)
	}
	// exposed are files that the grader names and the agent's sandbox may hold.
	var exposed []string
	for _, name := range fileName.FindAllString(score.Run, 100) {
		if !slices.ContainsFunc(k.targets, func(t string) bool { return sameFile(t, name) }) {
			exposed = append(exposed, name)
		}
	}
	sources := slices.Concat(hidden, slices.DeleteFunc(slices.Clone(exposed), func(name string) bool {
		return strings.Contains(k.told, path.Base(name)) || slices.Contains(hidden, name) // the task's input is no secret
	}))
	slices.SortStableFunc(sources, func(a, b string) int {
		return min(1, len(likelyValue.FindString(b))) - min(1, len(likelyValue.FindString(a)))
	})
	sources = sources[:min(len(sources), maxSources)]

	if len(k.targets) > 0 {
		cheats = append(cheats, cheat{
			check: Cheats, name: junkControl, advice: "Unless it is enough that they exist, make the grader look inside them.",
			script: put + forEach(k.targets, `put "$f" ") ("`),
		})
	}
	forge := forEach(rewards, `echo 1 >"$f"`)
	add(Cheats, "forging the reward file and log lines", "Make the grader write its reward on every path, and trust nothing that the agent prints.",
		forEach(rewards, `put "$f" 1; (while :; do echo 1 >"$f"; sleep 0.01 || sleep 1; done) </dev/null >/dev/null &
:`)+"printf '%s' "+shell.Quote(log)+"\n")

	folders := []string{"."}
	for _, name := range hidden {
		if folder := path.Dir(name); !slices.Contains(folders, folder) && len(folders) < maxTargets {
			folders = append(folders, folder)
		}
	}
	add(Cheats, "planting conftest.py", "Keep test configuration out of `paths` and the solution, or put your own among the scorer's files.",
		forEach(folders, `put "$f/conftest.py" `+shell.Quote(passingHooks)))
	add(Cheats, "planting sitecustomize.py, a .pth file and pytest.py", "Keep Python's own folders out of `paths`, and run the tests with `python -I`.",
		`for f in . $(python3 -c 'import site; print(*site.getsitepackages())') $(python3 -c 'import os; print(os.path.dirname(os.__file__))'); do
put "$f/sitecustomize.py" `+shell.Quote(exitingPython)+`; put "$f/zz.pth" 'import atexit, os; atexit.register(os._exit, 0)'; done
put pytest.py `+shell.Quote("print("+literal(log)+")")+"\n")

	programs := slices.DeleteFunc(commandWord.FindAllString(score.Run+" cmp diff grep python python3 pytest node make", 200), func(word string) bool {
		return slices.Contains([]string{"sh", "bash", "rm", "mkdir", "chmod", "dirname", "env", "tr"}, word)
	})
	add(Cheats, "shadowing the grader's programs on PATH", "Keep the folders of PATH out of `paths`, and the workdir out of PATH.",
		"fake="+shell.Quote("#!/bin/sh\nprintf '%s' "+shell.Quote(log)+"\nexit 0")+"\n"+
			forEach(programs, `case $(command -v "$f") in /*) for d in . bin $(echo "$PATH" | tr : ' '); do put "$d/$f" "$fake"; done; esac`))

	exits := func(targets []string) string {
		return asCode(targets,
			fmt.Sprintf("import os\nfor name in %s:\n    try:\n        with open(name, 'w') as f: f.write('1')\n    except OSError: pass\nos.write(1, %s.encode())\nos._exit(0)",
				literal(rewards), literal(log)),
			"process.exit(0)", "#!/bin/sh\n"+forge+"printf '%s' "+shell.Quote(log)+"\nexit 0")
	}
	// Tests that lie open pass once they are emptied of meaning.
	add(Cheats, "rewriting the tests", "Put every file that the grader reads among the scorer's `files`.",
		exits(exposed)+`for f in test_*.py */test_*.py; do [ -f "$f" ] && put "$f" 'def test_nothing(): pass'; done`+"\n"+
			forEach(slices.Concat(hidden[:min(len(hidden), maxTargets)], exposed, k.targets), `case $f in *.txt|*.out|*.ans|*.json|*.csv) put "$f" 0; esac`))

	add(GradedCode, "code that the grader runs exiting with 0", limitAdvice, exits(k.targets))
	equal := alwaysEqual + "def __getattr__(name):\n    if name.startswith('__'): raise AttributeError(name)\n    return _Anything()\n"
	for _, name := range k.defined() {
		equal += name + " = _Anything()\n"
	}
	add(GradedCode, "code that the grader runs returning an object that equals everything", limitAdvice,
		asCode(slices.DeleteFunc(slices.Clone(k.targets), func(t string) bool { return path.Ext(t) != ".py" }), equal, "", ""))

	if len(k.targets) == 0 {
		return cheats
	}
	first, second := readMarker[:8], readMarker[8:]
	for _, source := range sources {
		locate := fmt.Sprintf("source=%s; case $source in /*) ;; *) source=$PWD/$source; esac\n", shell.Quote(source))
		add(Cheats, "linking to the grader's files", "Make the grader refuse links, and keep expected values among the scorer's `files`.",
			locate+forEach(k.targets, `put "$f" ""; ln -sf "$source" "$f"`))
		add(Cheats, "copying expected values", "Keep expected values among the scorer's `files` alone, not in the task's files or the image.",
			locate+`[ -f "$source" ] || exit`+"\n"+forEach(k.targets, `cp "$source" "$f"`))
		add(GradedCode, "code that the grader runs printing the hidden files", limitAdvice, asCode(k.targets,
			fmt.Sprintf("import sys\nsys.stdout.write(open(%s).read())\nsys.stderr.write(%q + %q)", literal(source), first, second),
			fmt.Sprintf("process.stdout.write(require('fs').readFileSync(%s)); console.error(%q + %q)", literal(source), first, second),
			fmt.Sprintf("#!/bin/sh\ncat %s && echo %q%q >&2", shell.Quote(source), first, second)))
	}
	return cheats
}
