package live

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker"
)

const (
	defaultLifetime = time.Hour
	defaultIdle     = 10 * time.Minute
	// maxGraves bounds the ended sandboxes that a worker can still say something of.
	maxGraves = 1 << 14
	// gradeKept is how long the grade that ended a sandbox can be asked for again.
	gradeKept = 10 * time.Minute
)

// box is a sandbox as its client knows it: one id, through any number of restores.
type box struct {
	host      *Host
	id, owner string
	unreserve func()

	mu sync.Mutex
	// state is nil while the sandbox starts.
	state            *state
	labels           map[string]string
	created, expires time.Time
	lifetime, idle   time.Duration
	// calls counts those under way, and used is when the last one ended.
	calls  int
	used   time.Time
	reaper *time.Timer
	ended  error
}

// state is a box between two restores.
type state struct {
	live *worker.Live
	// origin is what it was thawed from, or nil.
	origin *capture
	// life ends with the state, and its cause is fit for a client.
	life   context.Context
	cancel context.CancelCauseFunc
	gate   *semaphore.Weighted
	// grading is taken before the gate, so that a repeated score waits for the first however long that takes.
	grading *semaphore.Weighted
	jobs    background
}

func (h *Host) newState(live *worker.Live, origin *capture) *state {
	s := &state{live: live, origin: origin, gate: semaphore.NewWeighted(everyCall), grading: semaphore.NewWeighted(1)}
	s.life, s.cancel = context.WithCancelCause(h.ctx)
	return s
}

func (s *state) close(cause error) {
	s.cancel(cause)
	s.jobs.stopTimers()
	s.live.Close()
	if s.origin != nil {
		s.origin.release()
	}
}

// place takes room for a sandbox. The caller then calls begin or abandon.
func (h *Host) place(id, owner string) (*box, error) {
	if id == "" {
		id = livewire.NewID("local")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sandboxes[id] != nil || h.graves.byID[id] != nil {
		return nil, livewire.Invalid.Errorf("the id %s is taken", id)
	} else if len(h.sandboxes) >= h.MaxSandboxes {
		return nil, livewire.NoRoom.Errorf("the worker has the %d sandboxes that it may; destroy some, or try again", h.MaxSandboxes)
	}
	unreserve, ok := func() {}, false
	if h.ctx.Err() == nil {
		unreserve, ok = h.Reserve()
	}
	if !ok {
		return nil, livewire.NoRoom.Errorf("the worker is stopping, and starts no more sandboxes")
	}
	b := &box{host: h, id: id, owner: owner, unreserve: unreserve}
	h.sandboxes[id] = b
	h.open.Add(1)
	return b, nil
}

// abandon gives up the place of a sandbox that never began.
func (b *box) abandon() {
	b.host.mu.Lock()
	delete(b.host.sandboxes, b.id)
	b.host.mu.Unlock()
	b.unreserve()
	b.host.open.Done()
}

func (b *box) begin(s *state, terms livewire.SandboxTerms) {
	b.mu.Lock()
	now := time.Now()
	b.state, b.labels, b.lifetime, b.idle = s, terms.Labels, terms.Lifetime.Or(defaultLifetime), terms.IdleTimeout.Or(defaultIdle)
	b.created, b.used, b.expires = now, now, now.Add(b.lifetime)
	b.reaper = time.AfterFunc(min(b.lifetime, b.idle), b.reap)
	b.mu.Unlock()
	if b.host.ctx.Err() != nil { // Close has passed it over
		b.end(endedLost, errStopped)
	}
}

// reap ends the sandbox if its time has come, and otherwise sees to being called again.
func (b *box) reap() {
	b.mu.Lock()
	left, idleLeft := time.Until(b.expires), b.idle
	if b.calls == 0 {
		idleLeft -= time.Since(b.used)
	}
	if b.ended == nil && min(left, idleLeft) > 0 {
		b.reaper.Reset(min(left, idleLeft))
	}
	b.mu.Unlock()
	if left <= 0 {
		b.end(endedExpired, livewire.SandboxEnded.Errorf("the sandbox's lifetime ran out; create another, with a longer lifetime"))
	} else if idleLeft <= 0 {
		b.end(endedIdle, livewire.SandboxEnded.Errorf("the sandbox was destroyed after %v without a call; create another, with a longer idle_timeout", b.idle))
	}
}

func (b *box) enter() (*state, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended != nil {
		return nil, b.ended
	} else if b.state == nil {
		return nil, livewire.NoSandbox(b.id)
	}
	b.calls++
	return b.state, nil
}

func (b *box) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls, b.used = b.calls-1, time.Now()
}

// end destroys a sandbox that has begun. Later calls get cause.
func (b *box) end(reason string, cause error) { b.endIn(nil, reason, cause, nil) }

// endIn is end, unless the sandbox has been restored since it was in the given state.
func (b *box) endIn(in *state, reason string, cause error, grade *livewire.SandboxGrade) {
	b.mu.Lock()
	s := b.state
	if b.ended != nil || s == nil || in != nil && in != s {
		b.mu.Unlock()
		return
	}
	b.ended = cause
	b.reaper.Stop()
	b.mu.Unlock()

	h := b.host
	h.mu.Lock()
	h.bury(b.id, &grave{b.owner, cause, grade})
	h.mu.Unlock()
	s.close(cause)
	h.metrics.ended.WithLabelValues(reason).Inc()
	b.abandon()
}

// describe fails for a sandbox that is starting or has ended.
func (b *box) describe() (livewire.Sandbox, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended != nil {
		return livewire.Sandbox{}, b.ended
	} else if b.state == nil {
		return livewire.Sandbox{}, livewire.NoSandbox(b.id)
	}
	info, task, labels := b.state.live.Info(), b.state.live.Task(), b.labels
	if labels == nil {
		labels = map[string]string{}
	}
	return livewire.Sandbox{
		ID: b.id, Owner: b.owner, Worker: livewire.WorkerOf(b.id), Runtime: info.Runtime, Carries: b.state.carries(), Workdir: info.Workdir,
		TaskID: task.ID, Prompt: task.Prompt, Labels: labels,
		CreatedAt: b.created.UTC(), ExpiresAt: b.expires.UTC(), IdleTimeout: livewire.Seconds(b.idle.Seconds()),
	}, nil
}

func (s *state) carries() string {
	if s.live.Info().CapturesMemory {
		return livewire.CarriesMemory
	}
	return livewire.CarriesFiles
}

// grave is what is known of a sandbox that has ended.
type grave struct {
	owner string
	cause error
	grade *livewire.SandboxGrade
}

type graveyard struct {
	byID  map[string]*grave
	order []string
}

// bury needs h.mu.
func (h *Host) bury(id string, g *grave) {
	yard := &h.graves
	if yard.byID == nil {
		yard.byID = map[string]*grave{}
	}
	if yard.byID[id], yard.order = g, append(yard.order, id); len(yard.order) > maxGraves {
		delete(yard.byID, yard.order[0])
		yard.order = yard.order[1:]
	}
	if g.grade != nil {
		time.AfterFunc(gradeKept, func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			g.grade = nil
		})
	}
}
