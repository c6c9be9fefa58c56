package datasets

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"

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
	job, store, err := parseLocal(ctx, jobPath, text, blobs)
	if err != nil && dataFileName.MatchString(jobPath) {
		return Compiled{}, tasks.Position{File: jobPath}.Errorf("this is data, not a job; write a job file that names it, like `tasks: %s`, with an agent", filepath.Base(jobPath))
	} else if err != nil {
		return Compiled{}, err
	}
	return compileJob(ctx, job, source, store)
}

var dataFileName = regexp.MustCompile(`\.(jsonl|csv|parquet|gz)$`)

func compileJob(ctx context.Context, job *tasks.Job, source []byte, store *localStore) (_ Compiled, err error) {
	c := &compiler{
		job: job, store: store, ids: newIDTable(),
		plan: plan.NewWriter(store.blobs, job.Name, job.Seed, job.Agent),
	}
	defer c.ids.close()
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
	// prompted says that some task is not among the unprompted.
	prompted bool

	job     *tasks.Job
	store   *localStore
	plan    *plan.Writer
	samples *sampleSpool // nil unless the agent is samples
	checker tasks.Checker

	ids       *idTable
	someIDs   []string // the first tasks', to suggest in messages
	added     int      // tasks in the plan
	unmatched int      // ids that have samples, and as yet no task

	unsampled, beyondLimit, untested, unprompted idList

	faults   faultList
	warnings []string
}

// errNoTests marks a task that is left out: published datasets have a few that any program would pass.
var errNoTests = errors.New("the task has no tests")

func (c *compiler) readTasks(ctx context.Context) error {
	dataset := c.job.Dataset
	if dataset == nil {
		for _, task := range c.job.Tasks {
			if err := c.addTask(ctx, tasks.Position{File: c.store.jobPath}, task, nil); err != nil {
				return err
			}
		}
		return nil
	}
	isFolders, err := c.readFolders(ctx, dataset)
	if !isFolders {
		err = c.readTable(ctx, dataset)
	}
	if c.unprompted.count > 0 {
		lack := fmt.Sprintf("the agent gets no prompt in %s: %s; if a column has it, add columns: {prompt: COLUMN}", c.unprompted.tally(), c.unprompted.examples())
		if model := c.job.Agent.Model; model != nil && model.System == "" && !c.prompted {
			c.faults.add(dataset.At.Errorf("%s", lack)) // its zeros would be blamed on a model that was asked nothing
		} else {
			c.warn("%s: %s", dataset.At, lack)
		}
	}
	if c.untested.count > 0 {
		c.warn("%s: left out %s without tests: %s", dataset.At, c.untested.tally(), c.untested.examples())
	}
	if len(c.faults) == 0 && len(c.someIDs) == 0 && c.untested.count > 0 {
		c.faults.add(dataset.At.Errorf("no task of %s has tests; name a dataset that has them", dataset.Path))
	} else if len(c.faults) == 0 && len(c.someIDs) == 0 {
		c.faults.add(dataset.At.Errorf("%s has no tasks; add at least one", dataset.Path))
	}
	return err
}

func (c *compiler) readTable(ctx context.Context, dataset *tasks.Dataset) (err error) {
	var layout *rowLayout
	var rows int64
	c.eachRecord(dataset.DataFile, knownColumns(dataset), func(r *record) bool {
		if layout == nil {
			var unknown error
			if layout, unknown = newRowLayout(c.job, r); c.faults.add(unknown) {
				return false
			}
		}
		id := layout.id(r, rows)
		if rows++; dataset.Limit == 0 || rows <= dataset.Limit {
			task, fault := layout.task(r, id)
			at := r.at
			at.Key = layout.idColumn
			err = cmp.Or(c.store.failure, c.addTask(ctx, at, task, fault))
		} else {
			c.skipBeyondLimit(id)
		}
		err = cmp.Or(err, ctx.Err())
		// Rows past the limit matter only to tell their samples from those of unknown tasks.
		return err == nil && (dataset.Limit == 0 || rows < dataset.Limit || c.unmatched > 0)
	})
	return err
}

// addTask takes what a reader made of the input at a position: a task, or a fault.
func (c *compiler) addTask(ctx context.Context, at tasks.Position, task tasks.Task, fault error) error {
	if fault != nil && !errors.Is(fault, errNoTests) {
		c.faults.add(asInputError(at, fault))
		return nil
	}
	e, repeated := c.ids.claim(task.ID, at)
	if c.faults.add(repeated) {
		return nil
	}
	if fault != nil {
		c.untested.add(task.ID)
		c.match(e)
		return nil
	}
	// A format's reader fills in fields that the decoder never sees, and a server would refuse them later.
	if err := c.checker.Task(&task); err != nil {
		c.faults.add(at.Errorf("%v", err))
		return nil
	}
	if c.job.Dataset != nil && (c.job.Agent.Kind == tasks.AgentCommand || c.job.Agent.Kind == tasks.AgentModel) && task.Prompt == "" && len(task.Steps) == 0 {
		c.unprompted.add(task.ID)
	} else {
		c.prompted = true
	}
	if len(c.someIDs) < 5000 {
		c.someIDs = append(c.someIDs, task.ID)
	}
	if c.samples != nil {
		return c.addSampled(ctx, task, e)
	}
	if err := c.plan.AddTask(task); err != nil {
		return err
	}
	return c.plan.AddSpan(ctx, plan.Span{Count: c.job.Rollouts})
}

// asInputError places an error that has no position yet.
func asInputError(at tasks.Position, err error) error {
	if errors.As(err, new(*tasks.InputError)) {
		return err
	}
	return at.Errorf("%v", explain(err))
}

func (c *compiler) warn(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(c.warnings, warning) {
		c.warnings = append(c.warnings, warning)
	}
}

// faultList gathers faults of the input, as many as are worth reading.
type faultList []error

func (f *faultList) full() bool { return len(*f) >= 10 }

// add reports whether err is a fault. One that is already listed is not listed again.
func (f *faultList) add(err error) bool {
	if err != nil && !f.full() && !slices.ContainsFunc(*f, func(old error) bool { return old.Error() == err.Error() }) {
		*f = append(*f, err)
	}
	return err != nil
}

func parseLocal(ctx context.Context, path string, text []byte, blobs blob.Sink) (*tasks.Job, *localStore, error) {
	store := newLocalStore(ctx, path, blobs)
	job, err := tasks.ParseJob(path, text, store)
	return job, store, cmp.Or(store.failure, err)
}
