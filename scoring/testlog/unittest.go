package testlog

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	unittestStart   = regexp.MustCompile(`(\w+) \(([\w.]+)\)( \.\.\.(?: |$)|$)`)
	unittestDetail  = regexp.MustCompile(`^(FAIL|ERROR|UNEXPECTED SUCCESS):? (?:\[[\d.]+s\]: )?(\S+) \(([\w.]+)\)`)
	unittestClosing = regexp.MustCompile(`^Ran (\d+) tests? in \d`)
	unittestEnd     = regexp.MustCompile(`(?:^|[^A-Z])(FAIL|ERROR)$|(ok|expected failure|unexpected success)$|(skipped) ['"].*$`)
	unittestFixture = regexp.MustCompile(`^(setUp|tearDown)(Class|Module) `)
	unittestStatus  = map[string]Status{
		"ok": Passed, "expected failure": ExpectedFailure, "skipped": Skipped,
		"FAIL": Failed, "unexpected success": Failed, "UNEXPECTED SUCCESS": Failed, "ERROR": Errored,
	}
)

// unittestCase is a test that has started. A test may print, so its last word decides.
type unittestCase struct {
	method, class, description string
	running, ended             bool
	status                     Status
	message                    string
}

// Unittest reads the verbose log of unittest's runner, which is also Django's.
func Unittest(log string) *Report {
	r := &Report{}
	var pending []*unittestCase
	var current *unittestCase
	ran, details, failed, previous := 0, false, false, ""
	for line := range lines(log) {
		rule := strings.HasPrefix(previous, "==========")
		previous = line
		if match := unittestClosing.FindStringSubmatch(line); match != nil {
			n, _ := strconv.Atoi(match[1])
			for _, c := range pending {
				if c.ended {
					r.add(c.method+" ("+c.class+")", c.status, c.message, c.aliases()...)
				}
			}
			r.Closings, ran, pending, current, details = r.Closings+1, ran+min(n, maxTests), nil, nil, false
		} else if match := unittestDetail.FindStringSubmatch(line); match != nil && rule {
			current = &unittestCase{method: match[2], class: match[3], ended: true, status: unittestStatus[match[1]]}
			pending, details = append(pending, current), true
		} else if details {
			if strings.Trim(line, "-= ") != "" && line[0] != ' ' {
				current.message = line
			}
		} else if r.Closings > 0 && strings.HasPrefix(line, "FAILED (") {
			failed = true
		} else {
			pending, current = progress(line, pending, current)
		}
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
	return r
}

// progress reads a line from before the details. Several tests may start on one.
func progress(line string, pending []*unittestCase, current *unittestCase) ([]*unittestCase, *unittestCase) {
	if current != nil && !current.running {
		if i := strings.LastIndex(line+" ", " ... "); i >= 0 && !unittestStart.MatchString(line[:min(len(line), i+5)]) {
			current.description, current.running, line = line[:i], true, line[min(len(line), i+5):]
		}
	}
	for {
		at := unittestStart.FindStringSubmatchIndex(line)
		if at == nil || len(pending) > 4*maxTests {
			break
		}
		running := at[7] > at[6]
		if !running && at[0] > 0 {
			break // words in a test's own output
		}
		current = &unittestCase{method: line[at[2]:at[3]], class: line[at[4]:at[5]], running: running}
		pending, line = append(pending, current), line[at[1]:]
	}
	if current == nil || !current.running || line == "" {
		return pending, current
	}
	if match := unittestEnd.FindStringSubmatch(line); match != nil {
		current.ended, current.status = true, unittestStatus[match[1]+match[2]+match[3]]
	}
	return pending, current
}

// aliases covers the spellings before and since Python 3.11, and a docstring's first line, which SWE-bench lists.
func (c *unittestCase) aliases() []string {
	class := strings.TrimSuffix(c.class, "."+c.method)
	names := []string{c.method + " (" + class + ")", c.method + " (" + class + "." + c.method + ")", class + "." + c.method}
	if description := strings.TrimSpace(c.description); description != "" {
		names = append(names, description)
	}
	return names
}
