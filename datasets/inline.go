package datasets

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// taskKeys are those of a task in a job file.
var taskKeys = []string{"id", "task_id", "prompt", "files", "solution", "metadata", "score", "environment"}

// InlineTask reads one task that came from elsewhere, as Inline does. defaults may be empty.
func InlineTask(_ context.Context, task, defaults json.RawMessage) (tasks.Task, error) {
	in, err := NewInline("defaults", defaults)
	if err != nil {
		return tasks.Task{}, err
	}
	return in.Task("task", task)
}

// InlineEnvironment reads what a job file has under environment. Empty JSON gives the default one.
func InlineEnvironment(name string, environment json.RawMessage) (tasks.Environment, error) {
	var defaults []byte
	if len(environment) > 0 {
		defaults = slices.Concat([]byte(`{"environment":`), environment, []byte("}"))
	}
	in, err := NewInline(name, defaults)
	if err != nil {
		return tasks.Environment{}, err
	}
	return in.job.ResolveEnvironment()
}

// Inline reads tasks that came as JSON, so it refuses all that names a file of this host.
// Every error holds a *tasks.InputError. It is not safe for concurrent use.
type Inline struct {
	job     *tasks.Job
	checker tasks.Checker
	// defaults is what every task gets of them.
	defaults bulk
}

// NewInline takes an object with any of environment, score, overrides, seed, format and columns. name is for messages.
func NewInline(name string, defaults json.RawMessage) (*Inline, error) {
	at := tasks.Position{File: name}
	if defaults = bytes.TrimSpace(defaults); len(defaults) == 0 || string(defaults) == "null" {
		defaults = []byte("{}")
	}
	if _, err := checkJSON(defaults); err != nil {
		return nil, at.Errorf("%v", err)
	}
	if err := checkValues(at, jsonio.CountValues(defaults), len(defaults)); err != nil {
		return nil, err
	}
	job, err := tasks.ParseDefaults(at, strict(defaults), rowFormatNames())
	in := &Inline{job: job}
	in.defaults.addKeys(defaults)
	return in, err
}

// Seed is that of the defaults.
func (in *Inline) Seed() int64 { return in.job.Seed }

// Task reads a job file's task or a dataset's row. name is for messages. Without an id it is
// named for its content, so that all its samples face the same grader seed.
func (in *Inline) Task(name string, text json.RawMessage) (tasks.Task, error) {
	const unnamed = math.MinInt64
	task, err := in.read(tasks.Position{File: name}, text, unnamed)
	placeholder := strconv.FormatInt(unnamed, 10)
	if err != nil {
		var faults []error
		for _, fault := range inputErrors(asInputError(tasks.Position{File: name}, err)) {
			fault.Message = strings.ReplaceAll(fault.Message, "task "+strconv.Quote(placeholder), "the task")
			faults = append(faults, fault)
		}
		return task, errors.Join(faults...)
	}
	if task.ID == placeholder {
		// Clients differ in spacing, escapes and the order of keys. A repeated key has no canonical form.
		if canonical, err := appendCanonical(nil, bytes.TrimSpace(text)); err == nil {
			text = canonical
		}
		task.ID = "task-" + blob.Digest(text)[len("sha256:"):][:12]
	}
	return task, nil
}

func inputErrors(err error) (all []*tasks.InputError) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			all = append(all, inputErrors(part)...)
		}
	} else if fault, ok := errors.AsType[*tasks.InputError](err); ok {
		all = append(all, fault)
	}
	return all
}

func (in *Inline) read(at tasks.Position, text json.RawMessage, position int64) (task tasks.Task, err error) {
	r, err := parseRow(at, text)
	if err != nil {
		return task, err
	}
	r.sentSize = len(text)
	resolve := func(draft tasks.Draft) (tasks.Task, error) { return in.resolve(draft, len(text)) }
	if in.hasTaskKeys(r) {
		task, err = readKeys(r, position, resolve)
	} else {
		var layout *rowLayout
		if layout, err = newRowLayout(in.job, r); err == nil {
			layout.resolve = resolve
			task, err = layout.task(r, layout.id(r, position))
		}
	}
	if err == nil {
		err = in.checker.Task(&task)
	}
	return task, err
}

// hasTaskKeys tells a job file's task from a row, in which score would be a number.
func (in *Inline) hasTaskKeys(r *record) bool {
	if d := in.job.Dataset; d.Format != "" || len(d.Columns) > 0 {
		return false
	}
	if score := r.find("score"); score != nil && (score.value[0] == '{' || score.value[0] == '[') {
		return true
	}
	return !slices.ContainsFunc(r.cells, func(c cell) bool { return !slices.Contains(taskKeys, c.name) })
}

func readKeys(r *record, position int64, resolve func(tasks.Draft) (tasks.Task, error)) (tasks.Task, error) {
	draft := tasks.Draft{At: r.at, Task: tasks.Task{ID: strconv.FormatInt(position, 10)}}
	for _, c := range r.cells {
		switch {
		case !slices.Contains(taskKeys, c.name):
			r.fail(c.name, "unknown key; %s", tasks.Advise(c.name, taskKeys))
		case !r.has(c.name):
		case c.name == "id" || c.name == "task_id":
			draft.ID = r.id(c.name)
		case c.name == "prompt":
			draft.Cells = append(draft.Cells, tasks.Cell{Key: c.name, Column: c.name, Value: cellValue(r, c.name, c.name)})
		default:
			draft.Cells = append(draft.Cells, tasks.Cell{Key: c.name, Column: c.name, Value: strict(c.value)})
		}
	}
	if r.err != nil {
		return tasks.Task{}, r.err
	}
	return resolve(draft)
}

// strict puts null for Python's NaN and infinities, which checkJSON lets through.
func strict(value json.RawMessage) json.RawMessage {
	var out []byte
	done := 0
	for start, end := range nonNumbers(value) {
		out = slices.Grow(out, len(value)-done)
		out, done = append(append(out, bytes.TrimSuffix(value[done:start], []byte("-"))...), "null"...), end
	}
	if out == nil {
		return value
	}
	return append(out, value[done:]...)
}

// InlineCompletion reads text or chat messages as a row of samples has them.
func InlineCompletion(value json.RawMessage) (string, error) {
	switch {
	case len(value) > 0 && value[0] == '"':
		return strings.ToValidUTF8(unquote(value), "\uFFFD"), nil
	case len(value) > 0 && isChat(value):
		if _, depth := valueEnd(value); depth > maxNesting {
			return "", errNesting
		}
		messages, err := appendSent(nil, value)
		return string(messages), err
	}
	return "", errors.New(`expected text, or chat messages such as [{"role": "assistant", "content": TEXT}]`)
}

// InlineID reads a task's id as a row of samples has it: 1, 1.0 and "1" are the same.
func InlineID(value json.RawMessage) (string, error) {
	r := new(record)
	r.add("task_id", value)
	id := r.id("task_id")
	if fault, ok := errors.AsType[*tasks.InputError](r.err); ok {
		return "", errors.New(fault.Message)
	}
	return id, nil
}
