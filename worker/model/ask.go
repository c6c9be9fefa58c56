package model

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"regexp"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
)

const (
	// With the default backoff these come to about 15 seconds, and a minute.
	tries        = 6
	limitedTries = 8
	// quietBackoffs is how long, in backoffs, a limit on rate must let no request of this worker's through to count as an outage.
	quietBackoffs = 120
	// controlBackoffs is how long a control may take: ten minutes, as it may stand in a long queue.
	controlBackoffs = 1200
	// trials is how often a request must fail next to a control that passes, so that chance does not blame the model.
	trials = 3

	// Bounds on an answer's body, in bytes.
	maxBody             = 16 << 20
	maxBodyWithLogprobs = 64 << 20
	maxReason           = 500
)

// tokenField is the one setting in which a control differs, so it cannot show up a fault in that.
var tokenField = regexp.MustCompile(`\bmax_\w*tokens\b`)

// ask returns the model's next reply. It fails with an ending, an *Outage or the context's error.
func (c *conversation) ask(ctx context.Context) (reply, error) {
	if c.Script != nil {
		return c.Script.next(c)
	}
	waiting, cancel := context.WithTimeout(ctx, c.waitLeft)
	defer cancel()
	defer func(start time.Time) { c.waitLeft -= time.Since(start) }(time.Now())

	next, lowered := c.nextRequest(), false
	for trial := 0; ; {
		patience := tries
		if trial > 0 {
			patience = 1
		}
		r, f := c.persist(waiting, next, patience)
		switch {
		case ctx.Err() != nil:
			return r, ctx.Err()
		case f == nil:
			r.maxTokens, r.lowered = next.maxTokens, lowered
			return r, nil
		case f.cause == silent, f.cause == broken && waiting.Err() != nil:
			return r, c.unlessDown(ctx, ending(tasks.AgentEndpointTimeout))
		case f.cause == unreadable:
			return reply{unreadable: true}, nil
		case f.cause == cutShort:
			return r, ending(tasks.AgentTokenLimit)
		case f.cause == tooLarge:
			return r, c.unlessDown(ctx, c.overflow())
		case f.cause == tooLong && next.maxTokens == 0, f.cause == tooLong && c.Model.API == tasks.APICompletions && next.maxTokens == 1:
			return r, ending(tasks.AgentContextLimit)
		case f.cause == tooLong:
			// Servers count the tokens that a reply may take, so there can be room for a shorter one.
			if next.maxTokens, lowered = next.maxTokens/2, true; c.Model.API == tasks.APIChat {
				next.maxTokens = 0 // which means all the room that is left
			}
		// Some servers refuse the model's own call of a tool. Without tools, a first refusal cannot be its doing.
		case f.cause == refused && (c.turn > 0 || len(c.tools) > 0 && !tokenField.MatchString(f.reason)), f.cause == broken:
			if err := c.unlessDown(ctx, nil); err != nil {
				return r, err
			} else if trial++; trial == trials {
				c.Row.Stderr += "rollfarm: the endpoint works, but not on this conversation: " + f.reason + "\n"
				return r, ending(tasks.AgentRejected)
			}
			// Some servers need their own fields back, and some refuse them. The trials take turns.
			if f.cause == refused && len(c.extras) > 0 {
				c.withoutExtras = !c.withoutExtras
				next.messages = c.messages()
			}
		default:
			return r, c.outage(f)
		}
	}
}

// unlessDown sends a control. If the server passes it, the model is to blame, and it returns limit.
func (c *conversation) unlessDown(ctx context.Context, limit error) error {
	bounded, cancel := context.WithTimeout(ctx, controlBackoffs*c.backoff())
	defer cancel()
	_, f := c.persist(bounded, c.control(), 1)
	if f != nil && f.cause == refused && len(c.extras) > 0 && wantsSignature.MatchString(f.reason) {
		_, f = c.persist(bounded, request{c.history[:c.opening], controlTokens}, 1)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case f != nil && f.cause != tooLong && f.cause != unreadable && f.cause != cutShort:
		return c.outage(f)
	}
	return limit
}

func (c *conversation) outage(f *failure) error {
	return &Outage{fmt.Sprintf("the model %.200s at %s gives no reply: %s", c.Model.Name, c.Client, f.reason)}
}

func (c *conversation) backoff() time.Duration { return cmp.Or(c.Backoff, 500*time.Millisecond) }

// persist sends a request until it gets an answer that waiting will not change, and returns the last outcome.
// A request that breaks is sent so many times as patience says.
func (c *conversation) persist(ctx context.Context, r request, patience int) (reply, *failure) {
	var busy *failure
	began := time.Now()
	for try := 1; ; try++ {
		answer, f := c.send(ctx, r)
		if f == nil {
			return answer, nil
		}
		again := false
		switch f.cause {
		case oldTokenField:
			if !c.newTokenField {
				c.newTokenField = true
				continue
			}
			f.cause = refused
		case silent: // the time may have gone on waiting for the server's turn
			f = cmp.Or(busy, f)
		case broken:
			again = try < patience
		case unavailable:
			again, busy = try < tries, f
		case limited:
			// While others get through, this request's turn will come.
			last := c.Client.LastSuccess()
			again, busy = try < limitedTries || last.After(began) && time.Since(last) < quietBackoffs*c.backoff(), f
		}
		wait := egress.Delay(c.backoff(), f.response, min(try, limitedTries-1))
		if again && wait > egress.LongestRetryAfter {
			f.cause, f.reason = hopeless, fmt.Sprintf("%s (and asks to wait %v)", f.reason, wait.Round(time.Second))
		}
		if !again || f.cause == hopeless {
			return reply{}, f
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return reply{}, f
		}
	}
}

// send makes one try.
func (c *conversation) send(ctx context.Context, r request) (_ reply, f *failure) {
	defer func() {
		if f == nil {
			return
		}
		if f.reason = shorten(c.Client.Redact(f.reason), maxReason); ctx.Err() != nil {
			f.cause, f.reason = silent, "it did not answer in time"
		}
	}()
	path, body := c.encode(r)
	response, err := c.Client.Post(ctx, path, body)
	if egress.IsRefusal(err) {
		return reply{}, &failure{cause: hopeless, reason: err.Error()}
	} else if err != nil {
		return reply{}, &failure{cause: broken, reason: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	limit, succeeded := int64(maxBody), response.StatusCode/100 == 2
	if c.Model.Logprobs {
		limit = maxBodyWithLogprobs
	}
	if body, err = io.ReadAll(io.LimitReader(response.Body, limit+1)); !succeeded {
		return reply{}, classify(response, body, nil)
	} else if err != nil {
		return reply{}, &failure{cause: broken, reason: "its answer broke off: " + err.Error()}
	} else if int64(len(body)) > limit {
		return reply{}, &failure{cause: tooLarge, reason: fmt.Sprintf("its answer is larger than %d MiB", limit>>20)}
	}
	answer, err := parseReply(body, c.Model.TopLogprobs)
	if err != nil {
		return reply{}, classify(response, body, err)
	}
	return answer, nil
}
