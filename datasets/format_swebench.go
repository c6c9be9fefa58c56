package datasets

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/internal/shell"
	"github.com/rollfarm/rollfarm/tasks"
)

// Where the published images keep the repository's Python.
const (
	condaEnvironment = "/opt/miniconda3/envs/testbed"
	condaPath        = condaEnvironment + "/bin:/opt/miniconda3/bin"
	// activateConda does nothing in other images. Conda's own scripts need bash.
	activateConda = "if [ -d " + condaEnvironment + " ]; then export PATH=" + condaPath + ":$PATH CONDA_PREFIX=" + condaEnvironment +
		" CONDA_DEFAULT_ENV=testbed; fi\n"
)

// hubID spells an instance's id as its published image does.
func hubID(id string) string { return strings.ToLower(strings.ReplaceAll(id, "__", "_1776_")) }

func sweBench(r *record) tasks.Draft {
	draft := tasks.Draft{Task: tasks.Task{
		Prompt: r.optional("problem_statement"), Solution: r.optional("patch"),
		Score: tasks.Score{
			Type: tasks.ScoreSuite, Patch: r.text("test_patch"),
			FailToPass: r.texts("FAIL_TO_PASS"), PassToPass: r.texts("PASS_TO_PASS"),
		},
	}}
	if len(draft.Score.FailToPass)+len(draft.Score.PassToPass) == 0 {
		r.fail("FAIL_TO_PASS", "it names no test, nor does PASS_TO_PASS; list those that the patch must make pass")
	}
	if r.optional("eval_type") == "fail_only" {
		r.fail("eval_type", "fail_only counts a test that never ran as passed, and is not supported; leave such instances out")
	}
	// Hints are comments from before the fix, and often spell it out.
	r.drop("hints_text", "all_hints_text", "FAIL_TO_FAIL", "PASS_TO_FAIL", "image_assets")

	repo, _ := placeholder(r, "", "repo")
	version, _ := placeholder(r, "", "version")
	run, parser := testCommand(repo, version, draft.Score)
	if own := scriptedCommand(r.optional("eval_script")); own != "" {
		run = own
	}
	if named := strings.TrimPrefix(r.optional("log_parser"), "parse_log_"); named == "django" || named == "sympy" {
		parser = named
	}
	draft.Defaults.Score = tasks.Score{Run: activateConda + run, Parser: parser}

	image := r.optional(cmp.Or(r.first("image", "docker_image", "image_name"), "image"))
	draft.Defaults.Environment = tasks.Environment{
		Image:   tasks.Image{Ref: cmp.Or(image, "swebench/sweb.eval.x86_64."+hubID(cmp.Or(r.optional("instance_id"), r.key))+":latest")},
		Workdir: "/testbed",
		Limits:  tasks.Limits{Memory: 4 << 30},
	}
	draft.ImageEnv = func(image tasks.Image) map[string]string {
		if !strings.Contains(image.Ref, "sweb.eval.") {
			return nil
		}
		// Those images activate conda in .bashrc, which an agent's sh does not read.
		return map[string]string{"PATH": condaPath + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	}
	return draft
}

// testCommand runs the test files that the patch touches.
func testCommand(repo, version string, score tasks.Score) (run, parser string) {
	files := patchedPython(score.Patch)
	switch strings.ToLower(repo) {
	case "django/django":
		run = "LANG=C.UTF-8 LC_ALL=C.UTF-8 PYTHONIOENCODING=utf8 python tests/runtests.py --verbosity 2"
		if version != "1.9" {
			run += " --settings=test_sqlite --parallel 1"
		}
		for i, file := range files {
			files[i] = strings.ReplaceAll(strings.TrimSuffix(strings.TrimPrefix(file, "tests/"), ".py"), "/", ".")
		}
		return run + shellWords(files), "django"
	case "sympy/sympy":
		return "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning python bin/test -C --verbose" + shellWords(files), "sympy"
	}
	// pytest stops at a file that it cannot import, such as a test's input, and skips
	// tests in files that the patch leaves alone. So the listed tests' own files are best.
	var listed []string
	for _, test := range slices.Concat(score.FailToPass, score.PassToPass) {
		if file, _, found := strings.Cut(test, "::"); found && path.Ext(file) != "" && !slices.Contains(listed, file) {
			listed = append(listed, file)
		}
	}
	if len(listed) > 0 {
		files = listed
	}
	return `"$(command -v python || command -v python3)" -m pytest -rA` + shellWords(files), "pytest"
}

var patchedFile = regexp.MustCompile(`(?m)^(?:\+\+\+ ("?)b/|rename to ("?))([^\t\r\n]+)`)

// patchedPython returns the Python files that a diff adds or changes.
func patchedPython(diff string) (files []string) {
	for _, m := range patchedFile.FindAllStringSubmatch(diff, -1) {
		file := m[3]
		if m[1]+m[2] != "" {
			file, _ = strconv.Unquote(`"` + file) // what is misquoted is left out
		}
		if path.Ext(file) == ".py" && !slices.Contains(files, file) {
			files = append(files, file)
		}
	}
	return files
}

var plainWord = regexp.MustCompile(`^[\w./-]+$`)

func shellWords(words []string) (line string) {
	for _, word := range words {
		if !plainWord.MatchString(word) {
			word = shell.Quote(word)
		}
		line += " " + word
	}
	return line
}

var (
	scriptedTests  = regexp.MustCompile(`(?s)>>>>> Start Test Output[^\n]*\n(.*)\n[^\n]*>>>>> End Test Output`)
	scriptedExport = regexp.MustCompile(`(?m)^export \w+=.*\n`)
)

// scriptedCommand finds the tests' command, and its variables, in the script that newer datasets carry.
// The rest of that installs from the network and applies the patch, which the scorer does itself.
func scriptedCommand(script string) string {
	m := scriptedTests.FindStringSubmatchIndex(script)
	if m == nil {
		return ""
	}
	return strings.Join(scriptedExport.FindAllString(script[:m[0]], -1), "") + script[m[2]:m[3]]
}
