package api

import (
	"cmp"
	"context"
	"io"
	"net/http"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

const (
	// compilingCost is what a small text may grow to through its aliases and defaults.
	compilingCost = 48 << 20
	// readingCost is what it takes to read a job's parts.
	readingCost = 32 << 20
)

type releaseKey struct{}

// withinBudget runs next only while the memory for its request is free. The body is on disk
// before that, and the answer after, so a slow client holds up no other.
func (s *server) withinBudget(rule rule, next http.Handler) http.Handler {
	return fallible(s, func(w http.ResponseWriter, r *http.Request) error {
		ctx := r.Context()
		if r.ContentLength == 0 && rule.cost == 0 {
			next.ServeHTTP(w, r)
			return nil
		}
		body, err := budget.Receive(s.SpoolDir, r.Body)
		if err != nil {
			return err
		}
		defer body.Close()
		if err := body.Check(); err != nil && !rule.anyText {
			return tooCostly(err)
		}
		release, err := cmp.Or(rule.budget, s.Budget).Hold(ctx, access.From(ctx).User, rule.cost+body.Cost())
		if err != nil {
			return err
		}
		defer release()
		answer := &heldAnswer{ResponseWriter: w, kept: &scratch.Spool{Dir: s.SpoolDir}, release: release}
		defer answer.kept.Close()
		r = r.WithContext(context.WithValue(ctx, releaseKey{}, release))
		r.Body = receivedBody{body.Open()}
		next.ServeHTTP(answer, r)
		if answer.err != nil {
			return answer.err
		}
		answer.send()
		return nil
	})
}

func tooCostly(err error) error {
	return asModel(livewire.TooLarge.Errorf("the body is refused: %v", err))
}

// letGo gives back the request's memory early, before its handler waits for something slow.
func letGo(ctx context.Context) {
	if release, ok := ctx.Value(releaseKey{}).(func()); ok {
		release()
	}
}

// receivedBody is what withinBudget gives a handler.
type receivedBody struct{ *io.SectionReader }

func (receivedBody) Close() error { return nil }

// heldAnswer keeps what is written until it is sent.
type heldAnswer struct {
	http.ResponseWriter
	release func()
	status  int
	kept    *scratch.Spool
	err     error
	sent    bool
}

func (a *heldAnswer) WriteHeader(status int) { a.status = cmp.Or(a.status, status) }

func (a *heldAnswer) Write(data []byte) (int, error) {
	if a.sent {
		return a.ResponseWriter.Write(data)
	} else if a.err == nil {
		_, a.err = a.kept.Write(data)
	}
	return len(data), nil
}

// Flush is for an answer that turns out to be a stream.
func (a *heldAnswer) Flush() {
	if a.err == nil {
		a.send()
		_ = http.NewResponseController(a.ResponseWriter).Flush()
	}
}

func (a *heldAnswer) send() {
	if a.sent {
		return
	}
	a.release()
	a.sent = true
	a.ResponseWriter.WriteHeader(cmp.Or(a.status, http.StatusOK))
	if _, err := io.Copy(a.ResponseWriter, io.LimitReader(a.kept.Open(), a.kept.Size())); err != nil {
		panic(http.ErrAbortHandler) // or the client would take a part for the whole
	}
}
