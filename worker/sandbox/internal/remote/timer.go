package remote

import (
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// Timer holds a command that no guest reports on to the same rules of time as those that one does.
type Timer struct{ clock clock }

// NewTimer starts the time of a command that runs natively.
func NewTimer(machine Machine) Timer { return Timer{newClock(machine, 1, time.Now())} }

// Look takes what the command has used so far, and fills in exit's times. It reports whether time is up.
func (t *Timer) Look(command *process.Command, cpu time.Duration, runnable, running bool, exit *process.Exit) bool {
	t.clock.advance(time.Now(), wire.Event{CPU: cpu, Runnable: runnable}, false)
	exit.CPU, exit.Wall = t.clock.cpu, t.clock.wall
	return t.clock.overCPU(command.CPUTime) || running && t.clock.overWall(command.WallTime)
}
