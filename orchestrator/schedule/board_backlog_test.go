package schedule

import (
	"testing"

	"github.com/rollfarm/rollfarm/internal/bus"
)

func TestBacklogsAreFilledLast(t *testing.T) {
	for name, test := range map[string]struct {
		rollouts    int64
		capped      bool
		quick, idle int
	}{
		"a large job fills them":          {100, false, 6, 8},
		"free slots come first":           {9, false, 2, 7},
		"a job at its limit rules it out": {100, true, 2, 7},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			b.add("idle", 8)
			if test.capped {
				b.post(demandOf("capped", 2, bus.Terms{Concurrency: 1}))
				b.holding["idle"] = nil
				b.pass(tick)
			}
			b.add("quick", 2)
			b.report("quick", bus.Report{Room: 2, Ahead: 4})
			b.post(demandOf("job", test.rollouts, bus.Terms{}))
			if quick, idle := len(b.holding["quick"]), len(b.holding["idle"]); quick != test.quick || idle != test.idle {
				t.Errorf("the hosts got %d and %d, want %d and %d", quick, idle, test.quick, test.idle)
			}
			for _, w := range b.workers() {
				if w.Running > w.Slots {
					t.Errorf("%s runs %d in %d slots", w.Name, w.Running, w.Slots)
				}
			}
		})
	}
}
