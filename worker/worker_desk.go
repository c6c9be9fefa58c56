package worker

import (
	"context"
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

	mu       sync.Mutex
	held     map[bus.Ref]context.CancelFunc
	unsent   bus.Report
	warm     []string
	interval time.Duration
	beatNow  bool
	draining bool
	// reserved counts the slots that Reserve has taken, and reservedThen those at the last report.
	reserved, reservedThen int
	holders                sync.WaitGroup
}

func (d *desk) open() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.news, d.held, d.interval = make(chan struct{}, 1), map[bus.Ref]context.CancelFunc{}, firstInterval
}

// change edits the account, and has it reported.
func (d *desk) change(edit func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit()
	if u := &d.unsent; d.beatNow || d.reserved < d.reservedThen || len(u.Done)+len(u.Returned)+len(u.Faults) > 0 {
		select {
		case d.news <- struct{}{}:
		default:
		}
	}
}

// follow calls start for each new rollout, with a context that a later order may end. It never does after drain.
func (d *desk) follow(ctx context.Context, orders bus.Orders, start func(context.Context, bus.Work)) {
	d.change(func() {
		if orders.Interval > 0 {
			d.interval, d.beatNow = orders.Interval, true
		}
		for _, ref := range orders.Stop {
			if stop := d.held[ref]; stop != nil {
				stop()
			}
		}
		for _, work := range orders.Start {
			if d.held[work.Ref] != nil {
				continue
			} else if d.draining {
				d.unsent.Returned = append(d.unsent.Returned, work.Ref)
				continue
			}
			running, stop := context.WithCancel(ctx)
			d.held[work.Ref] = stop
			start(running, work)
		}
	})
}

func (d *desk) drain() { d.change(func() { d.draining, d.beatNow = true, true }) }

// Reserve takes a slot away from jobs until release is called. It never waits, and fails once the worker drains.
func (w *Worker) Reserve() (release func(), ok bool) {
	d := &w.desk
	d.change(func() {
		if ok = !d.draining; ok {
			d.reserved++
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

func (d *desk) finish(work bus.Work, committed bool, fault error) {
	d.change(func() {
		d.held[work.Ref]()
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
		r.Room = min(r.Room, max(1, len(d.held)-waiting+1))
	}
	if beat || d.beatNow {
		d.beatNow = false
		r.Beat = &bus.Beat{Offer: w.Offer, Holding: slices.Collect(maps.Keys(d.held)), Warm: slices.Clone(d.warm), Draining: d.draining}
	}
	return r
}

// keepReporting sends news as it comes, so what ends while one report goes out shares the next.
func (w *Worker) keepReporting(ctx context.Context) {
	beats := time.NewTimer(0)
	defer beats.Stop()
	for {
		beat := false
		select {
		case <-w.desk.news:
		case <-beats.C:
			beat = true
		case <-ctx.Done():
			return
		}
		r := w.nextReport(beat)
		err := w.Link.Report(r)
		w.desk.mu.Lock()
		wait := w.desk.interval
		if u := &w.desk.unsent; err != nil { // so that no finished rollout is run again
			u.Done, wait = append(u.Done, r.Done...), min(wait, firstInterval/4)
		}
		w.desk.mu.Unlock()
		if r.Beat != nil || err != nil {
			beats.Reset(wait)
		}
	}
}
