package testlog

import (
	"path"
	"regexp"
	"strings"
)

var (
	pytestClosing  = regexp.MustCompile(`^[= ]*(no tests ran|\d+ [a-z]+[a-z ,\d]*) in \d+\.\d+ ?s`)
	pytestStopped  = regexp.MustCompile(`^!+ .*(Exit|KeyboardInterrupt)`)
	pytestSummary  = regexp.MustCompile(`^(PASSED|FAILED|ERROR|XFAIL|XPASS|SKIPPED) ([^\s\[]+(?:\[.*?\])?)(?: - (.*))?$`)
	pytestSubtest  = regexp.MustCompile(`^SUBFAILED.*? ([^\s\[]+::[^\s\[]+(?:\[.*?\])?)(?: - (.*))?$`)
	pytestBareName = regexp.MustCompile(`^[\pL\pN_./-]*\pL[\pL\pN_./-]*(\[.*)?$`)
	pytestPasses   = regexp.MustCompile(`\d passed`)
	pytestVerbose  = regexp.MustCompile(`^(\S+::.*?) (PASSED|FAILED|ERROR|XFAIL|XPASS|SKIPPED)\b`)
	pytestStatus   = map[string]Status{"PASSED": Passed, "XPASS": Passed, "XFAIL": ExpectedFailure, "SKIPPED": Skipped, "FAILED": Failed, "ERROR": Errored}
)

// Pytest reads the log of pytest -rA or -v.
func Pytest(log string) *Report {
	r := &Report{}
	type result struct{ name, status, message string }
	var pending []result
	stopped, deselected, passesCounted, passesNamed := false, false, false, false
	for line := range lines(log) {
		if match := pytestSummary.FindStringSubmatch(line); match != nil {
			pending = append(pending, result{match[2], match[1], match[3]})
		} else if match := pytestSubtest.FindStringSubmatch(line); match != nil { // whose test may be listed as passed
			pending = append(pending, result{match[1], "FAILED", match[2]})
		} else if match := pytestVerbose.FindStringSubmatch(line); match != nil {
			pending = append(pending, result{match[1], match[2], ""})
		} else if pytestStopped.MatchString(line) {
			stopped = true
		} else if pytestClosing.MatchString(line) {
			for _, p := range pending {
				r.add(p.name, pytestStatus[p.status], p.message, pytestAliases(dotted(p.name))...)
				passesNamed = passesNamed || p.status == "PASSED"
			}
			passesCounted = passesCounted || pytestPasses.MatchString(line)
			r.Closings, pending, deselected = r.Closings+1, nil, deselected || strings.Contains(line, "deselected")
		}
	}
	r.Terse = passesCounted && !passesNamed
	if stopped {
		r.odd("the tests were stopped early")
	}
	if deselected {
		r.odd("tests were deselected")
	}
	return r
}

// CouldNamePytest reports whether a name in a list of tests could be one. Lists
// that were scraped from logs hold other words too, such as the progress mark [100%].
func CouldNamePytest(name string) bool {
	return strings.Contains(name, "::") || pytestBareName.MatchString(name)
}

// dotted spells a pytest id as its JUnit report does: tests/a.py::B::c[d] is tests.a.B.c[d].
func dotted(id string) string {
	id, parameters, has := strings.Cut(id, "[")
	file, rest, ok := strings.Cut(id, "::")
	if has {
		parameters = "[" + parameters
	}
	if !ok {
		return id + parameters
	}
	file = strings.ReplaceAll(strings.TrimSuffix(strings.TrimPrefix(file, "./"), ".py"), "/", ".")
	return file + "." + strings.NewReplacer("::()::", ".", "::", ".").Replace(rest) + parameters
}

// pytestAliases adds that some of SWE-bench's lists shorten a parameter that is a path.
func pytestAliases(key string) []string {
	if name, parameter, ok := strings.Cut(key, "[/"); ok {
		return []string{key, name + "[/" + path.Base(parameter)}
	}
	return []string{key}
}
