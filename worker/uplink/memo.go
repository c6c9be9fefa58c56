package uplink

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/fleetwire"
)

// Agree returns the fleet's value for q's Key, or the failure that stands for q's Scope. If there is
// neither, one worker calls work while the others wait. After an error from work, the next one tries.
func (s *Supply) Agree(ctx context.Context, q fleetwire.Question, work func() (fleetwire.Answer, error)) (fleetwire.Answer, error) {
	q.Holder = rand.Text()
	for pause := 50 * time.Millisecond; ; pause = min(pause*3/2, 3*time.Second) {
		answer, err := s.ask(ctx, q)
		if err != nil || answer.Value != "" || answer.Failure != "" {
			return answer, err
		}
		if answer.Lease > 0 {
			q.Lost = "" // forgotten by now, and it may be just what work gives again
			return s.hold(ctx, q, answer.Lease, work)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return answer, ctx.Err()
		}
	}
}

// hold renews a claim while work runs, and then ends it.
func (s *Supply) hold(ctx context.Context, q fleetwire.Question, lease time.Duration, work func() (fleetwire.Answer, error)) (fleetwire.Answer, error) {
	working, stop := context.WithCancel(ctx)
	defer stop()
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for {
			select {
			case <-time.After(lease / 4):
				_, _ = s.ask(working, q) // a claim that is lost costs only a second build
			case <-working.Done():
				return
			}
		}
	})
	found, err := work()
	stop()
	renewing.Wait()

	q.Done = true
	if err != nil {
		// This only spares the others the rest of the lease.
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = s.ask(brief, q)
		return fleetwire.Answer{}, err
	}
	q.Value, q.Failure = found.Value, found.Failure
	return s.ask(ctx, q)
}

func (s *Supply) ask(ctx context.Context, q fleetwire.Question) (answer fleetwire.Answer, err error) {
	err = s.persist(ctx, func(ctx context.Context, _ func()) error {
		return s.client.Call(ctx, http.MethodPost, fleetwire.MemoPath, q, &answer)
	})
	if err != nil {
		return answer, fmt.Errorf("ask the farm what other hosts have built: %w", err)
	}
	return answer, nil
}
