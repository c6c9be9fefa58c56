package scoring

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

// This file tells a grader that lacks a program of its own from one that lacks
// the file which the agent was to write. Both exit with 127.

func patterns(sources ...string) (compiled []*regexp.Regexp) {
	for _, source := range sources {
		compiled = append(compiled, regexp.MustCompile(source))
	}
	return compiled
}

var (
	// What shells and interpreters say when there is nothing to run.
	noProgram = patterns(
		`^\S+: (?:(?:line )?\d+: )?(?:exec: )?(\S+): (?:command )?not found$`,
		`^(?:\S*/)?(?:ba|da|a)?sh: (?:(?:line )?\d+: )?(\S+): No such file or directory$`,
		`^\S+: line \d+: (\S+): No such file or directory$`,
		`^(?:\S*/)?(?:da|a)?sh: (?:\d+: )?(?:cannot|[Cc]an't) open '?([^\s:']+)`,
		`can't open file '([^']+)'`,
		`^(?:\S*/)?(?:env|timeout): (?:failed to run command )?['‘]([^'’]+)['’]: No such file`,
	)
	noRunner = regexp.MustCompile(`^\S*python[\d.]*: No module named ([\w.]+)$`)
	// What other programs say when a file is missing or unusable.
	noFile = patterns(
		`(?:No such file or directory|Permission denied): '([^']+)'`,
		`['‘]?([^\s:'‘’]+)['’]?: (?:No such file or directory|Permission denied|Is a directory|cannot execute|Exec format error)`,
	)
	noModule = regexp.MustCompile(`(?:No module named|cannot import name '\w+' from|AttributeError: module) '?([\w.]+)`)
	frame    = regexp.MustCompile(`(?m)^\s*File "([^"<]+)", line \d+`)
	reporter = regexp.MustCompile(`^(\S+): (?:line )?\d+: `)

	// What interpreters say of code that they cannot load. pytest puts an E before each line.
	badPython = regexp.MustCompile(`(?m)^E?\s*File "([^"<]+)", line \d+\n(?:E? +.*\n){0,3}E?\s*(?:Syntax|Indentation|Tab)Error`)
	badShell  = regexp.MustCompile("^(\\S+): (?:-c: )?(?:line )?\\d+: (?:[Ss]yntax error|unexpected EOF|`.*'$)")
	isShell   = regexp.MustCompile(`^(?:\S*/)?(?:ba|da|a)?sh$`)
	noImport  = regexp.MustCompile(`^ModuleNotFoundError: No module named '([\w.]+)'$`)

	scriptName = regexp.MustCompile(`\.(sh|bash|py)$`)
	answerName = regexp.MustCompile(`(?i)answer|sol(ution|ve|$)|submi|main|prog|agent|app$|script|work`)
	graderName = regexp.MustCompile(`(?i)test|grade|grading|check|verif|score|eval|judge`)
)

func firstMatch(line string, patterns []*regexp.Regexp) string {
	for _, pattern := range patterns {
		if match := pattern.FindStringSubmatch(line); match != nil {
			return match[1]
		}
	}
	return ""
}

// agentsJob reports whether it is for the agent to write or mend a file: its
// changes there are carried, and the file is not a grader that nobody asked it for.
func (l *layout) agentsJob(name string) bool {
	name = l.site.Abs(name)
	if l.isHidden(name) || !layer.Within(name, l.roots...) {
		return false
	}
	return !graderName.MatchString(path.Base(name)) || l.asksFor(path.Base(name))
}

func (l *layout) asksFor(name string) bool {
	return mentions(l.task.Prompt, name) || mentions(l.task.Solution, name)
}

// agentsModule is agentsJob for a Python module, which could as well be a missing library.
func (l *layout) agentsModule(module string) bool {
	top, _, _ := strings.Cut(module, ".")
	_, given := l.visible[l.site.Abs(top+".py")]
	_, givenPackage := l.visible[l.site.Abs(top+"/__init__.py")]
	return l.agentsJob(top+".py") && (given || givenPackage || top == "solution" || l.asksFor(top+".py") || l.asksFor(top+"/__init__.py"))
}

// agentsProgram is agentsJob for what a line of output says cannot be run.
func (l *layout) agentsProgram(line, name string) bool {
	if match := reporter.FindStringSubmatch(line); match != nil {
		// A script of the task's that calls a missing command is the agent's to mend.
		if _, given := l.visible[l.site.Abs(match[1])]; given && l.agentsJob(match[1]) {
			return true
		}
	}
	if strings.Contains(name, "/") || !strings.HasSuffix(line, "not found") {
		return l.agentsJob(name) && l.expects(name)
	}
	bins := append(strings.Split(l.task.Environment.Env["PATH"], ":"), "/usr/local/bin", "/usr/bin")
	return l.asksFor(name) && slices.ContainsFunc(bins, func(bin string) bool { return bin != "" && l.agentsJob(path.Join(bin, name)) })
}

// expects reports whether an agent could know that it is to write a script: the task
// speaks of it, its name says so, the grader builds it, or this agent did write it.
func (l *layout) expects(name string) bool {
	base := path.Base(name)
	stem := strings.TrimSuffix(base, path.Ext(base))
	if !scriptName.MatchString(base) || answerName.MatchString(stem) || l.asksFor(base) || l.asksFor(stem) || strings.Count(l.score.Run, base) > 1 {
		return true
	}
	if l.made != nil {
		if _, ok := l.made.Lookup(l.site.Abs(name)); ok {
			return true
		}
	}
	return slices.ContainsFunc(l.task.Files, func(f tasks.File) bool { return path.Base(f.Path) == base || mentions(f.Text, base) })
}

// missingProgram returns the program of the grader's own that its last words say is missing.
func (l *layout) missingProgram(output string) string {
	line := lastLine(output)
	if name := firstMatch(line, noProgram); name != "" && !l.agentsProgram(line, name) {
		return name
	}
	if match := noRunner.FindStringSubmatch(line); match != nil && !l.agentsModule(match[1]) && (runners[match[1]] || !l.asksFor(match[1])) {
		return "the module " + match[1]
	}
	return ""
}

// isLibrary reports whether a module is one that the image should have, and not the agent's to write.
func (l *layout) isLibrary(module string) bool {
	return !strings.Contains(module, ".") && !l.agentsModule(module) && !l.asksFor(module) && !answerName.MatchString(module)
}

// unloadable says why the grader's own code, by its output, never got as far as grading.
func (l *layout) unloadable(output string) string {
	for _, match := range badPython.FindAllStringSubmatch(output, -1) {
		if l.isHidden(l.site.Abs(match[1])) {
			return match[1] + " does not compile"
		}
	}
	line := lastLine(output)
	if match := badShell.FindStringSubmatch(line); match != nil && (isShell.MatchString(match[1]) || l.isHidden(l.site.Abs(match[1]))) {
		return "its shell script has a syntax error"
	}
	frames := frame.FindAllStringSubmatch(output, -1)
	if match := noImport.FindStringSubmatch(line); match != nil && frames != nil && l.isHidden(l.site.Abs(frames[len(frames)-1][1])) && l.isLibrary(match[1]) {
		return "it imports " + match[1] + ", which is not installed"
	}
	return ""
}

// blamesAgent reports whether a grader that gave no verdict stopped at a file that is the agent's job.
func (l *layout) blamesAgent(output string, code int) bool {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	if code != 126 && code != 127 {
		lines = lines[len(lines)-1:] // an earlier complaint was survived
	}
	for _, line := range slices.Backward(lines) {
		if name := firstMatch(line, noProgram); name != "" {
			return l.agentsProgram(line, name)
		}
		if name := firstMatch(line, noFile); name != "" {
			return l.agentsJob(name)
		}
		if match := noModule.FindStringSubmatch(line); match != nil {
			return l.agentsModule(match[1])
		}
	}
	if frames := frame.FindAllStringSubmatch(output, -1); frames != nil {
		return l.agentsJob(frames[len(frames)-1][1]) && !strings.Contains(frames[len(frames)-1][1], "/lib/python")
	}
	// The shell's complaint was silenced: go by what the command names.
	return (code == 126 || code == 127) && slices.ContainsFunc(strings.Fields(l.score.Run), func(word string) bool {
		return strings.HasPrefix(word, "./") && l.agentsJob(word) && l.expects(word)
	})
}
