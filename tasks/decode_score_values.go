package tasks

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

func choiceOf(choices ...string) func(value) string {
	return func(v value) string { return v.oneOf(choices) }
}

func gradingSandbox(v value) string {
	if v.oneOf([]string{SandboxClean, SandboxSame}) == SandboxSame {
		return SandboxSame
	}
	return ""
}

func yesOrNo(v value) bool {
	word := strings.ToLower(v.node.Value)
	yes := slices.Contains([]string{"true", "yes", "on"}, word)
	if !yes && !slices.Contains([]string{"false", "no", "off"}, word) {
		v.fail("%s is not allowed here; write true or false", v.found())
	}
	return yes
}

func nonNegative(v value) float64 {
	n, unit, ok := v.quantity()
	if !ok || unit != "" || n < 0 || n > 1e15 {
		v.fail("%s is not allowed here; write a number from 0 to 1e15, like 2 or 1e-6", v.found())
		return 0
	}
	return n
}

var languageAliases = map[string]string{
	"py": "python", "python3": "python", "c++": "cpp", "golang": "go",
	"js": "javascript", "node": "javascript", "sh": "shell", "bash": "shell",
}

func language(v value) string {
	names := []string{"python", "c", "cpp", "go", "rust", "java", "javascript", "shell"}
	name := strings.ToLower(v.node.Value)
	if name = cmp.Or(languageAliases[name], name); slices.Contains(names, name) {
		return name
	}
	return v.oneOfUsual(names)
}

func cases(v value) (all []Case) {
	for _, item := range v.items() {
		var c Case
		faults := v.d.faults
		if set := item.object(keys{"input": into(&c.Input, textOrFile), "output": into(&c.Output, textOrFile)}); len(set) == 0 && v.d.faults == faults {
			item.fail("the case is empty; write {input: TEXT, output: TEXT}")
		}
		all = append(all, c)
	}
	if len(all) == 0 {
		v.fail("there are no cases, so any program would pass; add at least one")
	}
	return all
}

// maxPattern bounds a regular expression, which may take thousands of times its size once compiled.
const maxPattern = 4096

// extraction reads the name of a method, or else a regular expression.
func extraction(v value) string {
	s, names := argument(v), []string{"auto", "hashes", "boxed", "last_number"}
	switch s {
	case "####":
		return "hashes"
	case `\boxed`, `\boxed{}`:
		return "boxed"
	case "last number", "last-number":
		return "last_number"
	}
	// A plain word would be a pattern that can only find itself.
	if s != "" && regexp.QuoteMeta(s) == s {
		return v.oneOf(names)
	}
	if len(s) > maxPattern {
		v.fail("the pattern is longer than %d bytes; shorten it", maxPattern)
	} else if _, err := regexp.Compile(s); err != nil {
		v.fail("%v; write a regular expression (RE2), or one of %s", err, strings.Join(names, ", "))
	}
	return s
}

// textStore is a Store that can also hand over what a file holds.
type textStore interface {
	Text(path string) (string, error)
}

func textOrFile(v value) (content string) {
	if !v.isMapping() {
		return text(v)
	}
	faults := v.d.faults
	set := v.object(keys{"from": func(v value) {
		var err error
		if store, ok := v.d.store.(textStore); !ok {
			v.fail("no file can be read here; write the text itself")
		} else if content, err = store.Text(argument(v)); err != nil {
			v.fail("%v", err)
		}
	}})
	if len(set) == 0 && v.d.faults == faults {
		v.fail("it names no file; write the text itself, or {from: PATH}")
	}
	return content
}
