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
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/tasks"
)

// logPatience is how long a row waits for NATS before the call fails.
const logPatience = 30 * time.Second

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
			err := c.earlier(ctx, i, func(row tasks.Result) error { return c.deliver(i, row, emit) })
			if errors.Is(err, errUnscored) {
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

// earlier passes to use the row that the item got in an earlier call with the same key.
func (c *Call) earlier(ctx context.Context, i int, use func(tasks.Result) error) error {
	if !c.repeated {
		return errUnscored
	}
	release, err := c.holdRow(ctx, c.items[i])
	if err != nil {
		return err
	}
	defer release()
	row, err := c.rows.Get(ctx, i)
	if errors.Is(err, fs.ErrNotExist) {
		return errUnscored
	} else if err != nil {
		return err
	}
	return use(row)
}

// holdRow waits until a row that repeats the item's bulk may be in memory.
func (c *Call) holdRow(ctx context.Context, it item) (release func(), err error) {
	return c.passing.Hold(ctx, c.party.who.User, budget.Cost(it.completion.Size()+it.task.metadata.Size()))
}

func (c *Call) grade(ctx, running context.Context, i int, e *errand, at *slot, emit func(Result)) error {
	var unkept error
	err := e.run(running, at, func(worker string) error {
		waited := time.Since(c.began)
		return c.send(running, e, worker, c.items[i], func(answer io.Reader, size int64) error {
			release, err := c.passing.Hold(running, c.party.who.User, budget.Cost(size))
			if err != nil {
				return err
			}
			defer release()
			var row tasks.Result
			text := make([]byte, size)
			if _, err := io.ReadFull(answer, text); err != nil {
				return brokeOff(err)
			} else if err := json.Unmarshal(text, &row); err != nil {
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

func (c *Call) send(ctx context.Context, e *errand, worker string, it item, use func(io.Reader, int64) error) error {
	t := it.task
	head, err := json.Marshal(lanewire.Item{
		Scope: t.scope, Sample: it.sample, Seed: it.seed(), GraderSeed: t.graderSeed,
		Completion: it.completion.Size(), Task: t.digest,
	})
	if err != nil {
		return err
	}
	post := func(task span) error {
		body := io.MultiReader(bytes.NewReader(append(head, '\n')), scratch.Reread(it.completion),
			scratch.Reread(task))
		size := int64(len(head)+1) + it.completion.Size() + task.Size()
		if size <= 2*lanewire.SentAlways { // it then travels with its header
			whole := make([]byte, size)
			if _, err := io.ReadFull(body, whole); err != nil {
				return err
			}
			body = bytes.NewReader(whole)
		}
		return e.post(ctx, worker, lanewire.ScorePath, body, size, use)
	}
	if t.text.Size() > lanewire.SentAlways {
		err := post(io.NewSectionReader(t.text, 0, 0))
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
	release, err := c.holdRow(ctx, it)
	if err != nil {
		return err
	}
	defer release()
	completion, err := scratch.ReadAll(it.completion)
	metadata, failed := scratch.ReadAll(it.task.metadata)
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
		first, err := c.rows.Add(ctx, i, row, c.request.Step)
		if err == nil {
			return c.deliver(i, first, emit)
		} else if ctx.Err() != nil || errors.Is(err, bus.ErrBadResult) || time.Since(began) > logPatience {
			return err
		}
	}
}

func (c *Call) deliver(i int, row tasks.Result, emit func(Result)) error {
	object := append(jsonio.Object{{Key: "index", Value: i}, {Key: "step", Value: c.request.Step}},
		datasets.RowEncoder{}.Object(row)...)
	at, err := c.output.Add(func(w io.Writer) error { return jsonio.Encode(w, object) })
	if err == nil {
		emit(Result{i, at.Size(), at})
	}
	return err
}
