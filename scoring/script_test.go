package scoring

import (
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestParseReward(t *testing.T) {
	for text, want := range map[string]float64{"1\n": 1, "\uFEFF 0.25\r\n": 0.25, "-1e0": -1, `{"a": 0.5}`: 0.5, `{"a": 1, "reward": 0}`: 0} {
		got, metrics, err := parseReward([]byte(text))
		if err != nil || got != want || len(metrics) != strings.Count(text, ":") {
			t.Errorf("%q gives %v, %v, %v; want %v", text, got, metrics, err, want)
		}
	}
	for _, text := range []string{"", "nan", "inf", "1e999", "1 1", "yes", "{}", `{"a": 1, "b": 1}`, `{"reward": null}`, `{"reward": "1"}`, `{"reward": 1e999}`, "[1]"} {
		if got, _, err := parseReward([]byte(text)); err == nil {
			t.Errorf("%q gives %v, want an error", text, got)
		}
	}
}

func TestWhoseFileIsMissing(t *testing.T) {
	task := &tasks.Task{Prompt: "Write checksum.sh and lib.py.", Files: []tasks.File{{Path: "broken.sh"}, {Path: "stub.py"}}}
	l := newLayout(Request{Task: task, Site: layer.Site{Workdir: "/w"}}, tasks.Score{Files: []tasks.File{{Path: "run.py"}}})
	for output, agents := range map[string]bool{
		"sh: 1: ./answer.sh: not found":                                                    true,
		"sh: 1: ./checksum.sh: Permission denied":                                          true,
		"bash: answer.sh: No such file or directory":                                       true,
		"sh: 0: cannot open answer.sh: No such file":                                       true,
		"timeout: failed to run command ‘./a.out’: No such file or directory":              true,
		"python3: can't open file '/w/solution.py': [Errno 2] No such file":                true,
		"./broken.sh: line 2: ehco: command not found":                                     true,
		"ModuleNotFoundError: No module named 'lib'":                                       true,
		"FileNotFoundError: [Errno 2] No such file or directory: 'out.txt'":                true,
		"  File \"/w/run.py\", line 1\n  File \"/w/stub.py\", line 2\nNotImplementedError": true,
		"sh: 1: pytset: not found":                                                         false,
		"sh: 1: /opt/tool: not found":                                                      false,
		"sh: 1: ./run_tests.sh: not found":                                                 false,
		"/tests/test.sh: line 3: uv: command not found":                                    false,
		"python3: can't open file '/w/grade.py': [Errno 2] No such file":                   false,
		"ModuleNotFoundError: No module named 'scipy'":                                     false,
		"  File \"/w/run.py\", line 1\nZeroDivisionError":                                  false,
		"curl: (6) Could not resolve host: example.org":                                    false,
	} {
		if got := l.blamesAgent(output, 127); got != agents {
			t.Errorf("%q is the agent's: %v, want %v", output, got, agents)
		}
		if name := l.missingProgram(output); agents && name != "" {
			t.Errorf("%q counts as the grader's missing %s", output, name)
		}
	}
}

func TestExcerptKeepsBothEnds(t *testing.T) {
	e := newExcerpt(4096)
	for _, text := range []string{"first", strings.Repeat("x", 1<<20), "last"} {
		_, _ = e.Write([]byte(text))
	}
	if got := e.String(); len(got) > 4200 || !strings.HasPrefix(got, "first") || !strings.HasSuffix(got, "last") {
		t.Errorf("kept %d bytes: %.20q…", len(got), got)
	}
}
