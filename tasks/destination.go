package tasks

import (
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	// The last label has a letter, so that a mistyped address is not taken for a name.
	hostPattern = regexp.MustCompile(`^(\*|(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*)$`)
	// Some resolvers read 0x7f000001 as an address.
	hexadecimalHost = regexp.MustCompile(`(^|\.)0x[0-9a-f]*$`)
)

// Destination is an entry of network.allow. Host is a name, "*.name", "*" or an
// address, each in one spelling. An empty Port stands for any.
type Destination struct{ Host, Port string }

// ParseDestination reads HOST or HOST:PORT, and reports whether it is valid.
func ParseDestination(s string) (Destination, bool) {
	d := Destination{Host: strings.ToLower(s)}
	if host, port, err := net.SplitHostPort(d.Host); err == nil {
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil || n == 0 {
			return d, false
		}
		d = Destination{host, strconv.FormatUint(n, 10)}
	}
	if address, err := netip.ParseAddr(strings.Trim(d.Host, "[]")); err == nil {
		d.Host = address.Unmap().String()
		return d, address.Zone() == ""
	}
	d.Host = strings.TrimSuffix(d.Host, ".")
	return d, len(d.Host) <= 253 && hostPattern.MatchString(d.Host) && !hexadecimalHost.MatchString(d.Host)
}

func (d Destination) String() string {
	if d.Port == "" {
		return d.Host
	}
	return net.JoinHostPort(d.Host, d.Port)
}

// Covers reports whether d allows all that other does. A private address, like
// localhost, is covered only by itself.
func (d Destination) Covers(other Destination) bool {
	if d.Port != "" && d.Port != other.Port {
		return false
	}
	if d.Host == other.Host {
		return true
	}
	if address, err := netip.ParseAddr(other.Host); err == nil {
		return d.Host == "*" && IsPublic(address)
	}
	suffix, wild := strings.CutPrefix(d.Host, "*")
	return wild && other.Host != "localhost" && strings.HasSuffix(other.Host, suffix)
}

var (
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour  = netip.MustParsePrefix("2002::/16")
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	// reserved adds to what netip knows is not global.
	reserved = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),
		netip.MustParsePrefix("100.64.0.0/10"),    // carrier-grade NAT
		netip.MustParsePrefix("168.63.129.16/32"), // Azure's host services
		netip.MustParsePrefix("192.0.0.0/24"),
		netip.MustParsePrefix("198.18.0.0/15"),
		netip.MustParsePrefix("240.0.0.0/4"),
		netip.MustParsePrefix("2001::/32"), // Teredo
	}
)

// Unwrap returns the IPv4 address that a mapped, NAT64 or 6to4 address stands
// for, and any other address as it is.
func Unwrap(address netip.Addr) netip.Addr {
	address = address.WithZone("").Unmap()
	switch b := address.As16(); {
	case nat64.Contains(address):
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFour.Contains(address):
		return netip.AddrFrom4([4]byte(b[2:6]))
	}
	return address
}

// IsPublic reports whether an address, in any spelling, belongs to the open internet.
func IsPublic(address netip.Addr) bool {
	address = Unwrap(address)
	return address.IsGlobalUnicast() && !address.IsPrivate() && (address.Is4() || globalIPv6.Contains(address)) &&
		!slices.ContainsFunc(reserved, func(p netip.Prefix) bool { return p.Contains(address) })
}
