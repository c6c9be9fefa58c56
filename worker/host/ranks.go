package host

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"time"
)

const (
	// favourLasts bridges the gaps between a caller's requests.
	favourLasts = time.Second
	// rankTick is how often the share of ordinary sandboxes is looked at.
	rankTick = 200 * time.Millisecond
	// leastShare is the part of the host's CPU time, as a divisor, below which they stop yielding for a tick.
	leastShare = 6
)

type urgentKey struct{}

// Urgently marks the sandboxes that are forked under ctx as ones that a caller is waiting for.
func Urgently(ctx context.Context) context.Context { return context.WithValue(ctx, urgentKey{}, true) }

// IsUrgent reports whether ctx comes from Urgently.
func IsUrgent(ctx context.Context) bool { return ctx.Value(urgentKey{}) != nil }

// Ranks lets urgent sandboxes take the CPU from ordinary ones. While there are none,
// it changes nothing. A nil Ranks does nothing at all.
type Ranks struct {
	ordinary, urgent *Cgroups
	cores            int

	mu       sync.Mutex
	holders  int
	lastHeld time.Time
	watching bool
}

// Rank sorts the groups that are made from now on into two ranks. Call it before any is made
// at the same time. It returns nil where this process cannot share out the CPU.
func (c *Cgroups) Rank(runDir string, cores int) *Ranks {
	if !c.Controls("cpu") {
		return nil
	}
	r := &Ranks{ordinary: c.below("ordinary"), urgent: c.below("urgent"), cores: cores}
	if r.ordinary == nil || r.urgent == nil {
		return nil
	}
	if c.Legacy("cpu") {
		// Side by side with this process's own threads, ordinary sandboxes yield to those too.
		dir := c.folders["cpu"] + "-urgent"
		if record(runDir, dir) != nil || os.Mkdir(dir, 0o755) != nil {
			return nil
		}
		r.urgent.folders["cpu"] = dir
	}
	c.ranks = r
	return r
}

// below returns c, one level down in the v2 hierarchy, or nil.
func (c *Cgroups) below(name string) *Cgroups {
	sub := &Cgroups{folders: map[string]string{}, ranked: true}
	if c.Unified != "" {
		if sub.Unified = filepath.Join(c.Unified, name); os.Mkdir(sub.Unified, 0o755) != nil {
			return nil
		}
	}
	for controller, dir := range c.folders {
		if c.Controls(controller) && !c.Legacy(controller) {
			if dir = sub.Unified; writeCgroup(dir, "cgroup.subtree_control", "+"+controller) != nil {
				return nil
			}
		}
		sub.folders[controller] = dir
	}
	return sub
}

// For returns where the group belongs of a sandbox that is forked under ctx.
func (c *Cgroups) For(ctx context.Context) *Cgroups {
	switch {
	case c.ranks == nil:
		return c
	case IsUrgent(ctx):
		return c.ranks.urgent
	}
	return c.ranks.ordinary
}

// Favour has ordinary sandboxes yield until a little after release is called.
func (r *Ranks) Favour() (release func()) {
	if r == nil {
		return func() {}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.holders++; !r.watching {
		r.watching = true
		used, measured := r.used()
		r.yield(true, measured)
		go r.watch(used, measured)
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.holders, r.lastHeld = r.holders-1, time.Now()
	}
}

func (r *Ranks) used() (time.Duration, bool) { return (&Group{Unified: r.ordinary.Unified}).CPU() }

// watch keeps ordinary sandboxes from starving, which would in the end time them out.
func (r *Ranks) watch(before time.Duration, measured bool) {
	for last, yielding := time.Now(), true; ; {
		time.Sleep(rankTick)
		used, _ := r.used()
		fed := !measured || used-before >= time.Since(last)*time.Duration(r.cores)/leastShare
		before, last = used, time.Now()

		r.mu.Lock()
		r.watching = r.holders > 0 || time.Since(r.lastHeld) < favourLasts
		over := !r.watching
		if wanted := fed && !over; wanted != yielding {
			yielding = wanted
			r.yield(wanted, measured)
		}
		r.mu.Unlock()
		if over {
			return
		}
	}
}

// yield makes the ordinary rank idle, so that anything else preempts it at once. Where it cannot
// be watched, or before Linux 5.15, it gets a quarter of the usual weight instead.
func (r *Ranks) yield(on, measured bool) {
	dir, idle, file, weight := r.ordinary.folders["cpu"], "0", "cpu.weight", map[bool]string{false: "100", true: "25"}
	if r.ordinary.Legacy("cpu") {
		file, weight = "cpu.shares", map[bool]string{false: "1024", true: "256"}
	}
	if on {
		idle = "1"
	}
	if !measured || writeCgroup(dir, "cpu.idle", idle) != nil {
		_ = writeCgroup(dir, file, weight[on]) // or else all are equal
	}
}
