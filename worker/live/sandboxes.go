package live

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/tasks"
)

// find returns the sandbox that the request names, or why there is none.
func (h *Host) find(r *request) (*box, error) {
	id := r.PathValue("id")
	h.mu.Lock()
	defer h.mu.Unlock()
	if g := h.graves.byID[id]; g != nil && r.mayHave(g.owner) {
		return nil, g.cause
	} else if b := h.sandboxes[id]; b != nil && r.mayHave(b.owner) {
		return b, nil
	}
	return nil, livewire.NoSandbox(id)
}

func (h *Host) census(r *request) error {
	var ids []string
	if err := r.decode(&ids); err != nil {
		return err
	}
	alive := map[string]bool{}
	h.mu.Lock()
	for _, id := range ids {
		if ended := h.graves.byID[id] != nil; ended || h.sandboxes[id] != nil {
			alive[id] = !ended
		}
	}
	h.mu.Unlock()
	return r.reply(http.StatusOK, alive)
}

func (h *Host) create(r *request) error {
	var order livewire.Order
	if err := r.decode(&order); err != nil {
		return err
	} else if err := order.CheckSource(); err != nil {
		return err
	}
	b, err := h.place(order.ID, r.user)
	if err != nil {
		return err
	}
	r.letGo() // the places bound what is held from here on, which may be for a long build
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	defer context.AfterFunc(r.Context(), cancel)()
	s, err := h.start(ctx, r, order)
	if err != nil {
		b.abandon()
		return explain(err)
	}
	b.begin(s, order.SandboxTerms)
	return b.show(r, http.StatusCreated)
}

func (h *Host) start(ctx context.Context, r *request, order livewire.Order) (_ *state, err error) {
	switch {
	case order.Snapshot != "":
		return h.thawSnapshot(ctx, r, order.Snapshot)
	case order.Rollout != nil:
	case order.Taskset != "":
		return nil, livewire.Invalid.Errorf("task sets need a farm; give the task itself")
	default:
		if order.Rollout, err = order.Inline(ctx); err != nil {
			return nil, err
		}
	}
	// An image's tag keeps its meaning for a day, and a build that failed is tried again after a minute.
	rollout, now := *order.Rollout, time.Now().UTC()
	rollout.JobID, rollout.Generation = "live-"+now.Format(time.DateOnly)+"-"+r.user, now.Unix()/60
	rollout.Owner = r.user
	live, err := h.Runner.Open(ctx, rollout)
	if err != nil {
		return nil, err
	}
	return h.newState(live, nil), nil
}

func (b *box) show(r *request, status int) error {
	description, err := b.describe()
	if err != nil {
		return err
	}
	return r.reply(status, description)
}

func (h *Host) get(r *request) error {
	b, err := h.find(r)
	if err != nil {
		return err
	}
	return b.show(r, http.StatusOK)
}

func (h *Host) list(r *request) error {
	h.mu.Lock()
	all := slices.Collect(maps.Values(h.sandboxes))
	h.mu.Unlock()
	list := livewire.SandboxList{Sandboxes: []livewire.Sandbox{}}
	for _, b := range all {
		if description, err := b.describe(); err == nil && r.sees(b.owner) {
			description.Prompt = ""
			list.Sandboxes = append(list.Sandboxes, description)
		}
	}
	return r.reply(http.StatusOK, list)
}

func (h *Host) destroy(r *request) error {
	b, err := h.find(r)
	if livewire.SandboxNotFound.Has(err) {
		return err
	} else if err == nil {
		b.end(endedDestroyed, livewire.SandboxEnded.Errorf("the sandbox was destroyed; create another"))
	}
	return r.done()
}

func (r *request) lifetime() (livewire.Seconds, error) {
	var asked livewire.LifetimeRequest
	if err := r.decode(&asked); err != nil {
		return 0, err
	}
	return asked.Lifetime, asked.Lifetime.Check("lifetime")
}

func keepAlive(c *call) error {
	lifetime, err := c.lifetime()
	if err != nil {
		return err
	}
	if b := c.box; lifetime > 0 {
		b.mu.Lock()
		b.expires = time.Now().Add(lifetime.Or(0))
		b.mu.Unlock()
		b.reap()
	}
	return c.box.show(c.request, http.StatusOK)
}

func (h *Host) score(r *request) error {
	var asked livewire.GradeRequest
	completion, err := "", r.decode(&asked)
	if err != nil {
		return err
	} else if len(asked.Completion) > 0 && string(asked.Completion) != "null" {
		if completion, err = datasets.InlineCompletion(asked.Completion); err != nil {
			return livewire.Invalid.Errorf("completion: %v", err)
		}
	}
	var grade *livewire.SandboxGrade
	err = h.use(r, func(c *call) error {
		if c.live.Task().Score.Type == "" {
			return livewire.Invalid.Errorf("the sandbox has no grader; create it from a task")
		} else if err := c.grading.Acquire(c.ctx, 1); err != nil {
			return err
		}
		defer c.grading.Release(1)
		return c.alone(func(ctx context.Context) error {
			row, spent, err := c.live.Score(ctx, completion)
			if err == nil {
				grade = gradeOf(row, spent)
			}
			if spent { // before any other call can get in
				c.box.endIn(c.state, endedScored, livewire.SandboxEnded.Errorf("the sandbox was graded in place, which ends it; create another"), grade)
			}
			return err
		})
	})
	if livewire.SandboxEnded.Has(err) { // the first answer may have been lost
		h.mu.Lock()
		if g := h.graves.byID[r.PathValue("id")]; g != nil && g.grade != nil {
			grade, err = g.grade, nil
		}
		h.mu.Unlock()
	}
	if err != nil {
		return err
	}
	return r.reply(http.StatusOK, grade)
}

func gradeOf(row tasks.Result, ended bool) *livewire.SandboxGrade {
	return &livewire.SandboxGrade{
		TaskID: row.TaskID, Status: row.Status, Reward: row.Reward, Passed: row.Passed, Verdict: row.Verdict, Error: row.Error,
		GraderOutput: row.GraderOutput, Tests: append([]tasks.Test{}, row.Tests...), Metrics: append([]tasks.Metric{}, row.Metrics...),
		ScoreMS: row.AgentMS + row.ForkMS + row.ScoreMS, Ended: ended,
	}
}
