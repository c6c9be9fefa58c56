package tasks

import (
	"encoding/json"
	"strconv"
)

// inlineTask is a task of the job file, waiting for the job's other keys.
type inlineTask struct {
	at                             Position
	id, prompt, solution, metadata string
	files                          []File
	layers
}

// draft is made late, since it is many times as large.
func (t inlineTask) draft() Draft {
	return Draft{At: t.at, Task: Task{ID: t.id, Prompt: t.prompt, Files: t.files, Solution: t.solution,
		Metadata: t.metadata}}
}

func (j *Job) readTasks(v value) (inline []inlineTask) {
	switch {
	case v.isMapping():
		j.Dataset = dataset(v)
		return nil
	case v.isScalar():
		j.Dataset = &Dataset{DataFile: *dataFile(v)}
		return nil
	case len(v.node.Content) == 0:
		v.fail("there are no tasks; add at least one")
	}
	lines := map[string]int{}
	for position, item := range v.items() {
		t := inlineTask{at: item.at, id: strconv.Itoa(position)}
		idAt := item.at
		item.object(keys{
			"id":          func(v value) { t.id, idAt = argument(v), v.at },
			"prompt":      into(&t.prompt, text),
			"files":       into(&t.files, visibleFiles),
			"solution":    into(&t.solution, text),
			"metadata":    into(&t.metadata, metadata),
			"score":       into(&t.score, score),
			"environment": into(&t.environment, environment),
		})
		if line, repeated := lines[t.id]; repeated {
			v.d.fail(idAt, "duplicate id %q, first used on line %d; give each task its own", t.id, line)
		} else {
			lines[t.id] = idAt.Line
		}
		inline = append(inline, t)
	}
	return inline
}

func dataFile(v value) *DataFile { return &DataFile{Path: argument(v), At: v.at} }

func metadata(v value) string {
	data, err := json.Marshal(plainMapping(v))
	if err != nil {
		v.fail("JSON cannot hold it (%v); put that value in quotes", err)
	}
	return string(data)
}

func plainMapping(v value) map[string]any {
	object := map[string]any{}
	for _, e := range v.entries() {
		object[e.name] = plain(e.value)
	}
	return object
}

// plain returns v as JSON would hold it. A number that JSON spells otherwise, like 007, stays text.
func plain(v value) any {
	if v.isMapping() {
		return plainMapping(v)
	}
	if !v.isScalar() {
		list := []any{}
		for _, item := range v.items() {
			list = append(list, plain(item))
		}
		return list
	}
	s := text(v)
	switch v.node.ShortTag() {
	case "!!null":
		return nil
	case "!!bool":
		if b, err := strconv.ParseBool(s); err == nil {
			return b
		}
	case "!!int", "!!float":
		if json.Valid([]byte(s)) {
			return json.RawMessage(s)
		}
	}
	return s
}
