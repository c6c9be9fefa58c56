package e2e

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// allHelp returns the help of a command and of all below it, each after a line that names it.
func allHelp(t *testing.T, command ...string) string {
	help := expectExit(t, 0, append(command, "--help")...)
	all := strings.Join(append([]string{"=== rollfarm"}, command...), " ") + "\n" + help + "\n"
	_, below, _ := strings.Cut(help, "Available Commands:\n")
	below, _, _ = strings.Cut(below, "\n\n")
	for line := range strings.Lines(below) {
		if name := strings.Fields(line)[0]; name != "help" && name != "completion" {
			all += allHelp(t, append(slices.Clone(command), name)...)
		}
	}
	return all
}

var flagLine = regexp.MustCompile(`^ +(?:(-\w), )?(--[\w-]+)( \S+)?  .*?(\(default [^)]*\)|\(default: [^ )]+\))?\n`)

// promisesOf lists what a script may rely on: commands, flags, whether they take a value, and the defaults that are not prose.
func promisesOf(help string) (promises []string) {
	command := ""
	for line := range strings.Lines(help) {
		if name, ok := strings.CutPrefix(line, "=== "); ok {
			command = strings.TrimSpace(name)
			promises = append(promises, command)
		} else if m := flagLine.FindStringSubmatch(line); m != nil {
			flag := command + " " + m[2]
			promises = append(promises, flag+map[bool]string{true: " VALUE"}[m[3] != ""])
			for _, more := range []string{m[1], m[4]} {
				if more != "" {
					promises = append(promises, flag+": "+more)
				}
			}
		}
	}
	return promises
}

func brokenPromises(was, is string) []string {
	kept := promisesOf(is)
	return slices.DeleteFunc(promisesOf(was), func(promise string) bool { return slices.Contains(kept, promise) })
}

func TestAReleasesCommandsAndFlagsRemain(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		for _, promise := range brokenPromises(readText(t, release+"/help.txt"), allHelp(t)) {
			t.Errorf("gone or changed: %s", promise)
		}
	})
}

func TestAReleasesRoutesRemain(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		current := string(startFarm(t).wantCall(200, "", "GET", "/openapi.json", ""))
		for _, fault := range apiBreaks(decoded(t, readText(t, release+"/openapi.json")), decoded(t, current)) {
			t.Error(fault)
		}
	})
}

func TestAReleasesJobKeysRemain(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		for _, fault := range inputBreaks(decoded(t, readText(t, release+"/job.schema.json")), decoded(t, expectExit(t, 0, "schema"))) {
			t.Error(fault)
		}
	})
}

func decoded(t *testing.T, text string) (document object) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &document); err != nil {
		t.Fatal(err)
	}
	return document
}

func TestTheChecksTellBreaksFromAdditions(t *testing.T) {
	checks := map[string]func(was, is string) []string{
		"help.txt":        brokenPromises,
		"openapi.json":    func(was, is string) []string { return apiBreaks(decoded(t, was), decoded(t, is)) },
		"job.schema.json": func(was, is string) []string { return inputBreaks(decoded(t, was), decoded(t, is)) },
	}
	for _, c := range []struct {
		file, pattern, with string
		breaks              bool
	}{
		{"help.txt", `=== rollfarm token list`, `=== rollfarm token ls`, true},
		{"help.txt", `--out DIR`, `--output DIR`, true},
		{"help.txt", `--json  `, `--json STYLE  `, true},
		{"help.txt", `\(default 50\)`, `(default 10)`, true},
		{"help.txt", `default: 32GiB`, `default: 8GiB`, true},
		{"help.txt", `Flags:\n`, "Flags:\n      --new   does more\n", false},
		{"help.txt", `--out DIR`, `--out FOLDER`, false},
		{"openapi.json", `"/v1/score"`, `"/v2/score"`, true},
		{"openapi.json", `"name": "cursor"`, `"name": "after"`, true},
		{"openapi.json", `"in": "query",`, `"in": "query", "required": true,`, true},
		{"openapi.json", `"rollouts": \{`, `"total": {`, true},
		{"openapi.json", `"type": "integer"`, `"type": "string"`, true},
		{"openapi.json", `"type": "integer"`, `"title": "n"`, true},
		{"openapi.json", `"items": \{\n +"\$ref"`, `"x": {"$$ref"`, true},
		{"job.schema.json", `"additionalProperties": \{`, `"additionalProperties": false, "x": {`, true},
		{"openapi.json", `"maximum": 1`, `"maximum": -1`, true},
		{"openapi.json", `"paths": \{`, `"paths": {"/v1/new": {"get": {}},`, false},
		{"openapi.json", `"properties": \{`, `"properties": {"new": {"type": "string"},`, false},
		{"job.schema.json", `"disk_rate"`, `"disk_speed"`, true},
		{"job.schema.json", `"gvisor",`, ``, true},
		{"job.schema.json", `"required": \[`, `"required": ["name",`, true},
		{"job.schema.json", `"gvisor",`, `"gvisor", "kata",`, false},
	} {
		was := readText(t, releases+"/0.1.0/"+c.file)
		is := regexp.MustCompile(c.pattern).ReplaceAllString(was, c.with)
		if found := checks[c.file](was, is); is == was || len(found) > 0 != c.breaks {
			t.Errorf("%s with %s for %s: found %v", c.file, c.with, c.pattern, found)
		}
	}
}
