package testlog

import (
	"regexp"
	"strconv"
	"strings"
)

const ellipsis = " ... "

var (
	unittestStart   = regexp.MustCompile(`(\S+) \(([^\s()]+)\)( \.\.\.(?: |$)|$)`)
	unittestLike    = regexp.MustCompile(`^\S*[Tt]est|\(.*\.[A-Z_]`)
	unittestMethod  = regexp.MustCompile(`^test.*|[\pL\pN_]+$`)
	unittestDetail  = regexp.MustCompile(`^(FAIL|ERROR|UNEXPECTED SUCCESS):? (?:\[[\d.]+s\]: )?(\S+( \([^\s()]*\))?)`)
	unittestClosing = regexp.MustCompile(`^Ran (\d+) tests? in \d`)
	unittestEnd     = regexp.MustCompile(`(?:^|[^A-Z])(FAIL|ERROR)$|(ok|expected failure|unexpected success)$|(skipped) ['"].*$`)
	unittestFixture = regexp.MustCompile(`^(setUp|tearDown)(Class|Module) `)
	unittestStatus  = map[string]Status{
		"ok": Passed, "expected failure": ExpectedFailure, "skipped": Skipped,
		"FAIL": Failed, "unexpected success": Failed, "UNEXPECTED SUCCESS": Failed, "ERROR": Errored,
	}
)

// unittestCase is a test that has started.
type unittestCase struct {
	name, description string
	// ended says that a status was seen, and firm that it had its line to itself, as the runner's does.
	ended, firm, skipFollows bool
	status                   Status
	message                  string
}

// unittestRun is a log up to its closing line.
type unittestRun struct {
	cases   []*unittestCase
	current *unittestCase
	// started maps each test to its docstring.
	started map[string]string
	// head is the test that the line before named, if its docstring is to follow.
	head string
	// details says that the list of failures has begun.
	details bool
}

// Unittest reads the verbose log of unittest's runner, which is also Django's.
func Unittest(log string) *Report {
	r, run := &Report{}, &unittestRun{started: map[string]string{}}
	ran, verbose, failed, previous := 0, false, false, ""
	for line := range lines(log) {
		if match := unittestClosing.FindStringSubmatch(line); match != nil {
			n, _ := strconv.Atoi(match[1])
			for _, c := range run.cases {
				if c.ended {
					t := r.add(c.name, c.status, c.message, c.aliases()...)
					t.SkipFollows = t.SkipFollows || c.skipFollows
				}
			}
			r.Closings, ran, verbose = r.Closings+1, ran+min(n, maxTests), verbose || len(run.started) > 0
			run = &unittestRun{started: map[string]string{}}
		} else if r.Closings > 0 && !run.details && strings.HasPrefix(line, "FAILED (") {
			failed = true
		} else if !run.detail(previous, line) {
			run.progress(previous, line)
		}
		previous = line
	}
	reported := 0
	for _, t := range r.Tests {
		if !unittestFixture.MatchString(t.Name) {
			reported++
		}
	}
	if reported > ran {
		r.odd("the log has more results than tests that ran")
	}
	if failed && r.Count(Failed) == 0 {
		r.odd("the run failed, but no test did")
	}
	r.Terse = ran > 0 && !verbose
	return r
}

// detail reads a line of the list of failures, or reports that the list has not begun.
func (u *unittestRun) detail(previous, line string) bool {
	if match := unittestDetail.FindStringSubmatch(line); match != nil && strings.HasPrefix(previous, "==========") {
		if description, started := u.started[match[2]]; started || match[3] != "" {
			u.current = &unittestCase{name: match[2], description: description, ended: true, status: unittestStatus[match[1]]}
			u.cases, u.details = append(u.cases, u.current), true
			return true
		}
	}
	if u.details && strings.Trim(line, "-= ") != "" && line[0] != ' ' {
		u.current.message = line
	}
	return u.details
}

// progress reads a line from before the details. Several tests may start on one.
func (u *unittestRun) progress(previous, line string) {
	if u.head == "" && strings.HasPrefix(line, "Doctest: ") { // which is named for a function, a module or a file
		parts := strings.Split(previous, ellipsis)
		u.head = parts[len(parts)-1]
	}
	if u.head != "" {
		line = u.describe(line)
	}
	for {
		name, from, to := nextTest(line)
		if name == "" {
			break
		} else if strings.HasSuffix(line[:to], ")") {
			if from == 0 { // and not words in a test's own output
				u.head = name
			}
			return
		}
		u.start(name, "")
		line = line[to:]
	}
	if u.current != nil {
		u.current.hear(line)
	}
}

// describe starts the test at head, if line is its docstring, and returns what follows that.
func (u *unittestRun) describe(line string) string {
	head := u.head
	u.head = ""
	end := strings.Index(line+" ", ellipsis)
	if name, from, _ := nextTest(line); end < 0 || name != "" && from == 0 {
		return line
	}
	rest := min(len(line), end+len(ellipsis))
	if name, _, _ := nextTest(line[rest:]); name == "" {
		end = strings.LastIndex(line+" ", ellipsis) // the docstring may have its own
	}
	u.start(head, strings.TrimSpace(line[:end]))
	return line[min(len(line), end+len(ellipsis)):]
}

func (u *unittestRun) start(name, description string) {
	if u.current = (&unittestCase{name: name, description: description}); len(u.cases) <= 4*maxTests {
		u.cases, u.started[name] = append(u.cases, u.current), description
	}
}

// nextTest finds "method (class)" before an ellipsis or the line's end. It passes over words that only have that shape.
func nextTest(line string) (name string, from, to int) {
	for {
		at := unittestStart.FindStringSubmatchIndex(line[to:])
		if at == nil {
			return "", 0, 0
		}
		method, class := line[to+at[2]:to+at[3]], line[to+at[4]:to+at[5]]
		if !strings.HasPrefix(class, "unittest.loader.") { // which names a module that does not load
			method = unittestMethod.FindString(method)
		}
		name, from, to = method+" ("+class+")", to+at[3]-len(method), to+at[1]
		if method != "" && (unittestLike.MatchString(name) || unittestFixture.MatchString(name)) {
			return name, from, to
		}
	}
}

// hear reads what follows a test's start. The test may print before its status, and its fixtures after it.
func (c *unittestCase) hear(line string) {
	match := unittestEnd.FindStringSubmatch(line)
	if match == nil {
		return
	}
	word := match[1] + match[2] + match[3]
	status, alone := unittestStatus[word], line == word || word == "skipped" && line == match[0]
	switch {
	case c.ended && match[1] != "" && line != "FAIL":
		// Before Python 3.11, a class that cannot be set up prints a bare ERROR. The details name whoever failed.
	case c.firm && status == Skipped:
		c.skipFollows = c.status != Skipped
	case c.firm && c.status == Skipped && status < Skipped:
	default:
		c.ended, c.firm, c.status = true, c.firm || alone, status
	}
}

// aliases covers the spellings before and since Python 3.11, and a docstring's first line, which SWE-bench lists.
func (c *unittestCase) aliases() (names []string) {
	if method, class, ok := strings.Cut(c.name, " ("); ok {
		class = strings.TrimSuffix(strings.TrimSuffix(class, ")"), "."+method)
		names = []string{method + " (" + class + ")", method + " (" + class + "." + method + ")", class + "." + method}
	}
	if c.description != "" {
		names = append(names, c.description)
	}
	return names
}
