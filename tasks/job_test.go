package tasks_test

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// emptyStore stands for a job whose folder holds nothing else.
type emptyStore struct{}

var errMissing = errors.New("it does not exist; check the path")

func (emptyStore) Files(string, bool) ([]tasks.File, error)    { return nil, errMissing }
func (emptyStore) Image(tasks.LocalImage) (tasks.Image, error) { return tasks.Image{}, errMissing }
func (emptyStore) Formats() []string                           { return []string{"humaneval"} }

func parse(t *testing.T, source string) *tasks.Job {
	t.Helper()
	job, err := tasks.ParseJob("j.yaml", []byte(source), emptyStore{})
	if err != nil {
		t.Fatal(err)
	}
	if err := bySchema(t, source); err != nil {
		t.Errorf("the schema refuses a job that is read: %v", err)
	}
	return job
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

const (
	nop     = "agent: nop\n"
	script  = "score: {type: script, run: 'true'}\n"
	oneTask = "tasks: [{id: a}]\n"
	minimal = nop + script + oneTask
)

const layered = `
version: 1
x-hidden: &hidden {a.txt: task, b.txt: {text: b, mode: 0600}}
environment:
  image: python:3.12-slim
  setup: pip install numpy
  env: {A: job, B: job, N: 010}
  limits: {memory: 2Gi, cpus: 500m}
  network: {allow: ["*.Example.org", "192.0.2.1:80"]}
score: {type: script, run: ./t, files: {a.txt: job, t: "#!/bin/sh"}, cpu_time: 20m, sandbox: clean}
overrides:
  environment: {env: {C: over}, limits: {cpus: 2}}
tasks:
  - &first
    id: 007
    metadata: {n: 1.50, zip: 007, tags: [true, null]}
    environment:
      isolation: microvm
      env: {B: task, C: task}
      limits: {processes: 9, cpus: 4}
      network: {allow: ["a.example.org:443"]}
    score: {files: *hidden}
  - <<: *first
    id: 1.10
    environment:
    score: {type: function, entry_point: f, tests: assert f(), cpu_time: 5}
agent: {command: true, artifacts: out/}
`

func TestLayersMergeKeyByKey(t *testing.T) {
	job := parse(t, layered)
	limits := tasks.DefaultLimits()
	limits.Memory, limits.CPUs, limits.Processes = 2<<30, 2, 9
	equal(t, "first task", job.Tasks[0], tasks.Task{
		ID: "007", Metadata: `{"n":1.50,"tags":[true,null],"zip":"007"}`,
		Environment: tasks.Environment{
			Image: tasks.Image{Ref: "python:3.12-slim"}, Setup: []string{"pip install numpy"},
			Env:       map[string]string{"A": "job", "B": "task", "C": "over", "N": "010"},
			Isolation: tasks.IsolationMicroVM, Limits: limits, Network: tasks.Network{Allow: []string{"a.example.org:443"}},
		},
		Score: tasks.Score{Type: "script", Run: "./t", CPUTime: 20 * time.Minute, WallTime: 20 * time.Minute, Files: []tasks.File{
			{Path: "a.txt", Mode: 0o644, Text: "task"}, {Path: "b.txt", Mode: 0o600, Text: "b"}, {Path: "t", Mode: 0o755, Text: "#!/bin/sh"},
		}},
	})
	second := job.Tasks[1]
	equal(t, "id", second.ID, "1.10")
	equal(t, "merged key", second.Metadata, job.Tasks[0].Metadata)
	equal(t, "variable", second.Environment.Env["B"], "job")
	equal(t, "isolation", second.Environment.Isolation, tasks.IsolationNamespace)
	equal(t, "score", second.Score, tasks.Score{Type: "function", EntryPoint: "f", Tests: "assert f()", CPUTime: 5 * time.Second, WallTime: 50 * time.Second})
	equal(t, "agent", job.Agent, tasks.Agent{Kind: "command", Command: "true", Artifacts: []string{"out"}, WallTime: 30 * time.Minute})
	equal(t, "warnings", job.Warnings(), nil)
}

func TestSpellingsOfQuantities(t *testing.T) {
	for _, s := range []string{"512Mi", "512MB", "512MiB", "512m", "512 mb", "0.5G", "536870912", "524_288k"} {
		job := parse(t, minimal+"environment: {limits: {memory: "+s+"}}")
		equal(t, s, job.Tasks[0].Environment.Limits.Memory, 512<<20)
	}
	for _, s := range []string{"90", "90s", "1.5m", "1m30s", "90 seconds", "'90'", "90000ms", "1.5 min"} {
		equal(t, s, parse(t, script+oneTask+"agent: {command: x, wall_time: "+s+"}").Agent.WallTime, 90*time.Second)
	}
}

func TestTaskMayOnlyNarrowTheNetwork(t *testing.T) {
	for _, c := range []struct {
		job, task string
		ok        bool
	}{
		{"*", "*.a.org:1", true}, {"*.a.org", "*.b.a.org", true}, {"a.org", "A.org.:443", true}, {"[2001:db8::1]", "[2001:DB8::1]:80", true},
		{"*.a.org", "a.org", false}, {"*.a.org", "xa.org", false}, {"a.org:443", "a.org", false}, {"a.org", "*", false}, {"*", "10.0.0.1", false},
	} {
		source := fmt.Sprintf(nop+script+"environment: {network: {allow: [%q]}}\ntasks: [{environment: {network: {allow: [%q]}}}]", c.job, c.task)
		if _, err := tasks.ParseJob("j.yaml", []byte(source), emptyStore{}); (err == nil) != c.ok {
			t.Errorf("%s under %s: %v", c.task, c.job, err)
		}
	}
}

func TestWarnings(t *testing.T) {
	for source, want := range map[string]string{
		minimal + "environment: {isolation: microvm}\noverrides: {environment: {isolation: gvisor}}": "lowers isolation from microvm to gvisor",
		nop + script + "tasks: [{score: {run: other}}]":                                              "j.yaml:2:28: score.run: no task uses",
	} {
		if got := parse(t, source).Warnings(); len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func aliasBomb() string {
	s := "x-0: &a0 [x]\n"
	for i := range 12 {
		s += fmt.Sprintf("x-%d: &a%d [%s]\n", i+1, i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	return s
}

func environment(s string) string { return minimal + "environment: " + s }
func task(s string) string        { return nop + script + "tasks: [" + s + "]" }

// badJobs maps a job file to a pattern for what follows "j.yaml:".
var badJobs = map[string]string{
	"":                                   `1:1: the file is empty`,
	"- a":                                `1:1: expected a mapping`,
	nop:                                  `1:1: the job has no tasks`,
	script + oneTask:                     `1:1: the job has no agent`,
	nop + oneTask:                        `2:9: tasks\[0\]: task "a" has no score.type`,
	minimal + "rollout: 2\nsed: 1":       `4:1: rollout: .*"rollouts"\?\nj.yaml:5:1: sed: .*"seed"\?$`,
	minimal + "limit: 2":                 `4:1: limit: .*write tasks: .from`,
	minimal + "agent: nop":               `4:1: agent: duplicate key, first set on line 1`,
	minimal + "---\n" + minimal:          `4:1: a second YAML document`,
	minimal + "version: 2":               `4:10: version: .*upgrade`,
	minimal + "rollouts: 0":              `4:11: rollouts: .*from 1`,
	minimal + "rollouts: 1.5":            `4:11: rollouts:`,
	minimal + "name: *x":                 `4:7: .*unknown anchor`,
	minimal + "name: a: b":               `4:1: not valid YAML`,
	minimal + "name: [a\nseed: 1":        `4:1: not valid YAML`,
	minimal + "x-a:\n  b: 1\n c: 2":      `6:1: not valid YAML`,
	minimal + "x-a:\n\tb: 1":             `5:1: .*tabs`,
	minimal + "name: caf\xe9":            `4:10: byte 0xe9`,
	minimal + "name: \x1b":               `4:7: control character`,
	minimal + "name: !env X":             `4:7: name: the tag !env`,
	minimal + "x-a: &a [*a]":             `4:10: nested more than`,
	minimal + "x-a: &a {<<: *a}":         `4:14: nested more than`,
	aliasBomb():                          `\d+:\d+: with its aliases`,
	strings.Repeat("[", 20000):           `1:1: not valid YAML`,
	"agent: oracle\n" + script + oneTask: `3:9: tasks\[0\]: .*no solution`,
	"```yaml\n" + minimal + "```":        `1:1: .*Markdown fence`,
	"name:\u00a0a\n" + minimal:           `1:6: .*no-break`,
	"agent: oracel":                      `1:8: agent: .*"oracle"\?`,
	"agent: ./run.sh":                    `1:8: agent: .*\{command: COMMAND\}`,
	"agent: {command: a, samples: b}":    `1:8: agent: .*exactly one`,
	"agent: {samples: b, env: {}}":       `1:21: agent.env: only a command`,
	"agent: {model: {url: x}}":           `1:22: agent.model.url: this is not an http`,
	"agent: {samples: a, image: b}":      `1:21: agent.image: only a command`,
	"agent: {command: a, cpu_time: -1}":  `1:31: agent.cpu_time: .*out of range`,
	"tasks: []":                          `1:8: tasks: there are no tasks`,
	"tasks: {id: a}":                     `1:8: tasks: .*found one task`,
	"tasks: {from: a, format: human}":    `1:26: tasks.format: .*"humaneval"\?`,

	environment("{limits: {memory: 512}}"):            `4:32: environment.limits.memory: .*512MiB`,
	environment("{limits: {memory: 1e99G}}"):          `4:32: .*out of range`,
	environment("{limits: {memroy: 1G}}"):             `4:24: environment.limits.memroy: .*"memory"\?`,
	environment("{limits: {cpus: .nan}}"):             `4:30: environment.limits.cpus`,
	environment("{isolation: microVM}"):               `4:26: .*"microvm"\?`,
	environment("{workdir: src}"):                     `4:24: .*absolute`,
	environment("{setup: [echo a: b]}"):               `4:23: environment.setup\[0\]: .*quotes`,
	environment("{image: ./Dockerfile}"):              `4:22: .*dockerfile: PATH`,
	environment("{image: {debian: sid, dir: x}}"):     `4:22: .*several sources`,
	environment("{image: {dir: x}}"):                  `4:23: environment.image.dir: it does not exist`,
	environment("{image: {packages: [--x]}}"):         `4:34: .*Debian package`,
	environment("{network: {allow: ['http://a.b']}}"): `4:33: .*no scheme`,
	environment("{network: {allow: [1.2.3.999]}}"):    `4:33: .*not a destination`,

	task("{id: 1}, {id: '1'}"):                       `3:23: tasks\[1\].id: duplicate id "1"`,
	task("{score: {type: suit}}"):                    `3:24: .*"suite"`,
	task("{score: {sandbox: sane}}"):                 `3:27: .*"same"`,
	task("{score: {tests: x}}"):                      `3:25: .*script scorer has no tests`,
	task("{score: {type: function, tests: x}}"):      `3:9: .*no score.entry_point`,
	task("{files: {../a: x}}"):                       `3:18: .*climbs out`,
	task("{files: {a/.wh.b: x}}"):                    `3:18: .*\.wh\.`,
	task("{files: {a: x, ./a: y}}"):                  `3:24: .*also names`,
	task("{files: {a: x, a/b: y}}"):                  `3:17: .*not a folder`,
	task("{files: {a: {text: x, mode: 999}}}"):       `3:37: .*file mode`,
	task("{environment: {network: {allow: [a.b]}}}"): `3:33: .*only narrow`,

	task("{environment: {isolation: gvisor}}") + "\nenvironment: {isolation: microvm}": `3:35: .*only raise`,
}

var errorForm = regexp.MustCompile(`^j\.yaml:[1-9]\d*:[1-9]\d*: .+; .+`)

func checkErrorForm(t *testing.T, err error) {
	t.Helper()
	if !errors.As(err, new(*tasks.InputError)) || !errorForm.MatchString(err.Error()) {
		t.Errorf("not a well-formed input error: %q", err)
	}
}

func TestBadJobsAreRefusedWithPlaceAndAdvice(t *testing.T) {
	for source, want := range badJobs {
		_, err := tasks.ParseJob("j.yaml", []byte(source), emptyStore{})
		if err == nil || !regexp.MustCompile(`^j\.yaml:`+want).MatchString(err.Error()) {
			t.Errorf("%.150q:\n got %v\nwant %s", source, err, want)
			continue
		}
		checkErrorForm(t, err)
	}
}

func FuzzParseJob(f *testing.F) {
	f.Add([]byte(layered))
	for source := range badJobs {
		if len(source) < 300 {
			f.Add([]byte(source))
		}
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		job, err := tasks.ParseJob("j.yaml", source, emptyStore{})
		if err != nil {
			checkErrorForm(t, err)
			return
		}
		if job.Agent.Kind == "" || job.Rollouts < 1 || (job.Dataset == nil) == (len(job.Tasks) == 0) {
			t.Errorf("accepted an incomplete job: %+v", job)
		}
		for _, task := range job.Tasks {
			if task.ID == "" || task.Score.Type == "" || task.Score.CPUTime <= 0 || task.Environment.Limits.Memory <= 0 {
				t.Errorf("accepted an incomplete task: %+v", task)
			}
		}
	})
}
