package worker

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

func TestWorkerKeepsABacklogOnlyOfQuickRollouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, next := &Worker{Offer: bus.Offer{Slots: 1}}, int64(0)
		var running *claim
		w.desk.open(t.Context(), 1, func(c *claim) {
			if running != nil {
				t.Fatal("two rollouts share the slot")
			}
			running = c
		})
		give := func(n int) {
			for range n {
				w.desk.follow(bus.Orders{Start: []bus.Work{{Ref: bus.Ref{Index: next}}}})
				next++
			}
		}
		finish := func(took time.Duration) {
			running.took = took
			running = w.desk.finish(running, true, nil)
		}
		want := func(when string, news bool, ahead, done, returned int) {
			t.Helper()
			got := len(w.desk.news) > 0
			if got {
				<-w.desk.news
			}
			if r := w.nextReport(false); got != news || r.Ahead != ahead || len(r.Done) != done || len(r.Returned) != returned {
				t.Fatalf("%s: news is %v, and the report %+v", when, got, r)
			}
		}

		for range 9 {
			give(1)
			finish(time.Millisecond)
		}
		want("after quick rollouts", true, aheadPerSlot, 9, 0)
		give(5)
		finish(time.Millisecond)
		want("with an ample backlog", false, aheadPerSlot, 1, 0)
		w.desk.follow(bus.Orders{Stop: []bus.Ref{{Index: next - 1}}})
		want("when one that waits is stopped", true, aheadPerSlot, 0, 1)
		time.Sleep(overdue)
		synctest.Wait()
		want("behind a slow rollout", true, 0, 0, 2)
		finish(overdue)
		want("after it", true, 0, 1, 0)
		give(3)
		w.desk.drain()
		want("on draining", true, 0, 0, 2)
		if finish(0); running != nil || len(w.desk.held) > 0 {
			t.Errorf("it still holds %v", w.desk.held)
		}
	})
}
