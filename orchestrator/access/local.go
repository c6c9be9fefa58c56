package access

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
)

// ErrOtherAccount means that a connection comes from an account that is neither the server's nor root.
var ErrOtherAccount = errors.New("it comes from another account of this host")

// connection remembers a successful check, so that the kernel is asked once however many requests follow.
type connection struct {
	net.Conn
	admitted atomic.Bool
}

type connectionKey struct{}

// WithConnection is the ConnContext of an http.Server whose requests go to CheckLocal.
func WithConnection(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, connectionKey{}, &connection{Conn: conn})
}

// CheckLocal returns nil only if the kernel says that the other end of the request's connection
// belongs to this process's account or to root.
func CheckLocal(ctx context.Context) error {
	conn, ok := ctx.Value(connectionKey{}).(*connection)
	if !ok {
		return errors.New("its connection is unknown")
	}
	if conn.admitted.Load() {
		return nil
	}
	uid, err := peerUID(conn.Conn)
	if err != nil {
		return fmt.Errorf("its account cannot be identified: %w", err)
	}
	if uid != 0 && uid != uint32(os.Geteuid()) {
		return ErrOtherAccount
	}
	conn.admitted.Store(true)
	return nil
}

// ProbeLocal connects to itself at a loopback address, and returns an error if CheckLocal does not admit that.
// Some kernels, such as gVisor's, do not say who owns a socket.
func ProbeLocal(ip net.IP) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: ip})
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	accepted, err := listener.Accept()
	if err != nil {
		return err
	}
	defer func() { _ = accepted.Close() }()
	return CheckLocal(WithConnection(context.Background(), accepted))
}
