package schedule

import (
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

func TestTakingOverAStalledJobInterruptsNoRollout(t *testing.T) {
	b := newBench(t)
	b.add("w", 2)
	b.post(demandOf("job", 3, bus.Terms{}))

	b.restart()
	b.post(bus.Demand{Range: bus.Range{Job: "job"}, Stall: "disk full"}) // all that the queue has of the range
	b.add("idle", 3)
	b.pass(10*time.Second, "w", "idle")
	b.post(demandOf("job", 3, bus.Terms{}))
	for range 3 {
		b.pass(10*time.Second, "w", "idle")
	}
	if len(b.stopped) > 0 {
		t.Errorf("stopped %v", b.stopped)
	}
	if got := b.holding["idle"]; len(got) != 1 || got[0].Index != 2 {
		t.Errorf("the idle worker got %v, want only the rollout that no one held", got)
	}
}

func TestALateDemandUsesUpNoQuota(t *testing.T) {
	b := newBench(t)
	b.add("w", 2)
	late := demandOf("job", 1, bus.Terms{Owner: "ann", Quota: 2})
	b.post(late)
	b.post(bus.Demand{Range: late.Range, Terms: late.Terms, Size: 1})
	b.post(late) // from a collector that was given up for dead, while the worker still holds the rollout
	b.end("w", "")
	if job, owner := b.progress("job")[0].Running, b.owners["ann"].running; job != 0 || owner != 0 {
		t.Errorf("with nothing running, the job counts %d and its owner %d", job, owner)
	}
}
