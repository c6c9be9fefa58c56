package lane

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// sentAlways is the size up to which sending a task costs less than asking whether a worker has it.
	sentAlways = 32 << 10
	// logPatience is how long a row waits for NATS before the call fails.
	logPatience = 30 * time.Second
)

var errUnscored = errors.New("the item has no row yet")

// Result is an item's row, as JSON. It can be read until its call is closed.
type Result struct {
	Index int
	Size  int64
	io.Reader
}

// Score gives each item's result to emit as it ends, from several goroutines at once.
// It fails only if ctx ends, or a row cannot be kept.
func (c *Call) Score(ctx context.Context, emit func(Result)) error {
	group, ctx := errgroup.WithContext(ctx)
	starting, running := ctx, ctx
	if c.deadline > 0 {
		var cancel func()
		starting, cancel = context.WithDeadline(ctx, c.began.Add(c.deadline))
		defer cancel()
		if !c.request.FinishStarted {
			running = starting
		}
	}
	group.Go(func() error {
		for i := range c.items {
			row, err := c.earlier(ctx, i)
			if err == nil {
				err = c.deliver(i, row, emit)
			} else if errors.Is(err, errUnscored) {
				// One item of each call stands in line.
				task := c.items[i].task
				e := c.newErrand(c.party, task.isolation, task.environment)
				var at *slot
				if at, err = e.take(starting); err != nil {
					err = c.giveUp(ctx, i, e, err, "started", emit)
				} else {
					group.Go(func() error { return c.grade(ctx, running, i, e, at, emit) })
				}
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	return group.Wait()
}

func (c *Call) earlier(ctx context.Context, i int) (tasks.Result, error) {
	if !c.repeated {
		return tasks.Result{}, errUnscored
	}
	row, err := c.scores.Get(ctx, c.logged, i)
	if errors.Is(err, fs.ErrNotExist) {
		err = errUnscored
	}
	return row, err
}

func (c *Call) grade(ctx, running context.Context, i int, e *errand, at *slot, emit func(Result)) error {
	var unkept error
	err := e.run(running, at, func(worker string) error {
		waited := time.Since(c.began)
		return c.send(running, worker, c.items[i], func(answer []byte) error {
			var row tasks.Result
			if err := json.Unmarshal(answer, &row); err != nil {
				return &refusal{reason: "the worker's row cannot be read: " + err.Error()}
			}
			row.QueueMS += float64(waited) / float64(time.Millisecond)
			unkept = c.finish(ctx, i, e, row, emit)
			return nil
		})
	})
	if err != nil {
		return c.giveUp(ctx, i, e, err, "ended", emit)
	}
	return unkept
}

func (c *Call) send(ctx context.Context, worker string, it item, use func([]byte) error) error {
	t := it.task
	head, err := json.Marshal(lanewire.Item{
		Scope: t.scope, Sample: it.sample, Seed: it.seed(), GraderSeed: t.graderSeed, Completion: it.completion.size, Task: t.digest,
	})
	if err != nil {
		return err
	}
	post := func(task span) error {
		body := io.MultiReader(bytes.NewReader(append(head, '\n')), c.input.open(it.completion), c.input.open(task))
		size := int64(len(head)+1) + it.completion.size + task.size
		if size <= 2*sentAlways { // it then travels with its header
			whole := make([]byte, size)
			if _, err := io.ReadFull(body, whole); err != nil {
				return err
			}
			body = bytes.NewReader(whole)
		}
		return c.post(ctx, worker, lanewire.ScorePath, body, size, use)
	}
	if t.text.size > sentAlways {
		err := post(span{})
		if refused, ok := errors.AsType[*refusal](err); !ok || refused.status != lanewire.StatusNeedsTask {
			return err
		}
	}
	return post(t.text)
}

func (it item) seed() int64 { return plan.RolloutSeed(it.task.jobSeed, it.task.id, it.sample) }

// giveUp gives an item a row with no reward, unless its caller is gone.
func (c *Call) giveUp(ctx context.Context, i int, e *errand, reason error, stage string, emit func(Result)) error {
	it := c.items[i]
	release, err := hold(ctx, c.passing, it.completion.size+it.task.metadata.size)
	if err != nil {
		return err
	}
	defer release()
	completion, err := c.input.read(it.completion)
	metadata, failed := c.input.read(it.task.metadata)
	if err = cmp.Or(ctx.Err(), err, failed); err != nil {
		return err
	}
	row := tasks.Result{Status: tasks.StatusError, Error: reason.Error(), Completion: string(completion), Metadata: string(metadata)}
	if c.deadline > 0 && time.Since(c.began) >= c.deadline && (stage == "started" || !c.request.FinishStarted) {
		row.Status, row.Error = tasks.StatusCancelled, fmt.Sprintf("the deadline of %v passed before it %s", c.deadline, stage)
	}
	return c.finish(ctx, i, e, row, emit)
}

// finish has a row in the log before anyone hears of it.
func (c *Call) finish(ctx context.Context, i int, e *errand, row tasks.Result, emit func(Result)) error {
	it := c.items[i]
	row.JobID, row.RolloutID = cmp.Or(c.request.Run, c.logged.ID), fmt.Sprintf("%s-%d", c.logged.ID, i)
	row.TaskID, row.Sample, row.Seed, row.Attempt = it.task.id, it.sample, it.seed(), e.attempt
	c.Lane.items.WithLabelValues(row.Status).Inc()
	if c.request.Run == "" && c.request.Key == "" {
		return c.deliver(i, row, emit)
	}
	defer c.runs.touch(c.logged.Run)
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		first, err := c.scores.Add(ctx, c.logged, i, row, c.request.Step)
		if err == nil {
			return c.deliver(i, first, emit)
		} else if ctx.Err() != nil || errors.Is(err, bus.ErrBadResult) || time.Since(began) > logPatience {
			return err
		}
	}
}

func (c *Call) deliver(i int, row tasks.Result, emit func(Result)) error {
	object, err := datasets.RowEncoder{}.Encode(row, "step", c.request.Step)
	if err != nil {
		return err
	}
	at, err := c.output.add(append(fmt.Appendf(nil, `{"index":%d,`, i), object[1:]...))
	if err == nil {
		emit(Result{i, at.size, &lazy{spool: c.output, at: at}})
	}
	return err
}

// lazy holds on to no memory of a spool that has moved to its file.
type lazy struct {
	spool *spool
	at    span
	from  io.Reader
}

func (l *lazy) Read(data []byte) (int, error) {
	if l.from == nil {
		l.from = l.spool.open(l.at)
	}
	return l.from.Read(data)
}
