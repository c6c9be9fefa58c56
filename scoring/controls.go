package scoring

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
	"github.com/rollfarm/rollfarm/tasks"
)

// A control is a trial of work that the agent had no hand in.

const (
	maxControls      = 8192
	maxControlOutput = 8 << 10
)

// Controls remembers the latest controls, so that each runs once for a task and
// snapshot. It is safe for concurrent use. A nil one remembers nothing.
type Controls struct {
	mu      sync.Mutex
	entries map[string]*remembered
	// order has the oldest key first.
	order []string
}

type remembered struct {
	// turn is held by the one rollout that runs or reads the control.
	turn   chan struct{}
	result *result
}

func (c *Controls) entry(key string) *remembered {
	e := &remembered{turn: make(chan struct{}, 1)}
	if c == nil {
		return e
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.entries[key]; known != nil {
		return known
	}
	if c.entries == nil {
		c.entries = map[string]*remembered{}
	}
	c.entries[key], c.order = e, append(c.order, key)
	if len(c.order) > maxControls {
		delete(c.entries, c.order[0])
		c.order = c.order[1:]
	}
	return e
}

// recall returns the result of the control with that name, running it if no rollout has yet.
func (q *inquiry) recall(ctx context.Context, name string, run func() (result, error)) (result, error) {
	if q.fresh {
		return run()
	}
	if q.key == "" {
		q.key = cache.Digest(q.Setting, q.Task, q.score, q.GraderSeed)
	}
	e := q.Controls.entry(q.key + name)
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return result{}, ctx.Err()
	}
	if e.result != nil {
		return *e.result, nil
	}
	before := q.requests()
	o, err := run()
	if err != nil || ctx.Err() != nil {
		return o, err
	}
	o = o.abridged()
	// A control that used the network may have failed by an outage, which passes.
	if failed := o.troubled() || name == solutionControl && o.Reward == 0; !failed || q.requests() == before {
		e.result = &o
	}
	return o, nil
}

// abridged keeps what a later rollout needs of a control.
func (o result) abridged() result {
	output := excerpt.New(maxControlOutput)
	_, _ = output.Write([]byte(o.Output))
	o.Output, o.Metrics = output.String(), nil
	o.obstacle.problem, o.obstacle.name = strings.Clone(o.obstacle.problem), strings.Clone(o.obstacle.name)
	if i := slices.IndexFunc(o.Tests, isFailure); i >= 0 {
		o.Tests = []tasks.Test{o.Tests[i]}
	} else {
		o.Tests = nil
	}
	if d := o.death; d != nil {
		o.death = &death{verdict: d.verdict, reason: d.reason, violent: d.violent, badReward: d.badReward}
	}
	return o
}

func (q *inquiry) requests() int64 {
	if q.Requests == nil {
		return 0
	}
	return q.Requests()
}

func (q *inquiry) control(ctx context.Context, name string, score tasks.Score, work Work) (result, error) {
	return q.recall(ctx, name, func() (result, error) { return q.try.run(ctx, q.Request, score, work) })
}

func (q *inquiry) untouched(ctx context.Context) (result, error) {
	return q.control(ctx, "untouched", q.score, Work{})
}

// quotedSolution takes the solution for a completion, as a grader that reads only that would want it.
func (q *inquiry) quotedSolution(ctx context.Context) (result, error) {
	if layer.IsDiff(q.Task.Solution) || len(q.Task.SolutionFiles) > 0 {
		return result{}, nil
	}
	return q.control(ctx, "quoted solution", q.score, Work{Completion: q.Task.Solution})
}

const solutionControl = "solution"

// solution tries again after a failure, since one flaky test must not cost a whole task its rewards.
func (q *inquiry) solution(ctx context.Context) (result, error) {
	return q.recall(ctx, solutionControl, func() (result, error) {
		o, err := q.solveOnce(ctx)
		if err == nil && o.Reward == 0 {
			return q.solveOnce(ctx)
		}
		return o, err
	})
}

func (q *inquiry) solveOnce(ctx context.Context) (result, error) {
	work, err := q.Reference(ctx)
	if errors.As(err, new(*TaskError)) {
		return result{obstacle: obstacle{problem: err.Error()}}, nil
	} else if err != nil {
		return result{}, err
	}
	defer work.Changes.Close()
	return q.try.run(ctx, q.Request, q.score, work)
}
