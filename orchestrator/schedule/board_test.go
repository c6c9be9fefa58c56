package schedule

import (
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

// bench plays the workers and the clock.
type bench struct {
	*board
	t       *testing.T
	offers  map[string]bus.Offer
	holding map[string][]bus.Work
	stopped []bus.Ref
	errors  []string
}

func newBench(t *testing.T) *bench {
	b := &bench{t: t, offers: map[string]bus.Offer{}, holding: map[string][]bus.Work{}}
	b.restart()
	return b
}

func (b *bench) restart() {
	b.board = newBoard(Config{Lease: time.Minute, Backoff: time.Second, Log: slog.New(slog.DiscardHandler), Metrics: NewMetrics(nil)}, time.Unix(1e9, 0))
	b.order = func(worker string, orders bus.Orders) {
		b.holding[worker], b.stopped = append(b.holding[worker], orders.Start...), append(b.stopped, orders.Stop...)
	}
	b.giveUp = func(work bus.Work, _, reason string) {
		b.errors = append(b.errors, fmt.Sprint(work.Attempt, " ", reason))
	}
}

func demandOf(id string, size int64, terms bus.Terms) bus.Demand {
	d := bus.Demand{Range: bus.Range{Job: id}, Terms: terms, Size: size}
	for i := range size {
		d.Missing.Add(i)
	}
	return d
}

func (b *bench) post(d bus.Demand) { b.demand(d); b.assign() }

func (b *bench) add(name string, slots int, warm ...string) {
	b.offers[name] = bus.Offer{Name: name, Slots: slots, Runtimes: []bus.Runtime{{Isolation: tasks.IsolationGVisor}}}
	b.beats(name, warm...)
}

func (b *bench) beats(name string, warm ...string) {
	beat := &bus.Beat{Offer: b.offers[name], Warm: warm}
	for _, work := range b.holding[name] {
		beat.Holding = append(beat.Holding, work.Ref)
	}
	b.report(name, bus.Report{Room: beat.Offer.Slots, Beat: beat})
	b.assign()
}

// end finishes a worker's oldest rollout, with a fault unless that is empty.
func (b *bench) end(name, fault string) bus.Work {
	work, r := b.holding[name][0], bus.Report{Room: b.offers[name].Slots}
	if b.holding[name] = b.holding[name][1:]; fault == "" {
		r.Done = []bus.Ref{work.Ref}
	} else {
		r.Faults = []bus.Fault{{Ref: work.Ref, Reason: fault}}
	}
	b.report(name, r)
	b.assign()
	return work
}

// pass lets time go by, in which only the named workers beat.
func (b *bench) pass(d time.Duration, alive ...string) {
	b.now = b.now.Add(d)
	for _, name := range alive {
		b.beats(name)
	}
	b.expire()
	b.assign()
}

func (b *bench) wantShares(want map[string]int) {
	b.t.Helper()
	got := map[string]int{}
	for _, held := range b.holding {
		for _, work := range held {
			got[work.Job]++
		}
	}
	if !maps.Equal(got, want) {
		b.t.Errorf("slots by job: %v, want %v", got, want)
	}
}

func (b *bench) wantReason(job, want string) {
	b.t.Helper()
	if got := b.progress(job)[0].Reason; !strings.Contains(got, want) {
		b.t.Errorf("%s waits because %q, want %q", job, got, want)
	}
}

func (b *bench) turnOver(name string) {
	for range 3 * b.offers[name].Slots {
		b.end(name, "")
	}
}

func TestASmallJobGetsTheNextFreeSlot(t *testing.T) {
	for _, owner := range []string{"ann", "bo"} {
		for _, slots := range []int{1, 50} {
			b := newBench(t)
			b.post(demandOf("huge", 8192, bus.Terms{Owner: "ann"}))
			b.add("w", slots)
			b.post(demandOf("small", 1, bus.Terms{Owner: owner}))
			b.end("w", "")
			if last := b.holding["w"][slots-1]; last.Job != "small" {
				t.Errorf("with %d slots, %s's small job came after %v", slots, owner, last)
			}
		}
	}
}

func TestSharesPrioritiesAndQuotas(t *testing.T) {
	b := newBench(t)
	b.add("w", 12)
	b.post(demandOf("a1", 999, bus.Terms{Owner: "ann"}))
	b.post(demandOf("a2", 999, bus.Terms{Owner: "ann"}))
	b.post(demandOf("b1", 999, bus.Terms{Owner: "bo", Priority: -5}))
	b.turnOver("w")
	b.wantShares(map[string]int{"a1": 3, "a2": 3, "b1": 6})

	b.post(demandOf("urgent", 999, bus.Terms{Owner: "ann", Priority: 9, Concurrency: 4}))
	b.turnOver("w")
	b.wantShares(map[string]int{"urgent": 4, "a1": 1, "a2": 1, "b1": 6})

	b = newBench(t)
	b.add("w", 12)
	b.post(demandOf("c1", 999, bus.Terms{Owner: "cy", Quota: 2, Priority: 1}))
	b.post(demandOf("c2", 999, bus.Terms{Owner: "cy", Quota: 2}))
	b.turnOver("w")
	b.wantShares(map[string]int{"c1": 2})
	b.wantReason("c2", "quota of 2")
}

func TestAJobSaysWhyItWaits(t *testing.T) {
	b := newBench(t)
	b.post(demandOf("vm", 1, bus.Terms{Isolation: tasks.IsolationMicroVM}))
	b.wantReason("vm", "no worker has joined")
	b.add("w", 4)
	b.wantReason("vm", "no worker offers microvm")
	b.post(demandOf("keyed", 1, bus.Terms{Isolation: tasks.IsolationNamespace, Secrets: []string{"KEY"}}))
	b.wantReason("keyed", "KEY")
	stalled := demandOf("stalled", 1, bus.Terms{})
	stalled.Stall = "no space left"
	b.post(stalled)
	b.wantReason("stalled", "no space left")
	b.wantShares(map[string]int{})

	b.pass(5*b.lease, "w") // its collector says so no more
	b.wantShares(map[string]int{"stalled": 1})
}

func TestHostsKeepToTheSnapshotsThatTheyHold(t *testing.T) {
	b := newBench(t)
	b.add("has-c", 2, "c")
	b.add("has-b", 2, "b")
	b.add("new", 2)
	d := demandOf("job", 30, bus.Terms{})
	d.Stretches = []bus.Stretch{{First: 0, Environment: "a"}, {First: 10, Environment: "b"}, {First: 20, Environment: "c"}}
	b.post(d)
	for range 8 {
		for name, want := range map[string]string{"has-c": "c", "has-b": "b", "new": "a"} {
			if work := b.end(name, ""); work.Environment != want {
				t.Fatalf("%s was given %+v", name, work)
			}
		}
	}
}

func TestAFaultIsRetriedElsewhereAfterABackoff(t *testing.T) {
	b := newBench(t)
	b.add("a", 1)
	b.add("b", 1)
	b.post(demandOf("job", 1, bus.Terms{}))
	b.end("a", "first")
	b.pass(b.backoff / 2)
	b.wantShares(map[string]int{})
	b.pass(b.backoff)
	if work := b.end("b", "second"); work.Attempt != 2 {
		t.Errorf("%+v", work)
	}
	b.pass(6 * b.backoff)
	b.end("a", "third") // no host is left that has not failed it
	b.pass(b.lease/2, "a", "b")
	if b.wantShares(map[string]int{}); !slices.Equal(b.errors, []string{"3 third"}) {
		t.Errorf("errors: %v", b.errors)
	}
}

func TestOnlyAHostThatFailsWhatOthersRunIsSetAside(t *testing.T) {
	for _, goodFault := range []string{"", "the job is broken"} {
		b := newBench(t)
		b.add("bad", 4)
		b.add("good", 4)
		b.post(demandOf("job", 40, bus.Terms{}))
		for range 50 {
			for len(b.holding["bad"]) > 0 {
				b.end("bad", "no disk")
			}
			for len(b.holding["good"]) > 0 {
				b.end("good", goodFault)
			}
			b.pass(time.Second, "bad", "good")
		}
		if aside, blameless := b.hosts["bad"].aside(), goodFault != ""; aside == blameless || b.hosts["good"].aside() || (len(b.errors) == 40) != blameless {
			t.Fatalf("with %q: set aside: %v; errors: %v", goodFault, aside, b.errors)
		} else if blameless {
			continue
		}
		b.pass(2*b.lease, "bad") // good is gone, and bad must still fail no rollout
		b.post(demandOf("next", 9, bus.Terms{}))
		for range 2 * maxAttempts {
			b.wantShares(map[string]int{"next": 1})
			b.end("bad", "no disk")
			b.wantReason("next", "set aside")
			b.pass(40*b.lease, "bad")
		}
		b.end("bad", "")
		if b.wantShares(map[string]int{"next": 4}); b.errors != nil {
			t.Errorf("errors: %v", b.errors)
		}
	}
}

func TestALeaseLastsAsLongAsItsBeats(t *testing.T) {
	b := newBench(t)
	b.add("slow", 1)
	b.post(demandOf("job", 1, bus.Terms{}))
	b.add("idle", 1)
	for range 2000 { // five hours
		b.pass(b.interval(), "slow", "idle")
	}
	b.wantShares(map[string]int{"job": 1})
	b.pass(b.lease+1, "idle")
	if got := b.holding["idle"]; len(got) != 1 || got[0].Attempt != 1 {
		t.Errorf("after the silence, the other has %v", got)
	}
	if b.beats("slow"); len(b.stopped) != 1 {
		t.Errorf("the worker that came back was told to stop %v", b.stopped)
	}
}

func TestARolloutThatKillsItsWorkersEnds(t *testing.T) {
	b := newBench(t)
	b.post(demandOf("job", 1, bus.Terms{}))
	for n := range maxLosses + 3 {
		b.add(fmt.Sprint(n), 1)
		b.pass(b.lease + 1)
	}
	if b.wantShares(map[string]int{"job": maxLosses}); len(b.errors) != 1 {
		t.Errorf("errors: %v", b.errors)
	}
}

func TestANewSchedulerRunsNothingTwice(t *testing.T) {
	b := newBench(t)
	b.add("w", 3)
	b.post(demandOf("job", 4, bus.Terms{}))
	b.restart()
	b.opens = b.now.Add(2 * b.interval())
	b.post(demandOf("job", 4, bus.Terms{}))
	b.add("first to call", 4)
	b.beats("w")
	b.pass(2 * b.interval())
	if got := b.holding["first to call"]; len(got) != 1 || got[0].Index != 3 || b.stopped != nil {
		t.Errorf("it gave out %v and stopped %v", got, b.stopped)
	}
}

func TestEveryRolloutEndsWhateverIsLost(t *testing.T) {
	const size = 60
	for seed := range uint64(100) {
		random, b, names := rand.New(rand.NewPCG(seed, 0)), newBench(t), []string{"a", "b", "c"}
		logged := map[int64]bool{}
		collect := func() {
			d := bus.Demand{Range: bus.Range{Job: "job"}, Terms: bus.Terms{Concurrency: 5}, Size: size, Quiet: true}
			for i := range int64(size) {
				if !logged[i] {
					d.Missing.Add(i)
				}
			}
			b.post(d)
		}
		collect()
		for step := 0; len(logged) < size; step++ {
			name := names[random.IntN(3)]
			switch draw, busy := random.IntN(100), len(b.holding[name]) > 0; {
			case step > 20000:
				t.Fatalf("seed %d: stuck at %d rows: %+v", seed, len(logged), b.progress(""))
			case draw == 0:
				b.restart()
				collect()
			case draw < 10:
				collect()
			case draw < 25:
				b.add(name, 3)
				b.pass(b.interval())
			case busy && draw < 30: // the orders never came
				b.holding[name] = b.holding[name][1:]
			case busy && draw < 35: // the result was lost
				b.end(name, "")
			case busy && draw < 45:
				b.end(name, "fault")
			case busy:
				logged[b.end(name, "").Index] = true
			}
			leases := 0
			for _, h := range b.hosts {
				leases += len(h.leases)
			}
			if j := b.jobs[jobKey{id: "job"}]; j.running != leases || j.owner.running != leases || j.waiting < 0 {
				t.Fatalf("seed %d: %d leases, and the job has %+v", seed, leases, j)
			}
		}
	}
}
