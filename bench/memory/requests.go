package main

import (
	"fmt"
	"strings"
)

// fill puts about size bytes of unit in the place of the frame's %s.
func fill(frame, unit string, size int) func() string {
	return func() string { return strings.Replace(frame, "%s", strings.Repeat(unit, size/len(unit)), 1) }
}

// number puts count units in the place of the frame's %s, each with its number in the place of its %x.
func number(frame, unit string, count int) func() string {
	return func() string {
		var units []byte
		for i := range count {
			units = fmt.Appendf(units, unit, i)
		}
		return strings.Replace(frame, "%s", string(units), 1)
	}
}

const (
	score     = "POST /v1/score"
	runCode   = "POST /run_code"
	submit    = "POST /v1/jobs"
	putSet    = "PUT /v1/tasksets/set"
	create    = "POST /v1/sandboxes"
	inSandbox = " /v1/sandboxes/{box}"
	exec      = "POST" + inSandbox + "/exec"
	mcp       = "POST /mcp"

	nul      = `\u0000`
	graded   = `"score":{"type":"answer","expected":"4"}`
	job      = "agent: nop\nscore: {type: answer, expected: '4'}\n"
	printNUL = `head -c 64M /dev/zero; head -c 64M /dev/zero >&2`
	// loudJob has 16 rows, each with 1 MiB of NULs in each stream.
	loudJob = "agent: {command: 'head -c 1M /dev/zero; head -c 1M /dev/zero >&2'}\nrollouts: 16\ntasks: [{" +
		graded + "}]"
)

func withTask(keys string) string      { return `{"items":[{"completion":"4","task":{` + keys + `}}]}` }
func withMetadata(value string) string { return withTask(graded + `,"metadata":{"x":` + value + `}`) }
func withCompletion(text string) string {
	return `{"items":[{"task":{` + graded + `},"completion":` + text + `}]}`
}
func text(body string) func() string { return func() string { return body } }

// sharing is a call of count distinct tasks, each of which gets size bytes from the defaults.
func sharing(size, count int) func() string {
	return func() string {
		defaults := fill(`{"defaults":{`+graded+`,"environment":{"env":{"A":"%s"}}},`, "a", size)()
		return defaults + number(`"items":[%s{"completion":"","task":{}}]}`, `{"completion":"","task":{"id":"%x"}},`,
			count-1)()
	}
}

func tool(name, arguments string) string {
	return `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"` + name + `","arguments":` + arguments +
		`}}`
}

var (
	tinyMetadata = request{route: score, name: "`metadata` of 4 million numbers", status: 200,
		body: fill(withMetadata("[%s1]"), "1,", 8*mib), least: 8 * mib}
	loudExec = request{route: exec, name: "64 MiB of NULs to each stream", status: 200,
		body: text(`{"max_output":67108864,"command":"` + printNUL + `"}`), least: 768 * mib}

	deep = strings.Repeat(`{"b":1,"a":`, 190) + "[%s1]" + strings.Repeat("}", 190)
)

// requests has, for each route, the shapes that cost most for their size, and some that lie just within a limit.
var requests = []request{
	tinyMetadata,
	{route: score, name: "`metadata` of a million keys", status: 200,
		body: number(withMetadata(`{%s"":1}`), `"%x":1,`, 1<<20)},
	{route: score, name: "`metadata` nested 190 deep", status: 200, body: fill(withMetadata(deep), "1,", 8*mib)},
	{route: score, name: "`metadata` of `<`", status: 200, body: fill(withMetadata(`"%s"`), "<", 32*mib)},
	{route: score, name: "`metadata` of `\\b`", status: 422, body: fill(withMetadata(`"%s"`), `\b`, 16*mib)},
	{route: score, name: "A completion of U+2028", status: 200, body: fill(withCompletion(`"%s4"`), "\u2028", 32*mib)},
	{route: score, name: "A completion of `<`", status: 200, body: fill(withCompletion(`"%s4"`), "<", 60*mib),
		least: 60 * mib},
	{route: score, name: "The same, kept in a run", status: 200,
		body: fill(`{"run":"r",`+withCompletion(`"\n%s4"`)[1:], "<", 16*mib), least: 16 * mib},
	{route: score, name: "A completion that is not UTF-8", status: 413,
		body: fill(withCompletion(`"\n%s"`), "\xff", 32*mib)},
	{route: score, name: "A chat of 2 million messages", status: 200,
		body: fill(withCompletion(`[{"role":"user"},%s{}]`), "{},", 6*mib)},
	{route: score, name: "50,000 items", status: 200,
		body: number(`{"items":[%s{"completion":"","task":{"expected":4}}]}`,
			`{"completion":"","task":{"expected":"%x"}},`, 49_999)},
	{route: score, name: "200 tasks that share 1 MiB of `defaults`", status: 200, body: sharing(mib, 200)},
	{route: score, name: "50 tasks that share 8 MiB of `defaults`", status: 200, body: sharing(8*mib, 50)},
	{route: score, name: "A task of 50,000 files", status: 200,
		body: number(withTask(graded+`,"files":{%s"z":""}`), `"%x":"",`, 50_000)},
	{route: score, name: "A task of a million files", status: 422,
		body: number(withTask(graded+`,"files":{%s"z":""}`), `"%x":"",`, 1<<20)},

	{route: runCode, name: "`stdin` of `<`", status: 200,
		body: fill(`{"language":"bash","code":"wc","stdin":"%s"}`, "<", 60*mib)},
	{route: runCode, name: "A million `files`", status: 413,
		body: number(`{"language":"bash","code":"","files":{%s"z":""}}`, `"%x":"",`, 1<<20)},
	{route: runCode, name: "Prints NULs, and fetches 60 MiB", status: 200, least: 92 * mib,
		body: text(`{"language":"bash","code":"head -c 60M /dev/zero >a; ` + printNUL + `","fetch_files":["a"]}`)},

	{route: submit, name: "YAML of 2 million numbers", status: 422,
		body: fill(job+"tasks: [{metadata: {x: [%s1]}}]", "1,", 4*mib-200)},
	{route: submit, name: "YAML of 45,000 keys", status: 201,
		body: number(job+"tasks: [{metadata: {%sz: 1}}]", "k%x: 1, ", 45_000)},
	{route: submit, name: "YAML of 20,000 empty tasks", status: 201, body: fill(job+"tasks: [%s]", "{},", 3*20_000)},
	{route: submit, name: "YAML of 10,000 tasks", status: 201,
		body: number(job+"tasks:\n%s", "- {id: t%x, prompt: What is 2 + 2, score: {expected: '4'}}\n", 10_000)},
	{route: submit, name: "YAML with 3 MiB of `<`", status: 201,
		body: fill(job+"tasks: [{prompt: '%s'}]", "<", 3*mib)},
	{route: submit, name: "Aliases for 60 MiB in one task", status: 422,
		body: fill(job+`x-a: &a "%s"`+"\ntasks: [{metadata: {x: ["+strings.Repeat("*a,", 60)+"]}}]", "<", mib)},
	{route: submit, name: "Aliases for 60 MiB in 60 tasks", status: 201,
		body: fill(job+`x-a: &a "%s"`+"\ntasks: ["+strings.Repeat("{prompt: *a},", 60)+"]", "a", mib)},
	{route: submit, name: "JSON of 8 million numbers", status: 413, body: fill(`{"job":[%s1]}`, "1,", 16*mib-100)},

	{route: putSet, name: "`metadata` of 4 million numbers", status: 201,
		body: fill(`[{`+graded+`,"metadata":{"x":[%s1]}}]`, "1,", 8*mib)},
	{route: putSet, name: "A prompt of `<`", status: 201, body: fill(`[{`+graded+`,"prompt":"%s"}]`, "<", 32*mib)},
	{route: putSet, name: "100,000 empty tasks", status: 201,
		body: fill(`{`+graded+`,"tasks":[%s{}]}`, "{},", 3*99_999)},
	{route: putSet, name: "2 million empty tasks", status: 422,
		body: fill(`{`+graded+`,"tasks":[%s{}]}`, "{},", 6*mib)},
	{route: putSet, name: "20,000 environments", status: 201,
		body: number(`{`+graded+`,"tasks":[%s{}]}`, `{"environment":{"workdir":"/%x"}},`, 20_000)},
	{route: putSet, name: "JSON Lines with a `NaN`", status: 201,
		body: fill(`{"expected":4,"x":[%sNaN]}`+"\n{\"expected\":4}", `"",`, 8*mib)},

	{route: "PUT /v1/blobs/{digest}", name: "An upload", status: 204, body: fill("%s", "a", 256*mib)},
	{route: "POST /v1/blobs/missing", name: "100,000 numbers", status: 422,
		body: fill(`{"digests":[%s1]}`, "1,", 199_000)},
	{route: "POST /v1/tokens", name: "100,000 keys", status: 413, body: number(`{%s"":1}`, `"%x":1,`, 100_000)},

	{route: create, name: "A million `labels`", status: 413, body: number(`{"labels":{%s"":""}}`, `"%x":"",`, 1<<20)},
	{route: create, name: "A prompt of `<`", status: 201,
		body: fill(`{"task":{`+graded+`,"prompt":"%s"}}`, "<", 15*mib)},
	{route: exec, name: "`argv` of 23 million items", status: 413, body: fill(`{"argv":[%s"a"]}`, `"a",`, 90*mib)},
	{route: exec, name: "`argv` of 150,000 items", status: 200,
		body: fill(`{"argv":["true",%s"a"]}`, `"a",`, 600_000)},
	{route: exec, name: "`stdin` of NULs", status: 200, body: fill(`{"command":"wc","stdin":"%s"}`, nul, 120*mib)},
	loudExec,
	{route: exec + "/stream", name: "The same, streamed", status: 200, body: loudExec.body, least: loudExec.least},
	{route: "POST" + inSandbox + "/score", name: "A completion of `<`", status: 200,
		body: fill(`{"completion":"%s4"}`, "<", 60*mib)},
	{route: "PUT" + inSandbox + "/file?path=a", name: "A file", status: 204, body: fill("%s", "a", 256*mib)},
	{route: "GET" + inSandbox + "/file?path=a", name: "A file", status: 200, command: "head -c 256M /dev/zero >a",
		least: 256 * mib},
	{route: "GET" + inSandbox + "/archive?path=.", name: "A folder", status: 200,
		command: "head -c 256M /dev/zero >a", least: 256 * mib},

	{route: mcp, name: "8 million numbers", status: 413,
		body: fill(tool("environment_list", `{"x":[%s1]}`), "1,", 16*mib-200)},
	{route: mcp, name: "50,000 keys", status: 200,
		body: number(tool("environment_list", `{%s"":1}`), `"%x":1,`, 50_000)},
	{route: mcp, name: "A file of text", status: 200, body: fill(writeFile, "a", 15*mib)},
	{route: mcp, name: "A file of `<`", status: 200, body: fill(writeFile, "<", 15*mib)},

	{route: "GET /v1/jobs/{job}/results", name: "Rows of 2 MiB of NULs", status: 200, job: loudJob, least: 12 * mib},
	{route: "GET /v1/jobs/{job}/results?groups=true", name: "A group of 16 such rows", status: 200, job: loudJob,
		least: 192 * mib},
	{route: "GET /v1/jobs/{job}/rollouts/{job}-0", name: "One such row", status: 200, job: loudJob, least: 12 * mib},
}

var writeFile = tool("environment_write_file", `{"environment_id":"{box}","path":"a","content":"%s"}`)

// crowds are sent many times at once.
var crowds = []request{
	{route: score, name: "`/v1/score` with a completion of 16 MiB", status: 200,
		body: fill(withCompletion(`"%s4"`), "<", 16*mib)},
	{route: exec, name: "`exec` with 16 MiB of `stdin`, which it prints", status: 200, least: 16 * mib,
		body: fill(`{"max_output":67108864,"command":"cat","stdin":"%s"}`, "a", 16*mib)},
}
