package datasets

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// rowFormat is a way of writing tasks as rows.
type rowFormat struct {
	name string
	// columns are those by which the format is detected. "a|b" is either.
	columns []string
	// idColumn is looked for before task_id and id.
	idColumn string
	// draft takes the columns that it knows, and all that would give the answer
	// away. The rest become the task's metadata.
	draft func(*record) tasks.Draft
}

var formats = []rowFormat{
	{name: "humaneval", columns: []string{"prompt", "entry_point", "test"}, draft: humanEval},
	{name: "mbpp", columns: []string{"text|prompt", "test_list"}, draft: mbpp},
	{name: "apps", columns: []string{"question", "input_output"}, idColumn: "problem_id", draft: apps},
	{name: "code_contests", columns: []string{"description", "public_tests|private_tests"}, idColumn: "name", draft: codeContests},
	{name: "swebench", columns: []string{"instance_id", "test_patch", "FAIL_TO_PASS"}, idColumn: "instance_id", draft: sweBench},
	{name: "gsm8k", columns: []string{"question", "answer"}, draft: gsm8k},
	{name: tableFormat, columns: []string{"prompt|expected|cases|tests"}, draft: func(*record) tasks.Draft { return tasks.Draft{} }},
}

// tableFormat's columns are named for a task's keys, or mapped to them.
const tableFormat = "table"

// JobSchema returns the JSON Schema of a job file.
func JobSchema() map[string]any { return tasks.JobSchema(formatNames()) }

func rowFormatNames() (names []string) {
	for _, f := range formats {
		names = append(names, f.name)
	}
	return names
}

func formatNames() []string {
	names := rowFormatNames()
	for _, f := range directoryFormats {
		if !slices.Contains(names, f.name) {
			names = append(names, f.name)
		}
	}
	return names
}

func (f *rowFormat) fits(r *record) bool {
	return !slices.ContainsFunc(f.columns, func(c string) bool { return r.first(strings.Split(c, "|")...) == "" })
}

func knownColumns(dataset *tasks.Dataset) columnSet {
	known := columnSet{}.add("task_id", "id", "solution").add(slices.Collect(maps.Values(dataset.Columns))...)
	for _, f := range formats {
		for _, column := range f.columns {
			known.add(strings.Split(column, "|")...)
		}
	}
	return known
}

// rowLayout is how one dataset's rows become tasks. The first row decides it.
type rowLayout struct {
	job      *tasks.Job
	format   *rowFormat
	idColumn string
	// mapped are the cells that the job, or a table's own names, give to keys. They have no value yet.
	mapped  []tasks.Cell
	resolve func(tasks.Draft) (tasks.Task, error)
}

func newRowLayout(job *tasks.Job, first *record) (*rowLayout, error) {
	dataset := job.Dataset
	l := &rowLayout{job: job, resolve: job.Resolve}
	name := dataset.Format
	if name == "" && dataset.MapsScore() {
		name = tableFormat
	}
	var known []string
	for i, f := range formats {
		if f.name == name || name == "" && (f.fits(first) || f.name == tableFormat && len(dataset.Columns) > 0) {
			l.format = &formats[i]
			break
		}
		known = append(known, fmt.Sprintf("%s (%s)", f.name, strings.Join(f.columns, ", ")))
	}
	if l.format == nil && name != "" {
		return nil, dataset.At.Errorf("%s holds no %s task; name a task's folder, or a folder of them", dataset.Path, name)
	} else if l.format == nil {
		return nil, first.at.Errorf("no known format has the columns %.300s; map them, as in columns: {prompt: COLUMN, expected: COLUMN}, or use those of %s",
			strings.Join(first.names(), ", "), strings.Join(known, ", "))
	}
	columns := map[string]string{}
	if l.format.name == tableFormat {
		columns = ownColumns(job, first)
	}
	for _, key := range slices.Sorted(maps.Keys(dataset.Columns)) {
		if columns[key] = dataset.Columns[key]; first.find(columns[key]) == nil && key != "solution" {
			first.missing(columns[key])
		}
	}
	l.idColumn = columns["id"]
	delete(columns, "id")
	for _, key := range slices.Sorted(maps.Keys(columns)) {
		l.mapped = append(l.mapped, tasks.Cell{Key: key, Column: columns[key]})
	}
	return l, first.err
}

// ownColumns maps the columns that are named for a key, unless the job has another use for them.
func ownColumns(job *tasks.Job, first *record) map[string]string {
	columns := map[string]string{"prompt": "prompt", "solution": "solution"}
	if !job.Dataset.MapsScore() {
		for _, key := range []string{"expected", "cases", "entry_point", "tests"} {
			if first.find(key) != nil && job.TakesScoreKey(key) {
				columns["score."+key] = key
			}
		}
	}
	for _, column := range job.Dataset.Columns {
		maps.DeleteFunc(columns, func(_, own string) bool { return own == fold(column) })
	}
	return columns
}

// id takes a row's id. A row without one gets its key, or else its position.
func (l *rowLayout) id(r *record, position int64) string {
	if l.job.Dataset.Columns["id"] != "" {
		return r.id(l.idColumn)
	}
	l.idColumn = r.first(cmp.Or(l.format.idColumn, "task_id"), "task_id", "id")
	if l.idColumn != "" && r.take(l.idColumn) != nil {
		return r.id(l.idColumn)
	}
	return cmp.Or(r.key, strconv.FormatInt(position, 10))
}

func (l *rowLayout) task(r *record, id string) (tasks.Task, error) {
	draft := l.format.draft(r)
	for _, cell := range l.mapped {
		if cell.Value = cellValue(r, cell.Key, cell.Column); cell.Value != nil {
			draft.Cells = append(draft.Cells, cell)
		}
	}
	draft.ID, draft.At, draft.Metadata = id, r.at, r.rest()
	draft.Placeholder = func(name string) (string, bool) { return placeholder(r, id, name) }
	if r.err != nil {
		return tasks.Task{}, r.err
	}
	if draft.Score.Type == tasks.ScoreStdio && len(draft.Score.Cases) == 0 && !l.job.Dataset.MapsScore() {
		return draft.Task, errNoTests
	}
	return l.resolve(draft)
}

// placeholder gives what {name} stands for in an image's pattern.
func placeholder(r *record, id, name string) (string, bool) {
	switch c := r.find(name); {
	case name == "hub_id":
		return hubID(id), true
	case r.has(name) && c.value[0] == '"':
		return unquote(c.value), true
	case r.has(name) && isNumber(c.value):
		return string(c.value), true
	}
	return id, name == "id"
}

// structuredKeys take a list or a mapping, which a table may hold as text.
var structuredKeys = []string{
	"files", "metadata", "score", "environment", "cases", "tests", "paths", "network", "fail_to_pass", "pass_to_pass",
	"image", "setup", "preload", "env", "limits",
}

// cellValue takes a column as the JSON that a job file would have for the key, or nil.
func cellValue(r *record, key, column string) []byte {
	value, name := r.take(column), key[strings.LastIndexByte(key, '.')+1:]
	if value == nil {
		return nil
	}
	if value[0] == '"' && (name == "prompt" && r.untyped || slices.Contains(structuredKeys, name)) {
		if parsed := parseStructure(trim(unquote(value))); parsed != nil && (name != "prompt" || isChat(parsed)) {
			value = parsed
		}
	}
	switch {
	case name == "prompt" && isChat(value):
		return appendQuoted(nil, r.canonical(nil, column, value))
	case name == "tests" && value[0] == '[':
		return appendQuoted(nil, strings.Join(r.texts(column), "\n")+"\n")
	case name == "cases" && value[0] == '{':
		return casesJSON(r, column, r.object(column, value))
	case name == "expected" && isNumber(value):
		return []byte(wholeNumber(string(value)))
	}
	return r.canonical(nil, column, value)
}

// casesJSON turns an object of lists into a list of cases.
func casesJSON(r *record, column string, lists *record) []byte {
	input, output := cmp.Or(lists.first("inputs"), "input"), cmp.Or(lists.first("outputs"), "output")
	out := []byte("[")
	for i, pair := range r.pairs(column, input, output) {
		if i > 0 {
			out = append(out, ',')
		}
		out = appendQuoted(append(out, `{"input":`...), pair[0])
		out = append(appendQuoted(append(out, `,"output":`...), pair[1]), '}')
	}
	return append(out, ']')
}
