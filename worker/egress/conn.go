package egress

import (
	"io"
	"net"
	"sync"
	"time"
)

// idleConn fails once nothing has moved in either direction for a while.
type idleConn struct {
	net.Conn
	idle time.Duration
}

func (c idleConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.idle))
	return c.Conn.Read(p)
}

func (c idleConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.idle))
	return c.Conn.Write(p)
}

func (c idleConn) CloseWrite() error { return closeWrite(c.Conn) }

// bufferedConn goes on from where a reader of its headers stopped.
type bufferedConn struct {
	net.Conn
	reader io.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (c bufferedConn) CloseWrite() error          { return closeWrite(c.Conn) }

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// countedListener waits with a connection until its sandbox has a slot for it.
type countedListener struct {
	net.Listener
	session *Session
}

func (l countedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	select {
	case l.session.slots <- struct{}{}:
		return countedConn{conn, sync.OnceFunc(func() { <-l.session.slots })}, nil
	case <-l.session.ctx.Done():
		_ = conn.Close()
		return nil, net.ErrClosed
	}
}

type countedConn struct {
	net.Conn
	release func()
}

func (c countedConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
