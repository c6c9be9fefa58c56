package worker

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const (
	// firstInterval is how often a worker beats until a scheduler says otherwise.
	firstInterval = time.Second
	maxWarm       = 64
	// maxFaults keeps a report within one message.
	maxFaults = 32
)

// desk keeps a worker's account with the scheduler: what it holds, and what it has yet to report.
type desk struct {
	// news wakes the reporter.
	news chan struct{}

	mu sync.Mutex
	// held has the rollouts that run, and those of the backlog.
	held map[bus.Ref]*claim
	backlog
	unsent   bus.Report
	warm     []string
	interval time.Duration
	beatNow  bool
	draining bool
	// unfit says that the host failed its last check.
	unfit bool
	// reserved counts the slots that Reserve has taken, and reservedThen those at the last report.
	reserved, reservedThen int
	holders                sync.WaitGroup
}

// open takes fill, which is to start a goroutine that runs a claim, and then each that finish gives it.
func (d *desk) open(ctx context.Context, slots int, fill func(*claim)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.news, d.held, d.interval = make(chan struct{}, 1), map[bus.Ref]*claim{}, firstInterval
	d.ctx, d.slots, d.fill = ctx, slots, fill
}

// change edits the account, and has it reported.
func (d *desk) change(edit func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit()
	if u := &d.unsent; d.beatNow || d.reserved < d.reservedThen || len(u.Returned)+len(u.Faults) > 0 || len(u.Done) > 0 && !d.canDefer(len(u.Done)) {
		select {
		case d.news <- struct{}{}:
		default:
		}
	}
}

// follow starts new rollouts as slots allow, and never after drain.
func (d *desk) follow(orders bus.Orders) {
	now := time.Now()
	d.change(func() {
		if orders.Interval > 0 {
			d.interval, d.beatNow = orders.Interval, true
		}
		for _, ref := range orders.Stop {
			if c := d.held[ref]; c != nil && c.stop != nil {
				c.stop()
			} else if c != nil {
				d.handBack(func(other *claim) bool { return other == c })
			}
		}
		for _, work := range orders.Start {
			if d.held[work.Ref] != nil {
				continue
			} else if d.draining || d.unfit {
				d.unsent.Returned = append(d.unsent.Returned, work.Ref)
				continue
			}
			c := &claim{work: work, received: now}
			d.held[work.Ref] = c
			d.enqueue(c, now)
		}
		d.watchBacklog()
	})
}

func (d *desk) drain() {
	d.change(func() {
		d.draining, d.beatNow = true, true
		d.handBack(func(*claim) bool { return true })
	})
}

// checkHost reports whether the host is fit for work. While it is not, the scheduler takes it to be draining.
func (w *Worker) checkHost() (fit bool) {
	if w.Check == nil {
		return true
	}
	d, problem, changed := &w.desk, w.Check(), false
	d.change(func() {
		if changed = d.unfit != (problem != nil); changed {
			d.unfit, d.beatNow = problem != nil, true
			d.handBack(func(*claim) bool { return true })
		}
	})
	if changed && problem != nil {
		w.report(fmt.Errorf("taking no work until this is mended: %w", problem))
	}
	return problem == nil
}

// Reserve takes a slot away from jobs until release is called. It never waits, and fails once the worker drains.
func (w *Worker) Reserve() (release func(), ok bool) {
	d := &w.desk
	d.change(func() {
		if ok = !d.draining; ok {
			d.reserved, d.ahead = d.reserved+1, 0
			d.holders.Add(1)
		}
	})
	if !ok {
		return nil, false
	}
	return sync.OnceFunc(func() {
		d.change(func() { d.reserved-- })
		d.holders.Done()
	}), true
}

func (d *desk) awaitReserved(ctx context.Context) {
	ctx, free := context.WithCancel(ctx)
	go func() {
		d.holders.Wait()
		free()
	}()
	<-ctx.Done()
}

// finish returns the slot's next rollout, or nil if it is now free.
func (d *desk) finish(c *claim, committed bool, fault error) (next *claim) {
	work, now := c.work, time.Now()
	d.change(func() {
		c.stop()
		d.learn(c.took, committed && d.reserved == 0)
		next = d.dequeue(now)
		delete(d.held, work.Ref)
		switch {
		case committed:
			d.unsent.Done = append(d.unsent.Done, work.Ref)
			if environment := work.Environment; environment != "" {
				others := slices.DeleteFunc(d.warm, func(other string) bool { return other == environment })
				d.warm = slices.Insert(others[:min(len(others), maxWarm-1)], 0, environment)
			}
		case fault != nil && len(d.unsent.Faults) < maxFaults:
			d.unsent.Faults = append(d.unsent.Faults, bus.Fault{Ref: work.Ref, Reason: fault.Error()})
		default:
			d.unsent.Returned = append(d.unsent.Returned, work.Ref)
		}
	})
	return next
}

// nextReport takes all that is unsent.
func (w *Worker) nextReport(beat bool) bus.Report {
	d := &w.desk
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.unsent
	d.unsent, d.reservedThen = bus.Report{}, d.reserved
	r.Room = max(1, w.Offer.Slots-d.reserved) // so that jobs never stand quite still
	if waiting := w.Admission.waiting(); waiting > 0 {
		r.Room, d.ahead = min(r.Room, max(1, d.running-waiting+1)), 0
	}
	r.Ahead = d.ahead
	if beat || d.beatNow {
		d.beatNow = false
		r.Beat = &bus.Beat{
			Offer: w.Offer, Holding: slices.Collect(maps.Keys(d.held)), Warm: slices.Clone(d.warm),
			Draining: d.draining || d.unfit,
		}
	}
	return r
}

// gather lets quick rollouts that one commit released share a report.
func (d *desk) gather() {
	d.mu.Lock()
	quick := d.ahead > 0 && d.running > 0
	d.mu.Unlock()
	if quick {
		time.Sleep(time.Millisecond)
	}
	select {
	case <-d.news: // the report will have it
	default:
	}
}

// keepReporting sends news as it comes, so what ends while one report goes out shares the next.
func (w *Worker) keepReporting(ctx context.Context) {
	beats := time.NewTimer(0)
	defer beats.Stop()
	for {
		beat := false
		select {
		case <-w.desk.news:
			w.desk.gather()
		case <-beats.C:
			beat = true
		case <-ctx.Done():
			return
		}
		r := w.nextReport(beat)
		err := w.Link.Report(r)
		w.desk.mu.Lock()
		wait, unfit := w.desk.interval, w.desk.unfit
		if u := &w.desk.unsent; err != nil { // so that no finished rollout is run again
			u.Done, wait = append(u.Done, r.Done...), min(wait, firstInterval/4)
		}
		w.desk.mu.Unlock()
		if r.Beat != nil || err != nil {
			beats.Reset(wait)
		}
		if unfit && beat {
			w.checkHost()
		}
	}
}
