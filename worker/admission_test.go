package worker

import (
	"context"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/worker/host"
)

const mib, gib = 1 << 20, 1 << 30

var oneGiB = amounts{memory: gib}

// room is a host of 8 GiB whose figures and clock the test moves.
type room struct {
	*Admission
	available, diskAvailable int64
	load                     float64
	clock                    time.Time
	readings                 int
}

func newRoom(available int64) *room {
	r := &room{available: available, diskAvailable: 100 * gib, clock: time.Now()}
	r.Admission = newAdmission(gauges{
		memory: func() level {
			r.readings++
			return memoryLevel(host.Memory{Available: r.available, Total: 8 * gib})
		},
		disk: func() level { return level{r.diskAvailable, 256 * mib} },
	}, func() float64 { return r.load }, func() time.Time { return r.clock })
	r.unpaced, r.watching = 100, true // a test calls relieve itself
	return r
}

// fill admits rollouts with a limit of 1 GiB until one does not fit.
func (r *room) fill() (admitted []*ticket) {
	for t := (&ticket{limits: oneGiB}); r.enter(t); t = (&ticket{limits: oneGiB}) {
		admitted = append(admitted, t)
	}
	return admitted
}

func TestAdmissionFollowsMemoryInUse(t *testing.T) {
	r := newRoom(7 * gib)
	expect := func(why string, least, most int) []*ticket {
		t.Helper()
		admitted := r.fill()
		if n := len(admitted); n < least || n > most {
			t.Fatalf("%s: admitted %d, want %d to %d", why, n, least, most)
		}
		return admitted
	}
	running := expect("new forks may take their limit", 6, 6)
	r.clock = r.clock.Add(rampUp)
	running = append(running, expect("they turned out small", 6, 6)...)
	r.clock, r.available = r.clock.Add(rampUp), gib
	expect("they grew", 0, 0)

	for _, done := range running {
		r.leave(done, amounts{memory: 100 * mib})
	}
	r.clock, r.available, r.readings = r.clock.Add(rampUp), 7*gib, 0
	expect("their peak is known", 45, 55)
	if r.readings != 1 {
		t.Errorf("one instant took %d readings", r.readings)
	}
	r.clock = r.clock.Add(rampUp)
	expect("they have yet to reach it", 10, 20)
	r.clock = r.clock.Add(rampUp)
	expect("their peaks would fill the host", 0, 0)
}

func TestAdmissionAlwaysAdmitsOne(t *testing.T) {
	r := newRoom(0)
	leave, err := r.admit(t.Context(), &ticket{limits: amounts{memory: 100 * gib}})
	if err != nil {
		t.Fatal(err)
	}
	brief, cancel := context.WithTimeout(t.Context(), 2*resample)
	defer cancel()
	if _, err := r.admit(brief, &ticket{limits: oneGiB}); err == nil {
		t.Fatal("a full host admitted a second")
	}
	go leave(oneGiB)
	if _, err := r.admit(t.Context(), &ticket{limits: oneGiB}); err != nil {
		t.Fatal(err)
	}
}

func TestAdmissionHoldsThousandsOfSmallForks(t *testing.T) {
	r := newRoom(7 * gib)
	for range 1000 {
		if !r.enter(&ticket{limits: oneGiB}) {
			t.Fatalf("refused with %d running and %d MiB available", len(r.running), r.available/mib)
		}
		r.clock, r.available = r.clock.Add(rampUp), r.available-5*mib
	}
}

func TestAdmissionSpacesStartsOnASaturatedHost(t *testing.T) {
	r := newRoom(7 * gib)
	r.load = 4 * easyLoad
	for range r.unpaced {
		if !r.enter(&ticket{}) {
			t.Fatal("one of the first few had to wait")
		}
		r.clock = r.clock.Add(resample)
	}
	if r.enter(&ticket{}) {
		t.Fatal("one more started at once")
	}
	if !r.enter(&ticket{live: true}) {
		t.Fatal("load kept a live sandbox out")
	}
	if r.clock = r.clock.Add(longestPause); !r.enter(&ticket{}) {
		t.Fatal("others' load kept it out for good")
	}
	for running := range r.running {
		running.idle = func() bool { return true }
	}
	if !r.enter(&ticket{}) {
		t.Fatal("rollouts that only wait held another back")
	}
	clear(r.running)
	r.unpaced = 0
	r.clock, r.load = r.clock.Add(resample), 1
	for range 2 {
		if !r.enter(&ticket{}) {
			t.Fatal("an idle host made them wait")
		}
	}
}

func BenchmarkAdmission(b *testing.B) {
	a := NewAdmission(b.TempDir())
	for b.Loop() {
		leave, _ := a.admit(b.Context(), &ticket{limits: oneGiB})
		leave(amounts{memory: mib})
	}
}
