package datasets

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

// Compiled is a job that is stored and ready to run.
type Compiled struct {
	// Digest names the plan. It depends on what the job means, not on where or how it was saved.
	Digest   string
	Manifest *plan.Manifest
	// Source is the job file, byte for byte.
	Source   []byte
	Warnings []string
	// Destinations are those that the job file itself allows anywhere, and no dataset.
	Destinations []tasks.Destination
}

// Compile reads a job file and all that it names into blobs. An error holds a
// *tasks.InputError if, and only if, the input is at fault.
func Compile(ctx context.Context, jobPath string, blobs blob.Sink) (Compiled, error) {
	source, text, err := readText(jobPath)
	if err != nil {
		return Compiled{}, tasks.Position{File: jobPath}.Errorf("%v", explain(err))
	}
	store := newLocalStore(ctx, jobPath, blobs)
	job, err := tasks.ParseJob(jobPath, text, store)
	if err := cmp.Or(store.failure, err); err != nil {
		return Compiled{}, err
	}
	c := &compiler{
		job: job, store: store, lines: map[string]int{},
		plan: plan.NewWriter(blobs, job.Name, job.Seed, job.Agent),
	}
	if job.Samples != nil {
		if c.samples, err = newSampleSpool(); err != nil {
			return Compiled{}, err
		}
		defer c.samples.close()
	}
	for _, step := range []func(context.Context) error{c.readSamples, c.readTasks, c.accountForSamples} {
		if err := step(ctx); err != nil {
			return Compiled{}, err
		}
		if len(c.faults) > 0 {
			return Compiled{}, errors.Join(c.faults...)
		}
	}
	digest, manifest, err := c.plan.Close(ctx)
	if err != nil {
		return Compiled{}, err
	}
	return Compiled{digest, manifest, source, slices.Concat(job.Warnings(), store.warnings, c.warnings), job.Destinations}, nil
}

// compiler's steps put faults of the input in faults, and return any other error.
type compiler struct {
	job     *tasks.Job
	store   *localStore
	plan    *plan.Writer
	samples *sampleSpool // nil unless the agent is samples

	lines       map[string]int // where each task's id was seen
	unsampled   idList
	beyondLimit idList
	faults      faultList
	warnings    []string
}

func (c *compiler) readSamples(ctx context.Context) (err error) {
	file := c.job.Samples
	if file == nil {
		return nil
	}
	eachRecord(c.store.path(file.Path), file.At, &c.faults, func(r *record) bool {
		id, completion := r.id("task_id"), r.text("completion")
		if metadata := r.rest(); !c.faults.add(r.err) {
			err = c.samples.add(id, r.at.Line, completion, metadata)
		}
		err = cmp.Or(err, ctx.Err())
		return err == nil
	})
	if len(c.samples.groups) == 0 && len(c.faults) == 0 {
		c.faults.add(file.At.Errorf("%s has no samples; add rows with task_id and completion", file.Path))
	}
	return err
}

func (c *compiler) readTasks(ctx context.Context) error {
	if c.job.Dataset != nil {
		return c.readDataset(ctx, c.job.Dataset)
	}
	for _, task := range c.job.Tasks {
		c.lines[task.ID] = 0
		if err := c.addTask(ctx, task); err != nil {
			return err
		}
	}
	return nil
}

func (c *compiler) readDataset(ctx context.Context, dataset *tasks.Dataset) (err error) {
	if isFolders, err := c.readFolders(ctx, dataset); isFolders {
		return err
	}
	var layout *format
	var rows int64
	eachRecord(c.store.path(dataset.Path), dataset.At, &c.faults, func(r *record) bool {
		if layout == nil {
			var unknown error
			if layout, unknown = findFormat(dataset.Format, r); c.faults.add(unknown) {
				return false
			}
		}
		id := layout.id(r, rows)
		rows++
		if dataset.Limit == 0 || rows <= dataset.Limit {
			err = c.addRecord(ctx, layout, id, r)
		} else {
			c.skipBeyondLimit(id)
		}
		err = cmp.Or(err, ctx.Err())
		// Rows past the limit matter only to tell their samples from those of unknown tasks.
		wanted := dataset.Limit == 0 || rows < dataset.Limit || c.samples != nil && len(c.samples.groups) > 0
		return err == nil && wanted
	})
	if rows == 0 && len(c.faults) == 0 {
		c.faults.add(dataset.At.Errorf("%s has no tasks; add at least one", dataset.Path))
	}
	return err
}

func (c *compiler) skipBeyondLimit(id string) {
	if c.samples == nil {
		return
	}
	if _, sampled := c.samples.groups[id]; sampled {
		delete(c.samples.groups, id)
		c.beyondLimit.add(id)
	}
}

func (c *compiler) addFolderTask(ctx context.Context, folder *taskFolder, task tasks.Task) error {
	if _, repeated := c.lines[task.ID]; repeated {
		c.faults.add(tasks.Position{File: folder.path}.Errorf("duplicate id %q; give each task its own", task.ID))
		return nil
	}
	c.lines[task.ID] = 0
	return c.addTask(ctx, task)
}

// asInputError places an error that has no position yet.
func asInputError(at tasks.Position, err error) error {
	if errors.As(err, new(*tasks.InputError)) {
		return err
	}
	return at.Errorf("%v", explain(err))
}

func (c *compiler) addRecord(ctx context.Context, layout *format, id string, r *record) error {
	if line, repeated := c.lines[id]; repeated {
		r.fail(layout.idColumn, "duplicate id %q, first used on line %d; give each task its own", id, line)
	} else {
		c.lines[id] = r.at.Line
	}
	draft := layout.draft(r)
	draft.ID, draft.At, draft.Metadata = id, r.at, r.rest()
	if c.faults.add(r.err) {
		return nil
	}
	task, fault := c.job.Resolve(draft)
	if c.faults.add(fault) {
		return nil
	}
	return c.addTask(ctx, task)
}

func (c *compiler) addTask(ctx context.Context, task tasks.Task) error {
	add := func(span plan.Span) error {
		span.Count = c.job.Rollouts
		return c.plan.AddSpan(ctx, span)
	}
	if c.samples != nil {
		group, sampled := c.samples.groups[task.ID]
		if !sampled {
			c.unsampled.add(task.ID)
			return nil
		}
		if group.count > plan.MaxSamples/c.job.Rollouts {
			c.faults.add(c.job.Samples.At.Errorf("task %q would have more than %d rollouts; lower rollouts", task.ID, int64(plan.MaxSamples)))
			return nil
		}
	}
	if err := c.plan.AddTask(task); err != nil {
		return err
	}
	if c.samples != nil {
		return c.samples.take(task.ID, add)
	}
	return add(plan.Span{})
}

// accountForSamples reports the samples and the tasks that found no partner.
func (c *compiler) accountForSamples(context.Context) error {
	if c.samples == nil {
		return nil
	}
	at, unknown := c.job.Samples.At, c.samples.groups
	if len(unknown) > 0 {
		known := slices.Sorted(maps.Keys(c.lines))
		byLine := func(a, b string) int { return unknown[a].firstLine - unknown[b].firstLine }
		for _, id := range slices.SortedFunc(maps.Keys(unknown), byLine) {
			if c.faults.full() {
				break
			}
			advice := fmt.Sprintf("use the id of a task, such as %q", known[0])
			if nearest := tasks.Nearest(id, known); nearest != "" {
				advice = fmt.Sprintf("did you mean %q?", nearest)
			}
			row := tasks.Position{File: c.store.path(c.job.Samples.Path), Line: unknown[id].firstLine, Key: "task_id"}
			c.faults.add(row.Errorf("no task has the id %.100q; %s", id, advice))
		}
	} else if c.unsampled.count == len(c.lines) {
		c.faults.add(at.Errorf("every sample is for a task beyond tasks.limit; raise the limit"))
	}
	if c.unsampled.count > 0 {
		c.warnings = append(c.warnings, fmt.Sprintf("%s: left out %s without a sample: %s", at, c.unsampled.tally(), c.unsampled.examples()))
	}
	if c.beyondLimit.count > 0 {
		c.warnings = append(c.warnings, fmt.Sprintf("%s: left out the samples of %s beyond tasks.limit: %s", at, c.beyondLimit.tally(), c.beyondLimit.examples()))
	}
	return nil
}

// idList counts tasks and remembers the first few.
type idList struct {
	count int
	first []string
}

func (l *idList) add(id string) {
	if l.count++; l.count <= 5 {
		l.first = append(l.first, id)
	}
}

func (l *idList) tally() string {
	if l.count == 1 {
		return "1 task"
	}
	return fmt.Sprintf("%d tasks", l.count)
}

func (l *idList) examples() string {
	s := strings.Join(l.first, ", ")
	if more := l.count - len(l.first); more > 0 {
		s += fmt.Sprintf(" and %d more", more)
	}
	return s
}
