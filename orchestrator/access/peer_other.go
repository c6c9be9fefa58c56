//go:build !linux

package access

import (
	"errors"
	"net"
)

// peerUID admits nobody: only Linux runs a server.
func peerUID(net.Conn) (uint32, error) { return 0, errors.ErrUnsupported }
