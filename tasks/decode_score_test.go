package tasks_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func TestListPartsTakeTheKeysOfTheirType(t *testing.T) {
	const list = "[{type: answer, extract: '####', weight: 3}, {name: runs, type: stdio, language: C++, cases: {output: 1}, partial: yes}]"
	want := tasks.Score{Type: "list", CPUTime: 20 * time.Second, WallTime: 200 * time.Second, Parts: []tasks.Score{
		{Type: "answer", Name: "answer", Weight: 3, Extract: "hashes", Expected: "7", CPUTime: 10 * time.Second, WallTime: 100 * time.Second},
		{Type: "stdio", Name: "runs", Weight: 1, Language: "cpp", Cases: []tasks.Case{{Output: "1"}}, Partial: true, CPUTime: 10 * time.Second, WallTime: 100 * time.Second},
	}}
	for _, source := range []string{
		"score: " + list + "\ntasks: [{score: {expected: 7}}]",
		"overrides: {score: " + list + "}\ntasks: [{score: {type: answer, expected: 7}}]",
		"score: {type: answer, expected: 7}\ntasks: [{score: " + list + "}]",
	} {
		job := parse(t, "agent: nop\n"+source)
		equal(t, source, job.Tasks[0].Score, want)
		equal(t, "warnings", job.Warnings(), nil)
	}
}

func TestBadScoresAreRefused(t *testing.T) {
	const answer = "{type: answer, expected: 1}"
	for score, want := range map[string]string{
		"[]":                               "no scorers",
		"[{expected: 1}]":                  "no type",
		"[" + answer + ", " + answer + "]": `two parts are named "answer"`,
		"[{type: answer, expected: 1, weight: 0}]":                           "every weight is 0",
		"[{type: answer, expected: 1, weight: -1}]":                          "a number from 0",
		"[{type: answer, expected: 1, run: x}]":                              "has no run",
		"[{type: script, run: x}, {type: suite, sandbox: same}]":             "differ in paths or sandbox",
		"{type: answer, expected: 1, weight: 2}":                             "unknown key",
		"{type: answer, expected: 1, extract: boxd}":                         `"boxed"`,
		"{type: answer, expected: 1, extract: '('}":                          "regular expression",
		"{type: stdio, cases: []}":                                           "no cases",
		"{type: stdio, cases: [{}]}":                                         "case is empty",
		"{type: stdio, cases: {output: 1}, language: cobol}":                 "unknown value",
		"{type: stdio, cases: {output: 1}, compare: exact, tolerance: 1e-3}": "takes no tolerance",
		"{type: stdio, cases: {output: 1}, files: {a: b}}":                   "for a checker",
		"{type: suite, partial: maybe}":                                      "true or false",
		"{type: suite, patch: {}}":                                           "names no file",
	} {
		_, err := tasks.ParseJob("j.yaml", []byte("agent: nop\ntasks: [{id: a}]\nscore: "+score), emptyStore{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", score, err, want)
		}
	}
}
