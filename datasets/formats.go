package datasets

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// format is a way of writing tasks as rows.
type format struct {
	name string
	// columns are those by which the format is detected.
	columns  []string
	idColumn string
	// draft takes the columns that it knows. The rest become the task's metadata.
	draft func(*record) tasks.Draft
}

var formats = []format{
	{name: "humaneval", columns: []string{"prompt", "entry_point", "test"}, idColumn: "task_id", draft: humanEval},
}

// findFormat returns the format of that name or, without a name, the first that fits the row.
func findFormat(name string, first *record) (*format, error) {
	var known []string
	for i, f := range formats {
		fits := !slices.ContainsFunc(f.columns, func(c string) bool { return !first.has(c) })
		if f.name == name || name == "" && fits {
			return &formats[i], nil
		}
		known = append(known, fmt.Sprintf("%s (%s)", f.name, strings.Join(f.columns, ", ")))
	}
	return nil, first.at.Errorf("no known format has the columns %.300s; use those of %s",
		strings.Join(first.names(), ", "), strings.Join(known, " or "))
}

// id takes a row's id. A row without one gets its position.
func (f *format) id(r *record, position int64) string {
	if !r.has(f.idColumn) {
		delete(r.columns, f.idColumn)
		return strconv.FormatInt(position, 10)
	}
	return r.id(f.idColumn)
}

var pythonName = regexp.MustCompile(`^[\pL_][\pL\pN_]*$`)

func humanEval(r *record) tasks.Draft {
	prompt, entryPoint, test := r.text("prompt"), r.text("entry_point"), r.text("test")
	if !pythonName.MatchString(entryPoint) {
		r.fail("entry_point", "%.60q is not the name of a Python function; write it like add", entryPoint)
	}
	if strings.TrimSpace(test) == "" {
		r.fail("test", "it is empty; write Python that defines check(candidate)")
	}
	draft := tasks.Draft{CPUTime: 3 * time.Second, Task: tasks.Task{
		Prompt: prompt,
		Score: tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: entryPoint, Prelude: prompt,
			Tests: test + "\ncheck(" + entryPoint + ")\n",
		},
	}}
	if r.has("canonical_solution") {
		draft.Solution = r.text("canonical_solution")
	}
	return draft
}
