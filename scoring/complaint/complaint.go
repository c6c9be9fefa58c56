// Package complaint reads what shells, interpreters and test runners say when they
// cannot go on. Any code can print the same words, so a complaint is only a lead to check.
package complaint

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// Kind is what stopped a command.
type Kind int

// The kinds.
const (
	None Kind = iota
	// NoProgram is a program or script that is missing or cannot be run.
	NoProgram
	// NoModule is a Python module that is missing.
	NoModule
	// NoName is a Python module that lacks a name, such as a function's.
	NoName
	// NoFile is any other file that is missing or cannot be used.
	NoFile
	// TooLong is a program whose arguments or variables the kernel refuses.
	TooLong
	// BadSyntax is code that does not compile.
	BadSyntax
	// BadUsage is pytest refusing its arguments or its configuration.
	BadUsage
	// NoNetwork is a host that cannot be looked up or reached.
	NoNetwork
	// Assertion is an AssertionError that Python did not catch, and Exception is any other.
	Assertion
	Exception
)

// Complaint is the reason that a command gave for stopping.
type Complaint struct {
	Kind Kind
	// Name is the program, module, file or exception that it is about, if any.
	// A program has a slash in it, unless it was looked for on PATH.
	Name string
	// In is the script that was running, would not compile or lacks the name, if known.
	In string
	// Line has its words.
	Line string
}

// maxRead is how much of the output's end is searched.
const maxRead = 64 << 10

// lineForms are tried in order. A group, if there is one, is the Name.
var lineForms = []struct {
	kind    Kind
	pattern *regexp.Regexp
}{
	{NoProgram, notOnPath},
	{NoProgram, regexp.MustCompile(`^(?:\S*/)?(?:ba|da|a)?sh: (?:(?:line )?\d+: )?(\S+): ` + unusable)},
	{NoProgram, regexp.MustCompile(`^\S+: (?:line )?\d+: (?:exec: )?(\S+): ` + unusable)},
	{NoProgram, regexp.MustCompile(`^\S+: (?:\d+: )?(?:\.: )?(?:cannot|[Cc]an't) open '?([^\s:']+\.sh)\b`)},
	{NoProgram, regexp.MustCompile(`^(?:\S*/)?(?:da|a)?sh: 0: (?:cannot|[Cc]an't) open '?([^\s:']+)`)},
	{NoProgram, regexp.MustCompile(`can't open file '([^']+)'`)},
	{TooLong, regexp.MustCompile(`(\S+): Argument list too long$`)},
	{NoModule, regexp.MustCompile(`^\S*python[\d.]*: No module named ([\w.]+)$`)},
	{NoModule, regexp.MustCompile(`^\S*python[\d.]*: Error while .* No module named '([\w.]+)'\)$`)},
	{NoModule, noModule},
	{BadSyntax, regexp.MustCompile("^\\S+: (?:-c: )?(?:line )?\\d+: (?:[Ss]yntax error|unexpected EOF|`.*'$)")},
	{NoNetwork, regexp.MustCompile(`Could not resolve|Temporary failure (?:in name resolution|resolving)|` +
		`unable to resolve host|Name or service not known|Network is unreachable`)},
	{NoFile, regexp.MustCompile(`(?:No such file or directory|Permission denied): '([^']+)'`)},
	{NoFile, regexp.MustCompile(`['‘]?([^\s:'‘’]+)['’]?: (?:No such file|` + unusable + `)`)},
}

const unusable = `(?:No such file or directory|Permission denied|Is a directory|cannot execute|Exec format error|` +
	`\S+: bad interpreter)`

var (
	notOnPath = regexp.MustCompile(`^\S+: (?:(?:line )?\d+: )?(?:\S+: )?(\S+): (?:command )?not found$|` +
		`^(?:\S*/)?(?:env|timeout|nohup): (?:failed to run command )?['‘]([^'’]+)['’]: |` +
		`^(\S+): error while loading shared libraries: `)

	// pytest puts an E before the lines of an exception.
	noModule = regexp.MustCompile(`(?m)^E?\s*ModuleNotFoundError: No module named '([\w.]+)'.*$`)
	noName   = regexp.MustCompile(`(?m)^E?\s*(?:ImportError: cannot import name '\w+' from|AttributeError: module) ` +
		`'([\w.]+)'(?: \((/.*)\))?.*$`)
	badPython = regexp.MustCompile(`(?m)^E?\s*File "([^"<]+)", line \d+\n(?:E? +.*\n){0,3}E?\s*((?:Syntax|Indentation|Tab)Error.*)`)
	frame     = regexp.MustCompile(`(?m)^\s*File "([^"]+)", line \d+|^(\S+\.py):\d+: in `)
	exception = regexp.MustCompile(`^[A-Za-z_][\w.]*(?:Error|Exception)\b`)
	reporter  = regexp.MustCompile(`^(\S+): (?:-c: )?(?:line )?\d+: `)

	testsRan    = regexp.MustCompile(`\b\d+ (?:passed|failed)\b|\.\.\. (?:ok|FAIL)\b`)
	notLoaded   = regexp.MustCompile(`\b\d+ errors? in \d|ImportError while |unittest\.loader\._FailedTest`)
	noTestFile  = regexp.MustCompile(`(?m)^ERROR: file (?:or directory )?not found: ([^\s:]+).*$`)
	pytestUsage = regexp.MustCompile(`(?m)^\S+(?: -m pytest)?: error: .*$|^ERROR: (?:not found: |Missing required plugins|` +
		`Unknown config option|Wrong expression|while parsing the following|\S+\.(?:ini|cfg|toml):).*$`)
	usageLine = regexp.MustCompile(`(?m)^ERROR: `)
)

// Read returns the complaint with which a command's output ends, if any.
func Read(output string, exitCode int) Complaint {
	output = strings.TrimSpace(output[max(0, len(output)-maxRead):])
	lines := strings.Split(output, "\n")
	last := lines[len(lines)-1]
	// With any other status, the command has outlived its earlier complaints.
	if exitCode != 126 && exitCode != 127 {
		lines = lines[len(lines)-1:]
	}
	if c := ofTestRunner(output); c.Kind != None {
		return c
	}
	for _, line := range slices.Backward(lines) {
		if c := ofLine(line); c.Kind != None {
			if c.In == "" && exception.MatchString(line) {
				c.In = lastFrame(output)
			}
			return c
		}
	}
	if m := lastMatch(badPython, output); m != nil && strings.HasSuffix(last, m[2]) {
		return Complaint{Kind: BadSyntax, In: m[1], Line: m[1] + ": " + m[2]}
	}
	if m := noName.FindStringSubmatch(last); m != nil {
		return Complaint{Kind: NoName, Name: m[1], In: cmp.Or(m[2], lastFrame(output)), Line: last}
	}
	if in := lastFrame(output); in != "" && exception.MatchString(last) {
		if strings.HasPrefix(last, "AssertionError") {
			return Complaint{Kind: Assertion, In: in, Line: last}
		}
		return Complaint{Kind: Exception, Name: exception.FindString(last), In: in, Line: last}
	}
	return Complaint{}
}

func ofLine(line string) Complaint {
	for _, form := range lineForms {
		m := form.pattern.FindStringSubmatch(line)
		if m == nil {
			continue
		}
		c := Complaint{Kind: form.kind, Name: strings.Join(m[1:], ""), Line: line}
		if c.Kind == NoProgram && form.pattern != notOnPath && !strings.Contains(c.Name, "/") {
			c.Name = "./" + c.Name
		}
		if script := reporter.FindStringSubmatch(line); script != nil && !shells[script[1]] {
			c.In = script[1]
		}
		return c
	}
	return Complaint{}
}

// shells are the names under which a shell complains of the text that follows -c.
var shells = map[string]bool{"sh": true, "bash": true, "dash": true, "ash": true}

// ofTestRunner finds why a test runner ran no test. Runners print more after saying so.
func ofTestRunner(output string) Complaint {
	if testsRan.MatchString(output) {
		return Complaint{}
	}
	if m := lastMatch(noTestFile, output); m != nil {
		return Complaint{Kind: BadUsage, Name: m[1], Line: m[0]}
	}
	if m := lastMatch(pytestUsage, output); m != nil && usageLine.MatchString(output) {
		return Complaint{Kind: BadUsage, Line: m[0]}
	}
	if !notLoaded.MatchString(output) {
		return Complaint{}
	}
	if m := badPython.FindStringSubmatch(output); m != nil {
		return Complaint{Kind: BadSyntax, In: m[1], Line: m[1] + ": " + m[2]}
	}
	if at := noModule.FindStringSubmatchIndex(output); at != nil {
		line := strings.TrimLeft(output[at[0]:at[1]], "E \n")
		return Complaint{Kind: NoModule, Name: output[at[2]:at[3]], In: lastFrame(output[:at[0]]), Line: line}
	}
	if m := noName.FindStringSubmatch(output); m != nil {
		return Complaint{Kind: NoName, Name: m[1], In: m[2], Line: strings.TrimLeft(m[0], "E \n")}
	}
	return Complaint{}
}

// lastFrame returns the innermost file of the last traceback.
func lastFrame(output string) string {
	for _, m := range slices.Backward(frame.FindAllStringSubmatch(output, -1)) {
		if name := m[1] + m[2]; !strings.HasPrefix(name, "<frozen") {
			return name
		}
	}
	return ""
}

func lastMatch(pattern *regexp.Regexp, text string) []string {
	if all := pattern.FindAllStringSubmatch(text, -1); all != nil {
		return all[len(all)-1]
	}
	return nil
}
