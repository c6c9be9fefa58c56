package access

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

const strangerUID = 54321

// connect returns the server's end of a new connection, and the client's, which belongs to uid.
// The client's family is that of the address, so a v4-mapped one gives an IPv6 socket.
func connect(t testing.TB, listen, dial string, uid int) (server net.Conn, client *os.File) {
	t.Helper()
	listener, err := net.Listen("tcp", net.JoinHostPort(listen, "0"))
	if err != nil {
		t.Skipf("cannot listen on %s: %v", listen, err)
	}
	defer func() { _ = listener.Close() }()
	ip, port := netip.MustParseAddr(dial), listener.Addr().(*net.TCPAddr).Port
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16(), Port: port})
	if ip.Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Skipf("cannot dial %s: %v", dial, err)
	}
	client = os.NewFile(uintptr(fd), "client")
	t.Cleanup(func() { _ = client.Close() })
	if err := client.Chown(uid, -1); err != nil {
		t.Skip("needs root, to give a socket to another account")
	}
	if err = unix.Connect(fd, address); err == nil {
		server, err = listener.Accept()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Close() })
	return server, client
}

func checkLocal(conn net.Conn) error { return CheckLocal(WithConnection(context.Background(), conn)) }

func TestOnlyTheOwnAccountIsLocal(t *testing.T) {
	for name, ends := range map[string]struct{ listen, dial string }{
		"IPv4": {"127.0.0.1", "127.0.0.1"}, "another IPv4": {"127.8.9.10", "127.8.9.10"},
		"IPv6": {"::1", "::1"}, "v4-mapped": {"127.0.0.1", "::ffff:127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			own, _ := connect(t, ends.listen, ends.dial, os.Geteuid())
			check(t, checkLocal(own))
			check(t, ProbeLocal(net.ParseIP(ends.listen)))
			strangers, _ := connect(t, ends.listen, ends.dial, strangerUID)
			if err := checkLocal(strangers); !errors.Is(err, ErrOtherAccount) {
				t.Errorf("another account's connection gave %v", err)
			}
		})
	}
}

func TestAClientThatHasOnlyFinishedSendingIsStillLocal(t *testing.T) {
	server, client := connect(t, "127.0.0.1", "127.0.0.1", os.Geteuid())
	check(t, unix.Shutdown(int(client.Fd()), unix.SHUT_WR))
	_, _ = server.Read(make([]byte, 1))
	check(t, checkLocal(server))
}

func TestAClosedSocketIsNotTakenForRoots(t *testing.T) {
	server, client := connect(t, "127.0.0.1", "127.0.0.1", strangerUID)
	check(t, client.Close())
	_, _ = server.Read(make([]byte, 1))
	if checkLocal(server) == nil {
		t.Error("it was admitted")
	}
}

func TestALaterSocketOnThePortDoesNotSpeakForAResetOne(t *testing.T) {
	for name, reuse := range map[string]func(t *testing.T, client, server *net.TCPAddr){
		"a listener": func(t *testing.T, client, _ *net.TCPAddr) {
			listener, err := net.ListenTCP("tcp", client)
			check(t, err)
			t.Cleanup(func() { _ = listener.Close() })
		},
		"a connection": func(t *testing.T, client, server *net.TCPAddr) {
			listener, err := net.ListenTCP("tcp", server)
			check(t, err)
			t.Cleanup(func() { _ = listener.Close() })
			conn, err := net.DialTCP("tcp", client, server)
			check(t, err)
			t.Cleanup(func() { _ = conn.Close() })
		},
	} {
		t.Run(name, func(t *testing.T) {
			server, client := connect(t, "127.0.0.1", "127.0.0.1", strangerUID)
			check(t, unix.SetsockoptLinger(int(client.Fd()), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
			check(t, client.Close())
			_, _ = server.Read(make([]byte, 1))
			reuse(t, server.RemoteAddr().(*net.TCPAddr), server.LocalAddr().(*net.TCPAddr))
			if checkLocal(server) == nil {
				t.Error("it was admitted")
			}
		})
	}
}

func TestWhatTheKernelCannotIdentifyIsNotLocal(t *testing.T) {
	pipe, _ := net.Pipe()
	if checkLocal(pipe) == nil || CheckLocal(t.Context()) == nil {
		t.Error("it was admitted")
	}
}
