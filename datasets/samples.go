package datasets

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

var (
	sampleIDColumns = []string{"task_id", "instance_id", "problem_id", "id"}
	// SWE-bench's predictions have model_patch, and EvalPlus's samples solution.
	completionColumns = []string{"completion", "model_patch", "solution"}
)

func (c *compiler) readSamples(ctx context.Context) (err error) {
	file := c.job.Samples
	if file == nil {
		return nil
	}
	idColumns := sampleIDColumns
	if d := c.job.Dataset; d != nil && d.Columns["id"] != "" {
		idColumns = slices.Insert(slices.Clone(idColumns), 1, d.Columns["id"])
	}
	c.eachRecord(*file, columnSet{}.add(idColumns...).add(completionColumns...), func(r *record) bool {
		sample := spooledSample{taskID: sampleID(r, idColumns), completion: sampleCompletion(r), line: uint32(r.at.Line)}
		if sample.metadata = r.rest(); !c.faults.add(r.err) {
			e := c.ids.entry(sample.taskID)
			sample.file = c.ids.fileNumber(r.at.File)
			e.lastSample, err = c.samples.add(sample, e.lastSample)
		}
		err = cmp.Or(err, ctx.Err())
		return err == nil
	})
	if c.unmatched = int(c.ids.count); c.unmatched == 0 && len(c.faults) == 0 {
		c.faults.add(file.At.Errorf("%s has no samples; add rows with task_id and completion", file.Path))
	}
	return err
}

func sampleID(r *record, columns []string) string {
	if column := r.first(columns...); column != "" {
		return r.id(column)
	}
	if r.key == "" {
		r.missing(columns[0])
	}
	return r.key
}

func sampleCompletion(r *record) string {
	column := cmp.Or(r.first(completionColumns...), completionColumns[0])
	if column == "model_patch" { // null when the model gave up
		return r.optional(column)
	}
	value := r.take(column)
	if value != nil && r.untyped {
		if messages := parseStructure(unquote(value)); messages != nil && isChat(messages) {
			value = messages
		}
	}
	if value != nil && isChat(value) {
		return string(r.canonical(nil, column, value))
	}
	return r.text(column)
}

// isChat reports whether a value is a chat message, or a list of them.
func isChat(value []byte) bool {
	switch value[0] {
	case '[':
		for item := range elements(value) {
			return item[0] == '{' && isChat(item)
		}
	case '{':
		for name := range members(value) {
			if name == "role" || name == "content" {
				return true
			}
		}
	}
	return false
}

// addSampled adds a task with a span for each of its samples.
func (c *compiler) addSampled(ctx context.Context, task tasks.Task, e *idEntry) error {
	ends, err := c.samples.chain(c.match(e))
	switch {
	case err != nil:
		return err
	case len(ends) == 0:
		c.unsampled.add(task.ID)
		return nil
	case int64(len(ends)) > plan.MaxSamples/c.job.Rollouts:
		c.faults.add(c.job.Samples.At.Errorf("task %q would have more than %d rollouts; lower rollouts", task.ID, int64(plan.MaxSamples)))
		return nil
	}
	c.added++
	if err := c.plan.AddTask(task); err != nil {
		return err
	}
	for _, end := range ends {
		sample, err := c.samples.read(end)
		if err == nil {
			err = c.plan.AddSpan(ctx, plan.Span{Count: c.job.Rollouts, Completion: sample.completion, Metadata: sample.metadata})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// match marks an id's samples as having found their task, and returns the last, or 0.
func (c *compiler) match(e *idEntry) (last int64) {
	if last, e.lastSample = e.lastSample, 0; last != 0 {
		c.unmatched--
	}
	return last
}

func (c *compiler) skipBeyondLimit(id string) {
	if c.unmatched > 0 && c.match(c.ids.entry(id)) != 0 {
		c.beyondLimit.add(id)
	}
}

// accountForSamples reports the samples and the tasks that found no partner.
func (c *compiler) accountForSamples(context.Context) error {
	if c.samples == nil {
		return nil
	}
	for n := uint32(0); c.unmatched > 0 && n < c.ids.count && !c.faults.full(); n++ {
		if last := c.ids.at(n).lastSample; last != 0 {
			if err := c.refuseUnknown(last); err != nil {
				return err
			}
		}
	}
	at := c.job.Samples.At
	if c.unmatched == 0 && c.added == 0 {
		c.faults.add(at.Errorf("every sample is for a task beyond tasks.limit, or without tests; raise the limit"))
	}
	if c.unsampled.count > 0 {
		c.warn("%s: left out %s without a sample: %s", at, c.unsampled.tally(), c.unsampled.examples())
	}
	if c.beyondLimit.count > 0 {
		c.warn("%s: left out the samples of %s beyond tasks.limit: %s", at, c.beyondLimit.tally(), c.beyondLimit.examples())
	}
	return nil
}

func (c *compiler) refuseUnknown(last int64) error {
	ends, err := c.samples.chain(last)
	if err != nil {
		return err
	}
	first, err := c.samples.read(ends[0])
	if err != nil {
		return err
	}
	advice := fmt.Sprintf("use the id of a task, such as %q", c.someIDs[0])
	if nearest := tasks.Nearest(first.taskID, c.someIDs); nearest != "" {
		advice = fmt.Sprintf("did you mean %q?", nearest)
	}
	row := tasks.Position{File: c.ids.files[first.file-1], Line: int(first.line), Key: "task_id"}
	c.faults.add(row.Errorf("no task has the id %.100q; %s", first.taskID, advice))
	return nil
}
