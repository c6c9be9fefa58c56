package remote

import (
	"context"
	"errors"
	"io"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Link is a sandbox whose session can end while its guest runs on.
type Link struct {
	*remote
	stream io.ReadWriteCloser
	tunnel *wire.Tunnel
}

// Attach is Connect for a guest that may be captured, except that a failure
// leaves machine to the caller. used says that commands have run in the guest.
func Attach(ctx context.Context, stream io.ReadWriteCloser, machine Machine, info sandbox.Info, used bool) (*Link, error) {
	if _, err := Greet(ctx, stream, wire.Hello{Start: newIdentity(), Tunnel: true}); err != nil {
		return nil, err
	}
	tunnel := wire.NewTunnel(stream)
	session, err := yamux.Client(tunnel, wire.Multiplexing())
	if err != nil {
		return nil, err
	}
	l := &Link{&remote{connection: &connection{session: session, machine: machine, scale: info.CPUScale}}, stream, tunnel}
	l.used.Store(used)
	return l, nil
}

// Detach ends the session, with its listeners and views, and leaves the guest
// waiting for the next Attach. Whether it fails or not, the link is spent, and
// the machine is the caller's to destroy.
func (l *Link) Detach(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, waits*waitLength)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = l.stream.Close() })()
	l.destroyOnce.Do(func() { l.destroyed.Store(true) })
	if l.tunnel.End() == nil {
		<-l.session.CloseChan()
	}
	_ = l.session.Close()
	if !l.tunnel.Ended() {
		return errors.New("the guest did not end its session")
	}
	_, err := Greet(ctx, l.stream, wire.Hello{Pause: true})
	return err
}

// CheckSockets fails with process.ErrRefused if a command may be watching a TCP socket with epoll.
func (l *Link) CheckSockets(ctx context.Context) error {
	return l.exchange(ctx, wire.Request{PolledSockets: true}, nil, nil)
}

// SaveFiles writes all that has been done to files, for RestoreFiles.
func (l *Link) SaveFiles(ctx context.Context, limit int64, to io.Writer) error {
	return l.get(ctx, wire.Get{Limit: limit, Exact: true}, to)
}

// RestoreFiles brings a new sandbox's files to the state that SaveFiles wrote.
func (l *Link) RestoreFiles(ctx context.Context, from io.Reader) error {
	return l.exchange(ctx, wire.Request{Restore: true}, from, nil)
}

// Destroy implements sandbox.Sandbox.
func (l *Link) Destroy() error {
	err := l.remote.Destroy()
	_ = l.stream.Close() // which the session leaves open if the guest has ended the tunnel
	return err
}
