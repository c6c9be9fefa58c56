package testlog

import (
	"bytes"
	"cmp"
	"encoding/xml"
	"io"
	"regexp"
	"strings"
	"unicode"
)

var (
	// xmlHeader may name a version or an encoding that the decoder refuses.
	xmlHeader = regexp.MustCompile(`^<\?xml[^>]*>`)
	// notXML are characters that XML forbids. Runners copy them from what tests print, such as colours.
	notXML = regexp.MustCompile(`(?i)[\x00-\x08\x0b\x0c\x0e-\x1f\x{fffe}\x{ffff}]|&#(0*([0-8]|1[124-9]|2\d|3[01])|x0*([0-8bcef]|1[\da-f]|fff[ef]));`)
)

type junitNote struct {
	Type    string `xml:"type,attr"`
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

type junitCase struct {
	Class    string      `xml:"classname,attr"`
	Name     string      `xml:"name,attr"`
	Status   string      `xml:"status,attr"`
	Failures []junitNote `xml:"failure"`
	Errors   []junitNote `xml:"error"`
	Skips    []junitNote `xml:"skipped"`
}

// JUnit reads JUnit XML. Each whole file counts as a closing line. With pytest set, tests are named by pytest's ids.
func JUnit(pytest bool, files ...[]byte) *Report {
	r := &Report{}
	for _, data := range files {
		if data = bytes.TrimLeft(data, "\ufeff \t\r\n"); len(data) > 0 && data[0] != '<' {
			continue // Surefire leaves text beside its reports
		}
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
	data = bytes.ToValidUTF8(data[len(xmlHeader.Find(data)):], []byte("?"))
	decoder := xml.NewDecoder(bytes.NewReader(notXML.ReplaceAllLiteral(data, []byte("?"))))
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
	case len(c.Skips) == 0 && (c.Status == "notrun" || c.Status == "disabled"): // GoogleTest and CTest
		return Skipped, ""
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
