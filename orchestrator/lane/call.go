package lane

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/tasks"
)

// Call is a request to score that has been checked. Close it when done.
type Call struct {
	*Lane
	party   *party
	began   time.Time
	request ScoreRequest
	// deadline counts from began. Zero means none.
	deadline time.Duration
	items    []item
	tasks    []*callTask
	input    charged
	output   *scratch.Spool

	logged bus.Call
	rows   *bus.CallRows
	// repeated says that some items may have their rows already.
	repeated bool
}

func newParty(who access.Principal) *party {
	return &party{caller: caller{who: who}, stranded: map[tasks.Isolation]time.Time{}}
}

// Accept reads and checks a ScoreRequest, and runs none of it. key is an idempotency key from outside the body.
func (l *Lane) Accept(ctx context.Context, who access.Principal, body io.Reader, key string) (*Call, error) {
	t, err := l.backlog.open(who.User)
	if err != nil {
		return nil, err
	}
	c := &Call{
		Lane: l, party: newParty(who), began: time.Now(), logged: bus.Call{ID: strings.ToLower(rand.Text())},
		input: charged{&scratch.Spool{Dir: l.config.SpoolDir}, t}, output: &scratch.Spool{Dir: l.config.SpoolDir},
	}
	if err = c.read(ctx, body); err == nil {
		err = c.register(ctx, key)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Call) read(ctx context.Context, body io.Reader) error {
	received, err := c.receive(c.input.tab, body)
	if err != nil {
		return err
	}
	defer func() {
		received.Close()
		_ = c.input.tab.add(load{bytes: -received.Size()})
	}()
	if err := received.CheckText(); err != nil {
		return fmt.Errorf("%w: %w", ErrTooLarge, err)
	}
	release, err := c.config.Budget.Hold(ctx, c.party.who.User, received.Cost())
	if err != nil {
		return err
	}
	defer release()
	if c.logged.Fingerprint, err = c.parse(received.Open()); err != nil {
		return err
	}
	if c.deadline, err = parseDeadline(c.request.Deadline); err != nil {
		return err
	}
	if err := c.input.tab.add(load{items: int64(len(c.items))}); err != nil {
		return err
	}
	c.logged.Strands = bus.Strands(len(c.items))
	err = c.resolve(ctx)
	c.request.Defaults, c.request.Deadline = nil, nil // which the budget no longer covers
	return err
}

// register sees that the farm can run the call, and will find its rows again.
func (c *Call) register(ctx context.Context, key string) (err error) {
	r, owner := &c.request, c.party.who.User
	if r.Key = cmp.Or(r.Key, key); r.Key != cmp.Or(key, r.Key) || len(r.Key) > 256 {
		return invalid("give one idempotency key, of up to 256 bytes")
	}
	if r.Run != "" {
		if c.logged.Run, err = c.runs.register(ctx, owner, r.Run); err != nil {
			return err
		}
	}
	if r.Key != "" {
		first, err := c.scores.Claim(ctx, keyOf(owner, r.Key), c.logged)
		if err != nil {
			return err
		} else if first.Fingerprint != c.logged.Fingerprint {
			return ErrKeyReused
		}
		c.logged, c.repeated = first, first.ID != c.logged.ID
	}
	c.rows = c.scores.Rows(c.logged)
	checked := map[tasks.Isolation]bool{}
	for i, it := range c.items {
		if checked[it.task.isolation] {
			continue
		}
		if err := c.earlier(ctx, i, func(tasks.Result) error { return nil }); !errors.Is(err, errUnscored) {
			continue // it needs no worker
		}
		if checked[it.task.isolation], err = true, c.awaitWorker(ctx, it.task.isolation); err != nil {
			return err
		}
	}
	return nil
}

// Streams reports whether the body asks for each result as it ends.
func (c *Call) Streams() bool { return c.request.Stream }

// Len counts the items.
func (c *Call) Len() int { return len(c.items) }

// Close frees what the call holds of the server.
func (c *Call) Close() {
	c.input.Close()
	c.output.Close()
	c.input.tab.close()
}
