package testlog

import (
	"bytes"
	"cmp"
	"encoding/xml"
	"io"
	"path"
	"regexp"
	"strings"
	"unicode"
)

var (
	pytestClosing = regexp.MustCompile(`^[= ]*(no tests ran|\d+ [a-z]+[a-z ,\d]*) in \d+\.\d+ ?s`)
	pytestStopped = regexp.MustCompile(`^!+ .*(Exit|KeyboardInterrupt)`)
	pytestSummary = regexp.MustCompile(`^(PASSED|FAILED|ERROR|XFAIL|XPASS|SKIPPED) ([^\s\[]+(?:\[.*?\])?)(?: - (.*))?$`)
	pytestVerbose = regexp.MustCompile(`^(\S+::.*?) (PASSED|FAILED|ERROR|XFAIL|XPASS|SKIPPED)\b`)
	pytestStatus  = map[string]Status{"PASSED": Passed, "XPASS": Passed, "XFAIL": ExpectedFailure, "SKIPPED": Skipped, "FAILED": Failed, "ERROR": Errored}
)

// Pytest reads the log of pytest -rA or -v.
func Pytest(log string) *Report {
	r := &Report{}
	type result struct{ name, status, message string }
	var pending []result
	stopped, deselected := false, false
	for line := range lines(log) {
		if match := pytestSummary.FindStringSubmatch(line); match != nil {
			pending = append(pending, result{match[2], match[1], match[3]})
		} else if match := pytestVerbose.FindStringSubmatch(line); match != nil {
			pending = append(pending, result{match[1], match[2], ""})
		} else if pytestStopped.MatchString(line) {
			stopped = true
		} else if pytestClosing.MatchString(line) {
			for _, p := range pending {
				r.add(p.name, pytestStatus[p.status], p.message, pytestAliases(dotted(p.name))...)
			}
			r.Closings, pending, deselected = r.Closings+1, nil, deselected || strings.Contains(line, "deselected")
		}
	}
	if stopped {
		r.odd("the tests were stopped early")
	}
	if deselected {
		r.odd("tests were deselected")
	}
	return r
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

type junitNote struct {
	Type    string `xml:"type,attr"`
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

type junitCase struct {
	Class    string      `xml:"classname,attr"`
	Name     string      `xml:"name,attr"`
	Failures []junitNote `xml:"failure"`
	Errors   []junitNote `xml:"error"`
	Skips    []junitNote `xml:"skipped"`
}

// JUnit reads JUnit XML. Each whole file counts as a closing line. With pytest set, tests are named by pytest's ids.
func JUnit(pytest bool, files ...[]byte) *Report {
	r := &Report{}
	for _, data := range files {
		cases, ok := junitCases(data)
		if !ok {
			r.odd("a report is not whole")
			continue
		}
		r.Closings++
		for _, c := range cases {
			if c.Name == "" {
				r.odd("the tests were stopped early")
				continue
			}
			key := strings.TrimPrefix(c.Class+"."+c.Name, ".")
			status, message := c.outcome()
			if pytest {
				r.add(c.pytestID(), status, message, pytestAliases(key)...)
			} else {
				r.add(key, status, message, c.Name, c.Class+"#"+c.Name, c.Class+"::"+c.Name)
			}
		}
	}
	return r
}

func junitCases(data []byte) (cases []junitCase, ok bool) {
	decoder := xml.NewDecoder(bytes.NewReader(bytes.ToValidUTF8(data, []byte("?"))))
	decoder.CharsetReader = func(_ string, input io.Reader) (io.Reader, error) { return input, nil }
	for len(cases) <= maxTests {
		token, err := decoder.Token()
		if err != nil {
			return cases, ok && err == io.EOF
		}
		start, _ := token.(xml.StartElement)
		switch start.Name.Local {
		case "testsuite", "testsuites":
			ok = true
		case "testcase":
			var c junitCase
			if decoder.DecodeElement(&c, &start) != nil {
				return nil, false
			}
			cases = append(cases, c)
		}
	}
	return nil, false
}

func (c junitCase) outcome() (Status, string) {
	switch {
	case len(c.Errors) > 0 && c.Errors[0].Message == "collection failure":
		text := strings.TrimSpace(c.Errors[0].Text)
		return Errored, text[strings.LastIndexByte(text, '\n')+1:]
	case len(c.Errors) > 0:
		return Errored, cmp.Or(c.Errors[0].Message, c.Errors[0].Text)
	case len(c.Failures) > 0:
		return Failed, cmp.Or(c.Failures[0].Message, c.Failures[0].Text)
	case len(c.Skips) == 0:
		return Passed, ""
	case c.Skips[0].Type == "pytest.xfail" || c.Skips[0].Message == "expected test failure":
		return ExpectedFailure, c.Skips[0].Message
	}
	return Skipped, c.Skips[0].Message
}

// pytestID undoes dotted, taking the capitalised parts at the end for classes.
func (c junitCase) pytestID() string {
	if c.Class == "" {
		return c.Name
	}
	parts := strings.Split(c.Class, ".")
	end := len(parts)
	for end > 1 && parts[end-1] != "" && unicode.IsUpper(rune(parts[end-1][0])) {
		end--
	}
	file := strings.Join(parts[:end], "/") + ".py"
	return strings.Join(append(append([]string{file}, parts[end:]...), c.Name), "::")
}
