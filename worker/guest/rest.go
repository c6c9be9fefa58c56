package guest

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// rest stops the looks at a command until the host ends conn. The command itself runs on.
func (a *agent) rest(conn *wire.Conn, command <-chan struct{}) {
	a.mu.Lock()
	if a.resting == nil {
		a.resting = map[<-chan struct{}]*time.Timer{}
	}
	if _, rests := a.resting[command]; !rests {
		a.resting[command] = nil
	}
	a.mu.Unlock()

	// A machine that was moved meanwhile stood still for a moment.
	var now int64
	if conn.ReceiveMessage(&now) == nil && a.ownKernel && now > time.Now().UnixNano() {
		_ = unix.ClockSettime(unix.CLOCK_REALTIME, new(unix.NsecToTimespec(now)))
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if tick := a.resting[command]; tick != nil {
		tick.Reset(0)
	}
	delete(a.resting, command)
}

// putsOff reports whether a command rests. If so, tick fires when that ends.
func (a *agent) putsOff(command <-chan struct{}, tick *time.Timer) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if _, rests := a.resting[command]; !rests || a.confine.polls() {
		return false
	}
	a.resting[command] = tick
	return true
}
