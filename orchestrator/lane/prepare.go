package lane

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
	"github.com/rollfarm/rollfarm/tasks"
)

// maxFaults is how many bad items one answer names.
const maxFaults = 5

// facts is what a server must know of a task to send it.
type facts struct {
	id, digest, environment string
	isolation               tasks.Isolation
	jobSeed, graderSeed     int64
}

// preparedTask is shared between calls.
type preparedTask struct {
	facts
	text, metadata []byte
}

// callTask is one of a call's distinct tasks.
type callTask struct {
	facts
	// first is the first item that has it. inline is a digest of it as it was sent, if it was.
	first  int
	inline string
	scope  lanewire.Scope
	// text is the task as it was sent, and then as a worker gets it.
	text, metadata span
}

func prepare(task *tasks.Task, seed int64) (*preparedTask, error) {
	text, err := jsonio.Marshal(task)
	environment, _ := jsonio.Marshal(&task.Environment) // it is part of the task
	p := &preparedTask{
		facts: facts{id: task.ID, digest: blob.Digest(text), environment: blob.Digest(environment),
			isolation: task.Environment.Isolation, jobSeed: seed},
		text: text, metadata: []byte(task.Metadata),
	}
	scores := []tasks.Score{task.Score}
	for _, step := range task.Steps {
		scores = append(scores, step.Score)
	}
	for _, score := range scores {
		if own := score.Environment; own != nil && !p.isolation.Satisfies(own.Isolation) {
			p.isolation = own.Isolation
		}
	}
	if err == nil {
		p.graderSeed, err = plan.GraderSeed(seed, task)
	}
	return p, err
}

// resolve makes every task ready to send, so that a call with a bad item runs none.
func (c *Call) resolve(ctx context.Context) (err error) {
	r, owner := &c.request, c.party.who.User
	var set *tasksets.Opened
	if r.Taskset != "" {
		if set, err = c.config.Tasksets.Open(ctx, owner, r.Taskset); err != nil {
			return err
		}
	}
	inline, err := datasets.NewInline("defaults", r.Defaults)
	if err != nil {
		return invalid("%v", err)
	}
	hasKeys := bytes.ContainsRune(r.Defaults, '"')
	if hasKeys && len(c.tasks) > 0 && !slices.ContainsFunc(c.tasks, func(t *callTask) bool { return t.inline != "" }) {
		return invalid("defaults: they apply to no item, since a set's tasks are fixed; put them in the set, or remove them")
	}
	defaults := blob.Digest(r.Defaults)
	var faults []error
	for _, t := range c.tasks {
		where := fmt.Sprintf("items[%d]", t.first)
		switch {
		case t.inline != "":
			t.scope = scopeOf(owner, r.Run)
			err = c.fill(t, defaults+t.inline, func() (*preparedTask, error) {
				text, err := scratch.ReadAll(t.text)
				if err != nil {
					return nil, err
				}
				task, err := inline.Task(where+".task", text)
				if err != nil {
					return nil, err
				} else if len(task.ID) > maxID {
					at := tasks.Position{File: where + ".task"}
					return nil, at.Errorf("its id is longer than %d bytes; shorten it", maxID)
				}
				return prepare(&task, inline.Seed())
			})
		case set == nil:
			return invalid("%s.task_id: the call names no taskset; add one, or give the task itself", where)
		case !set.Has(t.id):
			err = tasks.Position{File: where + ".task_id"}.Errorf("%v", set.Check(t.id))
		default:
			t.scope = scopeOf(owner, set.Digest)
			err = c.fill(t, set.Digest+t.id, func() (*preparedTask, error) {
				release, err := c.passing.Hold(ctx, owner, budget.Cost(set.Size(t.id)))
				if err != nil {
					return nil, err
				}
				defer release()
				task, err := set.Task(ctx, t.id)
				if err != nil {
					return nil, err
				}
				return prepare(task, set.Seed)
			})
		}
		if errors.As(err, new(*tasks.InputError)) {
			faults, err = append(faults, err), nil
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		} else if len(faults) == maxFaults {
			break
		}
	}
	if len(faults) > 0 {
		return invalid("%v", errors.Join(faults...))
	}
	samples := map[string]int64{}
	for i := range c.items {
		it := &c.items[i]
		it.sample = samples[it.task.id]
		samples[it.task.id]++
	}
	return nil
}

func (c *Call) fill(t *callTask, key string, read func() (*preparedTask, error)) (err error) {
	p, found := c.prepared.Get(key)
	if !found {
		if p, err = read(); err != nil {
			return err
		}
		c.prepared.Add(key, p, len(p.text)+len(p.metadata)+1024)
	}
	t.facts = p.facts
	if t.text, err = c.input.addBytes(p.text); err == nil {
		t.metadata, err = c.input.addBytes(p.metadata)
	}
	return err
}
