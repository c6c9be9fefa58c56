package guest

import (
	"io"
	"math"
	"net"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// rehearse plays a host to itself, so that the snapshot holds the pages, caches
// and tables that every fork would otherwise have to fill.
func (a *agent) rehearse() {
	runtime.GC()
	putOffCollection()
	ours, theirs := net.Pipe()
	go func() { _ = a.serve(theirs) }()
	hello := wire.NewConn(ours, wire.HostLimit)
	_ = hello.SendMessage(wire.Hello{Start: &wire.Identity{Entropy: []byte{0}, UnixNano: time.Now().UnixNano()}})
	_ = hello.ReceiveMessage(new(wire.Ready))
	session, err := yamux.Client(ours, wire.Multiplexing())
	if err != nil {
		return
	}
	for _, request := range []wire.Exec{
		{Argv: []string{"sh", "-c", ":"}},
		{Python: &process.Python{Args: []string{"-c", "print()"}}, Stdin: true},
	} {
		if stream, err := session.OpenStream(); err == nil {
			conn := wire.NewConn(stream, wire.HostLimit)
			_, _ = conn.SendMessage(wire.Request{Exec: &request}), conn.Send(wire.KindEnd, nil)
			_, _ = io.Copy(io.Discard, stream)
		}
	}
	_ = session.Close()
	time.Sleep(longestTick) // until their cgroups are gone
	a.startStandby()
	unix.Sync()
}

// putOffCollection lets most forks go without one. Any percentage would also have Go wake the guest to collect every two minutes.
func putOffCollection() {
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(32 << 20)
	runtime.AddCleanup(new(*int), func(struct{}) {
		debug.SetGCPercent(400)
		debug.SetMemoryLimit(math.MaxInt64)
	}, struct{}{})
}
