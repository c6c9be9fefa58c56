package lane

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	maxAttempts = 4
	// joinPatience is how long a new call waits for a worker, since a server's own joins just after it starts.
	joinPatience = 2 * time.Second
	// strandedPatience is how long a call that has begun waits for one.
	strandedPatience = time.Minute
	// maxAnswer bounds what a worker sends back.
	maxAnswer = 1 << 30
)

// party is a caller with what its errands share.
type party struct {
	caller
	mu sync.Mutex
	// stranded says since when no worker has offered an isolation.
	stranded map[tasks.Isolation]time.Time
}

// errand is one thing for a worker to do, however many tries that takes.
type errand struct {
	*Lane
	claim
	party     *party
	isolation tasks.Isolation
	attempt   int64
}

func (l *Lane) newErrand(p *party, isolation tasks.Isolation, environment string) *errand {
	return &errand{Lane: l, claim: claim{caller: &p.caller, environment: environment}, party: p, isolation: isolation, attempt: 1}
}

// awaitWorker says why no worker can take an isolation.
func (l *Lane) awaitWorker(ctx context.Context, isolation tasks.Isolation) error {
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		if _, err := l.config.Hosts.Suited(ctx, bus.Terms{Isolation: isolation}); err == nil || ctx.Err() != nil || time.Since(began) > joinPatience {
			return err
		}
	}
}

func (e *errand) take(ctx context.Context) (*slot, error) {
	return e.slots.take(ctx, &e.claim, func() ([]schedule.WorkerStatus, error) {
		workers, err := e.config.Hosts.Suited(ctx, bus.Terms{Isolation: e.isolation})
		p := e.party
		p.mu.Lock()
		defer p.mu.Unlock()
		switch since, was := p.stranded[e.isolation]; {
		case err == nil:
			delete(p.stranded, e.isolation)
		case !was:
			p.stranded[e.isolation] = time.Now()
		case time.Since(since) > strandedPatience:
			return nil, err
		}
		return workers, nil
	})
}

// refusal is a worker's answer other than 200.
type refusal struct {
	status int
	reason string
}

func (r *refusal) Error() string { return r.reason }

// run calls try with one worker after another, starting with a slot that it then owns.
func (e *errand) run(ctx context.Context, at *slot, try func(worker string) error) (err error) {
	for {
		err = try(at.worker)
		refused, answered := errors.AsType[*refusal](err)
		draining := answered && refused.status == lanewire.StatusDraining
		switch {
		case err == nil || ctx.Err() != nil:
		case answered && !draining:
			e.slots.doubt(at, 0, lostFor)
		default:
			e.slots.doubt(at, lostFor, doubtedFor)
		}
		if e.slots.release(at); err == nil || ctx.Err() != nil {
			return err
		}
		if e.tried = append(e.tried, at.worker); !draining {
			if e.faults.Inc(); e.attempt == maxAttempts {
				return fmt.Errorf("the farm failed on %d tries, the last on %s: %w", e.attempt, at.name, err)
			}
			e.attempt++
		}
		if at, err = e.take(ctx); err != nil {
			return err
		}
	}
}

// post passes a worker's answer, and its size, to use.
func (e *errand) post(
	ctx context.Context, worker, path string, body io.Reader, size int64, use func(io.Reader, int64) error,
) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+worker+path, body)
	if err != nil {
		return err
	}
	request.ContentLength = size
	request.Header.Set(lanewire.UserHeader, e.party.who.User)
	response, err := e.config.Hosts.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("the worker did not answer: %w", err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK || response.ContentLength < 0 || response.ContentLength > maxAnswer {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 8<<10))
		return &refusal{response.StatusCode, strings.ToValidUTF8(strings.TrimSpace(string(reason)), "")}
	}
	return use(response.Body, response.ContentLength)
}

func brokeOff(err error) error { return fmt.Errorf("the worker's answer broke off: %w", err) }
