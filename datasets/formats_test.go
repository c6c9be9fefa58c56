package datasets_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

type object = map[string]any

func jsonLines(rows ...object) (text string) {
	for _, row := range rows {
		line, _ := json.Marshal(row) // the tests' rows are plain
		text += string(line) + "\n"
	}
	return text
}

// firstTask compiles rows under a job that has more keys in its tasks, and more lines.
func firstTask(t *testing.T, rows, keys, lines string) *tasks.Task {
	t.Helper()
	return compile(t, folder(t, files{"rows": rows, "job.yaml": "agent: nop\ntasks: {from: rows, " + keys + "}\n" + lines})).rollouts[0].Task
}

func TestMBPP(t *testing.T) {
	const code = "def helper(x): pass\ndef sum(a, b): pass"
	asserts := []string{"assert int(sum(10, 15)) == 6", "assert sum('f(', 1) == 0"}
	task := firstTask(t, jsonLines(object{
		"task_id": 126, "text": "Add.", "code": code, "test_list": asserts, "test_setup_code": "x = helper(1)\r\ny = 2", "challenge_test_list": []string{"secret"},
	}), "", "")
	equal(t, "task", []string{task.ID, task.Score.EntryPoint, task.Score.Tests, task.Solution, task.Metadata, task.Prompt}, []string{
		"126", "sum", "x = helper(1)\ny = 2\n" + asserts[0] + "\n" + asserts[1] + "\n", code, "",
		"Add.\nYour code should pass this test:\n" + asserts[0] + "\n",
	})
	sanitized := firstTask(t, jsonLines(object{
		"prompt": "Area.", "test_imports": []string{"import math"}, "test_list": []string{"assert math.isclose(round(area(1)), 3)"}, "source_file": "a",
	}), "", "")
	equal(t, "without a reference", []string{sanitized.Score.EntryPoint, sanitized.Score.Tests[:12], sanitized.Metadata},
		[]string{"area", "import math\n", `{"source_file":"a"}`})
	pandas := firstTask(t, "text,test_list\nT,\"['assert f(\"\"a\"\") == \\'\\\\n\\''\n 'assert f(2)']\"\n", "", "")
	equal(t, "a list as NumPy prints it", pandas.Score.Tests, "assert f(\"a\") == '\\n'\nassert f(2)\n")
}

func TestGSM8K(t *testing.T) {
	task := firstTask(t, jsonLines(object{"question": "How many?", "answer": "Not #### 3.\n#### -1,250"}), "format: GSM8K", "")
	equal(t, "task", []string{task.ID, task.Score.Type, task.Score.Expected, task.Solution, task.Metadata},
		[]string{"0", "answer", "-1250", "Not #### 3.\n#### -1,250", ""})
}

func TestAPPS(t *testing.T) {
	huge := strings.Repeat("9", 5000)
	problems := []struct{ tests, entryPoint, input, output string }{
		{`{"inputs": [["2", "a b"]], "outputs": [["x", 1]]}`, "", "2\na b\n", "x\n1\n"},
		{`{"fn_name": "f", "inputs": [[` + huge + `, {"b": "1 2", "a": -Infinity}]], "outputs": [[1.50]]}`, "f", "[" + huge + `,{"b":"1 2","a":-Infinity}]`, "[1.50]"},
		{`{"fn_name": "f", "inputs": ["[1, 2]\n\"a\""], "outputs": ["true"]}`, "f", `[[1,2],"a"]`, "true"},
	}
	rows, folders := "", files{"job.yaml": "tasks: set\nagent: oracle", "set/9/question.txt": "No tests."}
	for i, p := range problems {
		rows += jsonLines(object{"problem_id": i, "question": "Q", "starter_code": "def f():", "solutions": `["s", "t"]`, "input_output": p.tests, "difficulty": "easy"})
		for name, content := range (files{
			"question.txt": "Q", "starter_code.py": "def f():", "solutions.json": `["s", "t"]`, "input_output.json": p.tests, "metadata.json": `{"difficulty": "easy"}`,
		}) {
			folders[fmt.Sprintf("set/%d/%s", i, name)] = content
		}
	}
	c := compile(t, folder(t, folders))
	for i, p := range problems {
		task := c.rollouts[i].Task
		equal(t, "score", task.Score, tasks.Score{
			Type: "stdio", Compare: "lenient", EntryPoint: p.entryPoint, Cases: []tasks.Case{{Input: p.input, Output: p.output}},
			CPUTime: 4 * time.Second, WallTime: 40 * time.Second,
		})
		equal(t, "texts", []string{task.Prompt, task.Solution, task.Metadata}, []string{"Q\n\ndef f():", "s", `{"difficulty":"easy"}`})
	}
	if len(c.Warnings) != 1 || !strings.HasSuffix(c.Warnings[0], "1 task without tests: 9") {
		t.Errorf("warnings = %q", c.Warnings)
	}
	equal(t, "rows and folders", compile(t, folder(t, folders, files{"job.yaml": "tasks: r\nagent: oracle", "r": rows})).Digest, c.Digest)
	equal(t, "one folder", compile(t, folder(t, folders, files{"job.yaml": "tasks: set/1/\nagent: oracle"})).rollouts[0].Task, c.rollouts[1].Task)
}

func TestCodeContests(t *testing.T) {
	rows := jsonLines(object{
		"name": "1_A. Sum", "description": "D", "cf_rating": 800, "memory_limit_bytes": 256 << 20, "time_limit": object{"seconds": 1, "nanos": 5e8},
		"public_tests": object{"input": []string{"1"}, "output": []string{"2"}}, "private_tests": []object{{"input": "3", "output": "4"}}, "generated_tests": nil,
		"solutions": object{"language": []int{1, 2}, "solution": []string{"print 1", "int main(){}"}}, "incorrect_solutions": object{"solution": []string{"secret"}},
	})
	task := firstTask(t, rows, "", "environment: {limits: {cpus: 2}}")
	equal(t, "cases", task.Score.Cases, []tasks.Case{{Input: "1", Output: "2"}, {Input: "3", Output: "4"}})
	equal(t, "task", []any{task.ID, task.Solution, task.Metadata, task.Score.CPUTime, task.Environment.Limits.Memory},
		[]any{"1_A. Sum", "```cpp\nint main(){}\n```\n", `{"cf_rating":800}`, 1500 * time.Millisecond, int64(768 << 20)})
	equal(t, "the job's memory", firstTask(t, rows, "", "environment: {limits: {memory: 2G}}").Environment.Limits.Memory, 2<<30)
}

func instance(repo string, more object) string {
	row := object{
		"instance_id": "Org__lib-7", "repo": repo, "version": "4.0", "problem_statement": "P", "patch": "fix", "hints_text": "secret",
		"test_patch":   "--- a/tests/app/test_a.py\n+++ b/tests/app/test_a.py\n+++ b/tests/app/data.json\n--- a/tests/gone.py\n+++ /dev/null\n",
		"FAIL_TO_PASS": `["test_new"]`, "PASS_TO_PASS": []string{"test_old"},
	}
	for key, value := range more {
		row[key] = value
	}
	return jsonLines(row)
}

func TestSWEBench(t *testing.T) {
	task := firstTask(t, instance("org/lib", nil), "format: SWE-bench", "")
	equal(t, "task", []any{task.Score.FailToPass, task.Score.PassToPass, task.Solution, task.Metadata, task.Environment.Workdir, task.Environment.Image.Ref}, []any{
		[]string{"test_new"}, []string{"test_old"}, "fix", `{"repo":"org/lib","version":"4.0"}`, "/testbed", "swebench/sweb.eval.x86_64.org_1776_lib-7:latest",
	})
	equal(t, "conda", strings.HasPrefix(task.Environment.Env["PATH"], "/opt/miniconda3/envs/testbed/bin:"), true)
	script := "export A=1\npip install .\n: '>>>>> Start Test Output'\ntox -- x\n: '>>>>> End Test Output'\ngit checkout\n"
	for _, c := range []struct{ rows, job, parser, run string }{
		{instance("org/lib", nil), "", "pytest", "pytest -rA tests/app/test_a.py"},
		{instance("org/lib", object{"PASS_TO_PASS": []string{"t/it's.py::test"}}), "", "pytest", `pytest -rA 't/it'\''s.py'`},
		{instance("django/django", nil), "", "django", "--parallel 1 app.test_a"},
		{instance("sympy/sympy", nil), "", "sympy", "bin/test -C --verbose tests/app/test_a.py"},
		{instance("org/lib", object{"eval_script": script, "log_parser": "parse_log_django"}), "", "django", "fi\nexport A=1\ntox -- x"},
		{instance("org/lib", nil), "score: {run: make check, parser: unittest}", "unittest", "make check"},
	} {
		if s := firstTask(t, c.rows, "", c.job).Score; s.Parser != c.parser || !strings.HasSuffix(s.Run, c.run) {
			t.Errorf("got %s and %q, want %s and %q", s.Parser, s.Run, c.parser, c.run)
		}
	}
	own := firstTask(t, instance("org/lib", nil), `image: "mirror/{repo}/{instance_id}:{version}"`, "").Environment
	equal(t, "a pattern", []any{own.Image.Ref, len(own.Env)}, []any{"mirror/org/lib/org__lib-7:4.0", 0})
	equal(t, "the job's image", firstTask(t, instance("org/lib", nil), "", "environment: {image: mine}").Environment.Image.Ref, "mine")

	for predictions, want := range map[string]string{
		`{"Org__lib-7": {"model_patch": "diff"}}`:                      "diff",
		`[{"instance_id": "Org__lib-7", "model_patch": null}]`:         "",
		"{\n\"instance_id\": \"Org__lib-7\",\n\"model_patch\": \"d\"}": "d",
	} {
		c := compile(t, folder(t, files{
			"job.yaml": "tasks: {from: rows, image: {dockerfile: 'images/{instance_id}'}}\nagent: {samples: p.json}",
			"rows":     instance("org/lib", nil), "p.json": predictions, "images/Org__lib-7/Dockerfile": "FROM a",
		}))
		equal(t, predictions, []string{c.rollouts[0].Completion, c.rollouts[0].Task.Environment.Image.Dockerfile}, []string{want, "FROM a"})
	}
}

func TestColumnsReachAnyKey(t *testing.T) {
	task := firstTask(t, jsonLines(object{
		"qid": 7.0, "q": "P", "io": `{"inputs": ["1"], "outputs": ["2"]}`, "ms": "500ms", "mem": "64Mi", "given": object{"a.txt": "A"}, "solution": "S", "topic": "é",
	}), "columns: {id: qid, prompt: q, cases: io, score: {cpu_time: ms}, environment.limits.memory: mem, files: given}", "")
	equal(t, "task", []any{task.ID, task.Prompt, task.Solution, task.Score.Type, task.Score.Cases, task.Score.CPUTime, task.Environment.Limits.Memory, task.Files[0].Text, task.Metadata},
		[]any{"7", "P", "S", "stdio", []tasks.Case{{Input: "1", Output: "2"}}, 500 * time.Millisecond, int64(64 << 20), "A", `{"topic":"é"}`})
	over := firstTask(t, jsonLines(object{"n": "a", "question": "Q", "answer": "#### 1"}), "columns: {id: n}", "")
	equal(t, "over a format", []string{over.ID, over.Score.Expected}, []string{"a", "1"})
}

func TestChatCompletionsArePassedOn(t *testing.T) {
	for _, samples := range []string{
		`{"task_id": 0, "completion": [{"role": "assistant", "content": "1"}]}`,
		"task_id,completion\n0,\"[{'role': 'assistant', 'content': '1'}]\"",
	} {
		c := compile(t, folder(t, files{"job.yaml": "tasks: t\nagent: {samples: s}", "t": "prompt,expected\nP,1", "s": samples}))
		equal(t, samples, c.rollouts[0].Completion, `[{"content":"1","role":"assistant"}]`)
	}
}

func TestAmbiguousTablesAreRefused(t *testing.T) {
	const header = "id,prompt,expected\n"
	for _, c := range []struct{ rows, keys, want string }{
		{header + "1,a,b\n\n1.0,c,d", "", `rows:4:1: id: duplicate id "1", first used on line 2;`},
		{header + "1,\"a\nb\",c\n2,a", "", `rows:4:1: the row has 2 cells`},
		{header + "1,a,1,000", "", `rows:2:1: cell 4 \("000"\) is under no column`},
		{header + "1,\"a,b\n2,c,d\n", "", `rows:2:1: a quote in this row is never closed`},
		{header + `1,"a" or b,c`, "", `rows:2:1: text follows a closing quote`},
		{header + "1,caf\xe9,c", "", `rows:2:1: byte 0xe9 is not UTF-8`},
		{header + "1,a,", "", `rows:2:1: .*no score`},
		{"Title\nid,prompt,prompt\n", "", `rows:2:1: duplicate column "prompt"`},
		{"prompt,Expected,expected\na,b,c", "", `rows:2:1: expected: both "Expected" and "expected"`},
		{header + "1,a,b", "columns: {expected: expectd}", `rows:2:1: expectd: .*"expected"\?`},
		{header, "columns: {expcted: a}", `job.yaml:2:\d+: tasks.columns.expcted: .*"expected"\?`},
		{"question,answer\nQ,5", "", `rows:2:1: answer: .*add columns`},
		{`{"train": [{"a": 1}], "test": [{"a": 1}]}`, "", `several lists of rows \(train, test\)`},
		{"{\"a\": {\"expected\": 1},\n\"a\": {\"expected\": 2}}", "", `rows:2:6: duplicate key "a", first used on line 1`},
		{"[\n{\"expected\": 1},\n{\"expected\":\n  tru}]", "", `rows:4:6: not valid JSON`},
		{`[{"expected": 1}`, "", `ends too soon`},
		{`{"expected": 1, "x": {"a": 1, "a": 2}}`, "", `rows:1:1: x: duplicate key "a"`},
		{`{"expected": 1, "f": {"a": {"from": "job.yaml"}}}`, "columns: {files: f}", `rows:1:1: f.a.from: a dataset cannot name files`},
		{`{"expected": 1, "n": "../x"}`, `image: {dir: "i/{n}"}`, `could lead out`},
		{`{"expected": 1}`, `image: "i/{n}"`, `the row has no n for tasks.image`},
		{"version https://git-lfs", "", `Git LFS pointer`},
		{"PAR1 and no more", "", `cut short or damaged`},
	} {
		job := folder(t, files{"rows": c.rows, "job.yaml": "agent: nop\ntasks: {from: rows, " + c.keys + "}"})
		_, err := datasets.Compile(t.Context(), job, blob.Dir(t.TempDir()))
		if !errors.As(err, new(*tasks.InputError)) || !regexp.MustCompile(c.want).MatchString(err.Error()) {
			t.Errorf("%q:\n got %v\nwant %s", c.rows, err, c.want)
		}
	}
}

func TestAMissingPromptIsPointedOut(t *testing.T) {
	c := compile(t, folder(t, files{"job.yaml": "tasks: t.csv\nagent: {command: ask}", "t.csv": "query,expected\nQ\x00,1"}))
	if len(c.Warnings) != 1 || !strings.Contains(c.Warnings[0], "no prompt in 1 task: 0") {
		t.Errorf("warnings = %q", c.Warnings)
	}
}

func TestAModelIsNotAskedNothing(t *testing.T) {
	const job = "tasks: t.csv\nagent: {model: {url: 'http://localhost/v1', name: m}}"
	_, err := datasets.Compile(t.Context(), folder(t, files{"job.yaml": job, "t.csv": "query,expected\nQ,1"}), blob.Dir(t.TempDir()))
	if !errors.As(err, new(*tasks.InputError)) || !strings.Contains(err.Error(), "no prompt in 1 task") {
		t.Errorf("got %v", err)
	}
	if c := compile(t, folder(t, files{"job.yaml": job, "t.csv": "prompt,expected\nQ,1\n,2"})); len(c.Warnings) != 1 {
		t.Errorf("warnings = %q", c.Warnings)
	}
}

func TestDataIsNotTakenForAJob(t *testing.T) {
	job := folder(t, files{"job.yaml": "", "t.jsonl": "{}\n{}\n"})
	if _, err := datasets.Compile(t.Context(), strings.Replace(job, "job.yaml", "t.jsonl", 1), blob.Dir(t.TempDir())); err == nil || !strings.Contains(err.Error(), "`tasks: t.jsonl`") {
		t.Errorf("got %v", err)
	}
}
