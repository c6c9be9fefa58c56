package budget

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestOneOwnerHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(DefaultSize)
		ctx, cancel := context.WithCancel(t.Context())
		var held atomic.Int64
		ask := func(owner string, cost int64) {
			go func() {
				if release, err := b.Hold(ctx, owner, cost); err == nil {
					held.Add(1)
					<-ctx.Done()
					release()
					release()
				}
			}()
			synctest.Wait()
		}
		for range 10 {
			ask("ann", 100*DefaultSize)
		}
		ask("bob", DefaultSize)
		ask("cat", DefaultSize) // waits for one of the two
		ask("ann", maxLight)
		if held.Load() != 3 {
			t.Errorf("%d hold a part; want one heavy request each of ann and bob, and the light one", held.Load())
		}
		cancel()
		synctest.Wait()
		if len(b.heavy.shares)+len(b.light.shares) > 0 || !b.heavy.all.TryAcquire(DefaultSize) {
			t.Error("something is still held")
		}
	})
}

func TestAllGetTheirTurnWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, random := New(DefaultSize), rand.New(rand.NewPCG(1, 2))
		var inUse atomic.Int64
		var all sync.WaitGroup
		for range 500 {
			owner, cost := string(rune('a'+random.IntN(5))), random.Int64N(DefaultSize/2)>>random.IntN(10)
			work, patience := time.Duration(random.IntN(1000)), time.Duration(random.IntN(100_000))
			all.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				release, err := b.Hold(ctx, owner, cost)
				if err != nil {
					release, _ = b.Hold(t.Context(), owner, cost)
				}
				defer release()
				if inUse.Add(cost) > DefaultSize+DefaultSize/4 {
					t.Error("the budget is overdrawn")
				}
				time.Sleep(work)
				inUse.Add(-cost)
			})
		}
		all.Wait()
	})
}

func TestCostlyBodiesAreRefused(t *testing.T) {
	for text, costly := range map[string]bool{
		"[" + strings.Repeat("1,", freeValues-10) + "1]":                      false,
		"[" + strings.Repeat("1,", 2*freeValues) + "1]":                       true,
		"[" + strings.Repeat(`"`+strings.Repeat(",", 30)+`",`, 150_000) + "]": false,
		`"` + strings.Repeat("é", maxStray) + `"`:                             false,
		`"` + strings.Repeat("\xff", 2*maxStray) + `"`:                        true,
	} {
		body, err := Receive(t.TempDir(), strings.NewReader(text))
		if err != nil {
			t.Fatal(err)
		}
		if err := body.Check(); errors.Is(err, ErrTooCostly) != costly || body.Size() != int64(len(text)) {
			t.Errorf("%.20q of %d bytes: %v", text, body.Size(), err)
		}
		body.Close()
	}
}
