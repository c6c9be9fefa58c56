package remote

import (
	"time"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

const (
	// longestGap is the most that one event can add to wall time. Events come
	// every second, so a longer silence means that host or worker stood still.
	longestGap = 2 * time.Second
	// starvationAllowance bounds how far load can stretch a wall-time limit.
	starvationAllowance = 40
)

// clock works out the time that a command would have taken on an idle, native host.
type clock struct {
	machine     Machine
	scale       float64
	hostAtStart time.Duration
	lastEvent   time.Time

	cpu  time.Duration // as measured
	wall time.Duration // without load or emulation
	real time.Duration // with them
	// tracing is the CPU time of the guest's tracer, for which the command had to wait.
	tracing time.Duration
}

func newClock(machine Machine, scale float64, now time.Time) clock {
	c := clock{machine: machine, scale: scale, lastEvent: now}
	c.hostAtStart, _ = machine.CPU()
	return c
}

func (c *clock) advance(now time.Time, event wire.Event, paused bool) {
	// A guest counts the time that its CPU was not running on a real one; the
	// host counts the VMM's own work. The lesser is nearer the truth.
	cpu, tracing := event.CPU, event.Tracing
	if host, ok := c.machine.CPU(); ok {
		cpu = min(cpu, host-c.hostAtStart)
		tracing = min(tracing, host-c.hostAtStart-cpu)
	}
	used, traced := max(0, cpu-c.cpu), max(tracing, c.tracing)-c.tracing
	elapsed := min(now.Sub(c.lastEvent), longestGap)
	c.cpu, c.tracing, c.lastEvent = c.cpu+used, c.tracing+traced, now
	if paused {
		return
	}
	c.real += elapsed
	computing := min(used, elapsed)
	computing += min(traced, elapsed-computing)
	c.wall += time.Duration(float64(computing) / c.scale)
	if !event.Runnable { // otherwise the rest was spent waiting for a CPU
		c.wall += elapsed - computing
	}
}

func (c *clock) overCPU(limit time.Duration) bool {
	return limit > 0 && float64(c.cpu) > float64(limit)*c.scale
}

func (c *clock) overWall(limit time.Duration) bool {
	return limit > 0 && (c.wall > limit || float64(c.real) > float64(limit)*c.scale*starvationAllowance)
}
