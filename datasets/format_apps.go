package datasets

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// readAppsFolder makes the folder into the row that Hugging Face has for it.
func readAppsFolder(folder *taskFolder) (tasks.Task, error) {
	r := &record{at: tasks.Position{File: folder.path}}
	for _, name := range []string{"question.txt", "starter_code.py", "input_output.json", "solutions.json", "metadata.json"} {
		at := tasks.Position{File: folder.path + "/" + name, Line: 1}
		content, err := readWhole(at.File)
		if errors.Is(err, fs.ErrNotExist) || err == nil && content == "" {
			continue
		} else if err != nil {
			return tasks.Task{}, asInputError(at, err)
		}
		column, isJSON := strings.CutSuffix(name, ".json")
		value := []byte(content)
		if !isJSON {
			column, _, _ = strings.Cut(name, ".")
			value = appendQuoted(nil, strings.ReplaceAll(content, "\r\n", "\n"))
		}
		if offset, err := checkJSON(value); err != nil {
			return tasks.Task{}, advance(at, value[:offset]).Errorf("%v", err)
		}
		if column == "metadata" && value[0] == '{' {
			r.addMembers(value)
		} else {
			r.add(column, value)
		}
	}
	draft := apps(r)
	draft.ID, draft.At, draft.Metadata = folder.id, r.at, r.rest()
	if r.err != nil {
		return tasks.Task{}, r.err
	} else if len(draft.Score.Cases) == 0 {
		return draft.Task, errNoTests
	}
	return folder.job.Resolve(draft)
}

// readWhole returns a file that may be as large as a row, as UTF-8 and without space around JSON.
func readWhole(path string) (string, error) {
	source, err := openSource(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = source.file.Close() }()
	text, err := source.text()
	if err != nil {
		return "", err
	}
	content, err := io.ReadAll(io.LimitReader(text, maxRow+1))
	if len(content) > maxRow {
		return "", errRowSize
	}
	if strings.HasSuffix(path, ".json") {
		return trim(string(content)), err
	}
	return string(content), err
}

func apps(r *record) tasks.Draft {
	draft := tasks.Draft{CPUTime: 4 * time.Second, Task: tasks.Task{Prompt: r.text("question")}}
	if starter := r.optional("starter_code"); trim(starter) != "" {
		draft.Prompt += "\n\n" + starter
	}
	if solutions := r.list("solutions"); len(solutions) > 0 {
		draft.Solution = r.asText("solutions", solutions[0])
	}
	tests := r.object("input_output", r.structured("input_output"))
	draft.Score = tasks.Score{Type: tasks.ScoreStdio, Compare: "lenient", EntryPoint: tests.optional("fn_name")}
	if name := draft.Score.EntryPoint; name != "" && !pythonName.MatchString(name) {
		tests.fail("fn_name", "%.60q is not the name of a Python function; write it like add", name)
	}
	inputs, outputs := tests.list("inputs"), tests.list("outputs")
	if len(inputs) != len(outputs) {
		r.fail("input_output", "it has %d inputs and %d outputs; give as many of each", len(inputs), len(outputs))
		return draft
	}
	for i, input := range inputs {
		c := tasks.Case{Input: appsText(input), Output: appsText(outputs[i])}
		if draft.Score.EntryPoint != "" {
			c = appsCall(tests, input, outputs[i])
		}
		draft.Score.Cases = append(draft.Score.Cases, c)
	}
	return draft
}

// appsText reads a program's input or output, which may be a list of lines.
func appsText(value json.RawMessage) string {
	switch value[0] {
	case '"':
		return unquote(value)
	case '[':
		var lines strings.Builder
		for line := range elements(value) {
			if line[0] == '[' {
				space := ""
				for word := range strings.FieldsSeq(appsText(line)) {
					lines.WriteString(space + word)
					space = " "
				}
				lines.WriteByte('\n')
			} else {
				lines.WriteString(strings.TrimSuffix(appsText(line), "\n") + "\n")
			}
		}
		return lines.String()
	}
	return string(value)
}

// appsCall keeps JSON as it is written, for its large integers and the order of its keys.
func appsCall(tests *record, input, output json.RawMessage) tasks.Case {
	if input[0] == '[' {
		return tasks.Case{Input: compact(input), Output: compact(output)}
	}
	// Datasets that follow APPS write a line of JSON for each argument, and the result as JSON text.
	arguments := []byte("[" + strings.ReplaceAll(trim(appsText(input)), "\n", ",") + "]")
	if _, err := checkJSON(arguments); err != nil {
		tests.fail("inputs", "%.40s is not a list of arguments; write it like [1, 2]", input)
		return tasks.Case{}
	}
	if input[0] == '"' && output[0] == '"' {
		if result := []byte(trim(unquote(output))); json.Valid(result) {
			output = result
		}
	}
	return tasks.Case{Input: compact(arguments), Output: compact(output)}
}

// compact drops the space between tokens. Unlike json.Compact, it lets Infinity through.
func compact(value json.RawMessage) string {
	out := make([]byte, 0, len(value))
	for len(value) > 0 {
		end := 1
		if value[0] == '"' {
			end, _ = valueEnd(value)
		}
		if value[0] > ' ' {
			out = append(out, value[:end]...)
		}
		value = value[end:]
	}
	return string(out)
}
