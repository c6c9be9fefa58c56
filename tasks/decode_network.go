package tasks

import (
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The last label has a letter, so that a mistyped address is not taken for a name.
var hostPattern = regexp.MustCompile(`^(\*|(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*)$`)

// destination is an entry of network.allow. An empty port stands for any.
type destination struct{ host, port string }

func parseDestination(s string) (destination, bool) {
	d := destination{host: strings.ToLower(s)}
	if host, port, err := net.SplitHostPort(d.host); err == nil {
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil || n == 0 {
			return d, false
		}
		d = destination{host, strconv.FormatUint(n, 10)}
	}
	if address, err := netip.ParseAddr(strings.Trim(d.host, "[]")); err == nil {
		d.host = address.Unmap().String()
		return d, address.Zone() == ""
	}
	d.host = strings.TrimSuffix(d.host, ".")
	return d, len(d.host) <= 253 && hostPattern.MatchString(d.host)
}

func (d destination) String() string {
	if d.port == "" {
		return d.host
	}
	return net.JoinHostPort(d.host, d.port)
}

// covers reports whether d allows all that other does. A private address is
// covered only by itself.
func (d destination) covers(other destination) bool {
	if d.port != "" && d.port != other.port {
		return false
	}
	if d.host == other.host {
		return true
	}
	if address, err := netip.ParseAddr(other.host); err == nil {
		return d.host == "*" && address.IsGlobalUnicast() && !address.IsPrivate()
	}
	suffix, wild := strings.CutPrefix(d.host, "*")
	return wild && strings.HasSuffix(other.host, suffix)
}

func network(v value) (n Network) {
	if !v.isMapping() {
		if v.node.Value != "none" {
			v.fail("%s does not describe a network; write {allow: [example.org]} or none", v.found())
		}
		return n
	}
	v.object(keys{"allow": into(&n.Allow, listOf(allowed))})
	slices.Sort(n.Allow)
	n.Allow = slices.Compact(n.Allow)
	return n
}

func allowed(v value) string {
	s, isText := v.scalar()
	d, ok := parseDestination(s)
	if isText && !ok {
		v.fail(`%s is not a destination; write a host name, "*.example.org", "*" or an address, with an optional :port and no scheme or path`, v.found())
	}
	return d.String()
}

func checkNarrower(d *decoder, at Position, task, job Network, jobKey string) {
	for _, entry := range task.Allow {
		wanted, _ := parseDestination(entry)
		if !slices.ContainsFunc(job.Allow, func(entry string) bool {
			granted, _ := parseDestination(entry)
			return granted.covers(wanted)
		}) {
			d.fail(at, "the job does not allow %s, and a task may only narrow the network; add it to the job's %s", entry, jobKey)
		}
	}
}
