// Package testlog reads what test runners report. All of it may be forged or
// garbled, so a test that is reported twice keeps its worse status.
package testlog

import (
	"iter"
	"regexp"
	"slices"
	"strings"
)

// Status is how a test ended. A greater one is worse.
type Status int

// The statuses.
const (
	Passed Status = iota
	ExpectedFailure
	Skipped
	Failed
	Errored
)

const (
	maxTests   = 200_000
	maxMessage = 1000
	maxName    = 4096
)

// Test is one test's outcome.
type Test struct {
	Name    string
	Status  Status
	Message string
	// SkipFollows says that a skip without a name came after the status. Before Python 3.11 that is how
	// a skipped class looks, but so does a test that prints a status and then skips.
	SkipFollows bool
	// aliases are other names that lists of tests use.
	aliases []string
}

// Report is what a runner said.
type Report struct {
	Tests []*Test
	// Closings counts the runner's closing lines. Without one it did not finish.
	Closings int
	// Oddities say how the report contradicts itself, or that tests were left out.
	Oddities []string
	// Terse says that the runner names only failures, so that Tests cannot show a success.
	Terse bool

	byName  map[string]*Test
	byAlias map[string][]*Test
}

func (r *Report) add(name string, status Status, message string, aliases ...string) *Test {
	t := r.byName[name]
	if t == nil {
		if t = (&Test{Name: name, Status: status}); len(r.Tests) >= maxTests || len(name) > maxName {
			r.odd("there are too many tests, or their names are too long")
			return t
		}
		if r.byName == nil {
			r.byName = map[string]*Test{}
		}
		t.Name = strings.Clone(name)
		r.byName[t.Name], r.Tests = t, append(r.Tests, t)
	}
	if status >= t.Status && message != "" {
		t.Message = strings.Clone(message[:min(len(message), maxMessage)])
	}
	t.Status, t.aliases = max(t.Status, status), append(t.aliases, aliases...)
	return t
}

func (r *Report) odd(what string) {
	if !slices.Contains(r.Oddities, what) {
		r.Oddities = append(r.Oddities, what)
	}
}

// Count returns how many tests have a status of at least least.
func (r *Report) Count(least Status) (n int) {
	for _, t := range r.Tests {
		if t.Status >= least {
			n++
		}
	}
	return n
}

// Find returns the worst of the tests that a list would call name, or nil.
func (r *Report) Find(name string) (worst *Test) {
	if r.byAlias == nil {
		r.byAlias = map[string][]*Test{}
		for _, t := range r.Tests {
			for _, alias := range append([]string{t.Name}, t.aliases...) {
				r.byAlias[alias] = append(r.byAlias[alias], t)
			}
		}
	}
	key := dotted(name)
	matches := r.byAlias[name]
	if matches == nil {
		matches = r.byAlias[key]
	}
	if matches == nil && strings.Count(name, "[") > strings.Count(name, "]") {
		// SWE-bench's lists cut names off at a space.
		for alias, tests := range r.byAlias {
			if strings.HasPrefix(alias, key+" ") || strings.HasPrefix(alias, name+" ") {
				matches = append(matches, tests...)
			}
		}
	}
	// A report's names start at pytest's root, which may lie below the workdir.
	for rest := name; matches == nil && strings.Contains(name, "::"); {
		var more bool
		if _, rest, more = strings.Cut(rest, "/"); !more || !strings.Contains(rest, "::") {
			break
		}
		matches = r.byAlias[dotted(rest)]
	}
	for _, t := range matches {
		if worst == nil || t.Status > worst.Status {
			worst = t
		}
	}
	return worst
}

var colour = regexp.MustCompile(`\x1b\[[\d;]*m`)

// lines yields a log's lines without colours or trailing space. Very long ones lose their middle.
func lines(log string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for line := range strings.Lines(log) {
			if len(line) > 2*maxName {
				line = line[:maxName] + line[len(line)-maxName:]
			}
			if strings.Contains(line, "\x1b") {
				line = colour.ReplaceAllString(line, "")
			}
			if !yield(strings.TrimRight(line, " \t\r\n")) {
				return
			}
		}
	}
}
