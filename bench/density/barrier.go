package main

import (
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

// signOfLife is within the half hour that a worker lets an endpoint stay silent.
const signOfLife = 25 * time.Minute

// barrier holds each request until it is given a pass, and answers with its path.
type barrier struct {
	want         int
	full, passes chan struct{}

	mu      sync.Mutex
	waiting map[string]bool
	// again counts the rollouts that came twice, or left early.
	again int
}

func newBarrier(n int) *barrier {
	return &barrier{want: n, full: make(chan struct{}), passes: make(chan struct{}, n), waiting: map[string]bool{}}
}

func (b *barrier) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id := strings.TrimPrefix(r.URL.Path, "/")
	b.mu.Lock()
	again := b.waiting[id]
	if again {
		b.again++
	} else if b.waiting[id] = true; len(b.waiting) == b.want {
		close(b.full)
	}
	b.mu.Unlock()
	if again {
		http.Error(w, "this rollout has been here before", http.StatusConflict)
		return
	}
	for {
		select {
		case <-b.passes:
			_, _ = fmt.Fprintln(w, id)
			return
		case <-time.After(signOfLife):
			w.WriteHeader(http.StatusProcessing)
		case <-r.Context().Done():
			b.mu.Lock()
			b.again++
			b.mu.Unlock()
			return
		}
	}
}

func (b *barrier) count() (arrived, again int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.waiting), b.again
}

// await returns once all have come. It gives up when the host has no room for more.
func (b *barrier) await(ended <-chan struct{}) error {
	const patience, leastFree = 15 * time.Minute, 300 << 20
	last, progressed, told := 0, time.Now(), time.Now()
	for {
		select {
		case <-b.full:
			return nil
		case <-ended:
			return errors.New("rollfarm ended before all its rollouts were alive")
		case <-time.After(time.Second):
		}
		arrived, again := b.count()
		free := meminfo("MemAvailable")
		status := fmt.Sprintf("%d of %d are alive, with %d MiB available", arrived, b.want, free>>20)
		if arrived > last {
			last, progressed = arrived, time.Now()
		}
		switch {
		case again > 0:
			return errors.New("a rollout left the barrier early: " + status)
		case free < leastFree || time.Since(progressed) > patience:
			return errors.New("no more fit, so ask for fewer with -vms: " + status)
		case time.Since(told) > 30*time.Second:
			told = time.Now()
			rig.Notice(status)
		}
	}
}

// release answers a few at a time, as a model server would: the next when a VMM has gone.
func (b *barrier) release(vmms []int, ended <-chan struct{}) {
	all, window := len(vmms), 6*runtime.NumCPU()
	for given := 0; ; {
		vmms = slices.DeleteFunc(vmms, func(pid int) bool { return syscall.Kill(pid, 0) != nil })
		for ; given < min(b.want, all-len(vmms)+window); given++ {
			b.passes <- struct{}{}
		}
		select {
		case <-ended:
			return
		case <-time.After(500 * time.Millisecond):
		}
	}
}
