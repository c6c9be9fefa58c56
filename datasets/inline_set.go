package datasets

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

// jobOnlyKeys mean nothing to a set of tasks, which may be written as a whole job.
var jobOnlyKeys = []string{"version", "name", "agent", "rollouts"}

// CompileSet compiles tasks that came from elsewhere, as JSON or YAML: a list, one to a
// line, or an object with tasks and their defaults. Errors are as for Compile.
func CompileSet(ctx context.Context, body []byte, blobs blob.Sink) (Compiled, error) {
	at := tasks.Position{File: "the task set"}
	rows, defaults, err := splitSet(at, bytes.TrimPrefix(body, []byte("\uFEFF")))
	if err == nil {
		err = checkCount(at, rows, len(body))
	}
	if err != nil {
		return Compiled{}, err
	}
	in, err := NewInline(at.File, defaults)
	if err != nil {
		return Compiled{}, err
	}
	c := &compiler{job: in.job, ids: newIDTable(), plan: plan.NewWriter(blobs, in.job.Name, in.job.Seed, in.job.Agent)}
	defer c.ids.close()
	whole, position := at, int64(0)
	for row := range rows {
		at := tasks.Position{File: fmt.Sprintf("tasks[%d]", position)}
		task, fault := in.read(at, row, position)
		if err := cmp.Or(c.addTask(ctx, at, task, fault), ctx.Err()); err != nil {
			return Compiled{}, err
		}
		if position++; c.faults.add(c.checkEnvironments(whole, len(body))) || c.faults.full() {
			break
		}
	}
	if len(c.faults) == 0 && len(c.someIDs) == 0 {
		c.faults.add(at.Errorf("it has no task, or none with tests; add at least one"))
	}
	if len(c.faults) > 0 {
		return Compiled{}, errors.Join(c.faults...)
	}
	if c.untested.count > 0 {
		c.warn("left out %s without tests: %s", c.untested.tally(), c.untested.examples())
	}
	digest, manifest, err := c.plan.Close(ctx)
	return Compiled{Digest: digest, Manifest: manifest, Warnings: slices.Concat(in.job.Warnings(), c.warnings)}, err
}

func splitSet(at tasks.Position, body []byte) (rows iter.Seq[json.RawMessage], defaults json.RawMessage, err error) {
	if body = bytes.TrimRightFunc(body, isBlank); len(body) == 0 {
		return nil, nil, at.Errorf(`it is empty; send {"tasks": [...]}`)
	}
	if bytes.HasPrefix(body, []byte("\x1f\x8b")) || bytes.HasPrefix(body, []byte("PAR1")) {
		return nil, nil, at.Errorf("it is gzip or Parquet, and not JSON or YAML; send that file with `rollfarm taskset`")
	}
	if offset, fault := checkJSON(body); fault != nil {
		first, _, _ := bytes.Cut(bytes.TrimSpace(body), []byte("\n"))
		if _, notRow := parseRow(at, first); notRow == nil {
			return jsonLinesOf(body), nil, nil
		}
		if offset > 0 && body[0] == '{' && body[offset] == '{' && json.Valid(body[:offset]) {
			return nil, nil, at.Errorf("its rows have no line feeds between them; with curl, use --data-binary, since -d drops them")
		}
		if len(body) > maxSentText {
			return nil, nil, advance(tasks.Position{File: at.File, Line: 1}, body[:offset]).Errorf("%v; YAML may have %d MiB at most", fault, maxSentText>>20)
		}
		if body, err = tasks.AsJSON(at.File, body, budget.MaxValues(int64(len(body)))); err != nil {
			return nil, nil, err
		}
	}
	if body = bytes.TrimSpace(body); body[0] == '[' {
		return elements(body), nil, nil
	} else if body[0] != '{' {
		return nil, nil, at.Errorf(`expected a list of tasks, or {"tasks": [...]}, found %.40s`, body)
	}
	defaults = []byte("{")
	for name, value := range members(body) {
		switch {
		case name == "tasks" && value[0] != '[':
			return nil, nil, at.Errorf("tasks: expected a list, since a server reads no files; list the tasks, or send them with `rollfarm taskset`")
		case name == "tasks":
			rows = elements(value)
		case !slices.Contains(jobOnlyKeys, name) && !strings.HasPrefix(name, "x-"):
			defaults = append(append(append(appendQuoted(defaults, name), ':'), value...), ',')
		}
	}
	if rows == nil { // a file of one row
		return slices.Values([]json.RawMessage{body}), nil, nil
	}
	return rows, append(bytes.TrimSuffix(defaults, []byte(",")), '}'), nil
}

func jsonLinesOf(body []byte) iter.Seq[json.RawMessage] {
	return func(yield func(json.RawMessage) bool) {
		for line := range bytes.Lines(body) {
			if line = bytes.TrimSpace(line); len(line) > 0 && !yield(line) {
				return
			}
		}
	}
}
