package access

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// loopbackIndex is the same in every network namespace.
const loopbackIndex = 1

var errPeerGone = errors.New("no process of this host holds the other end")

// socketID, diagRequest and diagReply are inet_diag_sockid, inet_diag_req_v2 and inet_diag_msg of sock_diag(7).
// Ports and addresses are in network order.
type socketID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                [2]uint32
}

type diagRequest struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	ID                              socketID
}

type diagReply struct {
	Family, State, Timer, Retransmits          uint8
	ID                                         socketID
	Expires, ReadQueue, WriteQueue, UID, Inode uint32
}

// peerUID returns the account that owns the other end of a TCP connection within this host.
func peerUID(conn net.Conn) (uint32, error) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return 0, fmt.Errorf("a %T has no owner", conn)
	}
	peer, err := findSocket(tcp.RemoteAddr().(*net.TCPAddr).AddrPort(), tcp.LocalAddr().(*net.TCPAddr).AddrPort())
	switch {
	case errors.Is(err, unix.ENOENT):
		return 0, errPeerGone
	case err != nil:
		return 0, fmt.Errorf("ask the kernel with sock_diag: %w", err)
	// In place of a connection that is gone, the kernel gives any socket that listens on its port.
	// A socket that its process has closed lingers with no inode, and is reported as root's.
	case peer.State == unix.BPF_TCP_LISTEN, peer.Inode == 0:
		return 0, errPeerGone
	// After a reset, another account's new connection may have the same addresses. So this comes after the lookup.
	case !isConnected(tcp):
		return 0, errPeerGone
	case !identifiesOneAccount(peer.UID):
		return 0, fmt.Errorf("uid %d stands for every account outside this user namespace", peer.UID)
	}
	return peer.UID, nil
}

// findSocket names one socket in full, which the kernel finds by hash whatever the number of others.
// An IPv6 socket with v4-mapped addresses is found as IPv4.
func findSocket(local, remote netip.AddrPort) (diagReply, error) {
	request := diagRequest{
		Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0),
		ID: socketID{Interface: loopbackIndex, Cookie: [2]uint32{^uint32(0), ^uint32(0)}}, // any cookie
	}
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST,
	}
	if local.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	copy(request.ID.Local[:], local.Addr().Unmap().AsSlice())
	copy(request.ID.Remote[:], remote.Addr().Unmap().AsSlice())
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], remote.Port())

	var reply diagReply
	question, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return reply, err
	}
	answer, err := askSockDiag(question)
	if err == nil {
		_, err = binary.Decode(answer, binary.NativeEndian, &reply)
	}
	return reply, err
}

// askSockDiag returns the payload of the kernel's one reply.
func askSockDiag(question []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	// Once connected, the socket takes messages from the kernel alone.
	if err := unix.Connect(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, err
	}
	if _, err := unix.Write(fd, question); err != nil {
		return nil, err
	}
	buffer := make([]byte, 4096)
	n, _, err := unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT) // the kernel replies before the write returns
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(buffer[:n])
	if err != nil || len(messages) != 1 {
		return nil, unix.EBADMSG
	}
	switch reply := messages[0]; {
	case reply.Header.Type == unix.SOCK_DIAG_BY_FAMILY:
		return reply.Data, nil
	case reply.Header.Type == unix.NLMSG_ERROR && len(reply.Data) >= 4:
		return nil, unix.Errno(-int32(binary.NativeEndian.Uint32(reply.Data)))
	}
	return nil, unix.EBADMSG
}

func isConnected(conn *net.TCPConn) (connected bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) {
		_, err := unix.Getpeername(int(fd))
		connected = err == nil
	})
	return connected
}

// identifiesOneAccount is false for the uid that the kernel reports for all accounts which our user namespace lacks.
func identifiesOneAccount(uid uint32) bool { return uid != overflowUID() || mapsEveryUID() }

var overflowUID = sync.OnceValue(func() uint32 {
	const nobody = 65534
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	uid, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32)
	if err != nil {
		return nobody
	}
	return uint32(uid)
})

func mapsEveryUID() bool {
	text, _ := os.ReadFile("/proc/self/uid_map")
	return slices.Equal(strings.Fields(string(text)), []string{"0", "0", "4294967295"})
}
