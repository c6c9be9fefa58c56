package egress

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// Policy is what a worker's operator permits. A job can only ask for less.
// The zero value permits public hosts alone, and holds no secret.
type Policy struct {
	private []permit
	secrets map[string]secret
	// named and trustEndpoints are set where the job's author is the operator.
	named          []tasks.Destination
	trustEndpoints bool
}

// permit opens private addresses: those in a range, or else those of a name.
type permit struct {
	tasks.Destination
	addresses netip.Prefix
}

type secret struct {
	value string
	to    []tasks.Destination
}

var loopbacks = []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}

// AllowPrivate permits a name, "*.name", an address or a CIDR range, with an optional port.
func (p *Policy) AllowPrivate(entry string) error {
	text, bits := entry, ""
	if address, rest, isRange := strings.Cut(entry, "/"); isRange {
		length, port, hasPort := strings.Cut(rest, ":")
		text, bits = strings.Trim(address, "[]"), "/"+strings.TrimSuffix(length, "]")
		if hasPort {
			text = net.JoinHostPort(text, port)
		}
	}
	d, ok := tasks.ParseDestination(text)
	granted := permit{Destination: d}
	if bits != "" {
		granted.addresses, _ = netip.ParsePrefix(d.Host + bits)
		ok = ok && granted.addresses.IsValid()
	} else if address, err := netip.ParseAddr(d.Host); err == nil {
		granted.addresses = netip.PrefixFrom(address, address.BitLen())
	}
	if !ok || d.Host == "*" {
		return fmt.Errorf("%q is not a host, an address or a range; write it like mirror.example.org, 10.0.0.5:8080 or 10.0.0.0/8", entry)
	}
	p.private = append(p.private, granted)
	if d.Host == "localhost" {
		for _, address := range loopbacks {
			p.private = append(p.private, permit{d, netip.PrefixFrom(address, address.BitLen())})
		}
	}
	return nil
}

// AddSecret lets endpoints at a destination use a key. A name may be given several destinations.
func (p *Policy) AddSecret(name, value, destination string) error {
	d, ok := tasks.ParseDestination(destination)
	if !ok || d.Host == "*" {
		return fmt.Errorf("the secret %s needs a host to go to; write %[1]s=HOST or %[1]s=HOST:PORT, with no scheme, path or key", name)
	}
	if value = strings.TrimSpace(value); value == "" || strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
		return fmt.Errorf("the secret %s must be one line of ASCII; set it to the key alone", name)
	}
	if p.secrets == nil {
		p.secrets = map[string]secret{}
	}
	p.secrets[name] = secret{value, append(p.secrets[name].to, d)}
	return nil
}

// TrustJob takes the job file as the operator's own word. It permits the job's
// endpoints, and those of named that are localhost or an address, but nothing link-local.
func (p *Policy) TrustJob(named []tasks.Destination) {
	p.trustEndpoints = true
	for _, d := range named {
		if literal(d.Host) != nil {
			p.named = append(p.named, d)
		}
	}
}

// names reports whether the operator's job file spells out d's host in an allow.
func (p *Policy) names(d tasks.Destination) bool {
	return slices.ContainsFunc(p.named, func(entry tasks.Destination) bool {
		return entry.Host == d.Host && entry.Covers(d)
	})
}

// literal returns the addresses of a host that needs no resolver, or nil.
func literal(host string) []netip.Addr {
	if host == "localhost" {
		return loopbacks
	}
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address}
	}
	return nil
}

// permits takes the zero address for one that is not known.
func (p *Policy) permits(d tasks.Destination, address netip.Addr) bool {
	return slices.ContainsFunc(p.private, func(granted permit) bool {
		if granted.addresses.IsValid() {
			return granted.addresses.Contains(address) && (granted.Port == "" || granted.Port == d.Port)
		}
		return granted.Covers(d)
	})
}

// Check says why the endpoints may not have the secrets that they name.
func (p *Policy) Check(endpoints map[string]tasks.Endpoint) error {
	for _, name := range slices.Sorted(maps.Keys(endpoints)) {
		if _, err := p.target(name, endpoints[name]); err != nil {
			return err
		}
	}
	return nil
}

// Check says why the policy refuses one of the endpoints: for its secret, or for its address.
// One that merely cannot be reached at present is not refused.
func (g *Gateway) Check(ctx context.Context, endpoints map[string]tasks.Endpoint) error {
	for _, name := range slices.Sorted(maps.Keys(endpoints)) {
		t, err := g.policy.target(name, endpoints[name])
		if err != nil {
			return err
		}
		if _, err := g.route(ctx, t.url.Scheme, t.destination, g.policy.trustEndpoints); IsRefusal(err) {
			return fmt.Errorf("the endpoint %s: %w", name, err)
		}
	}
	return nil
}

// SecretNames lists the secrets that the policy holds.
func (p *Policy) SecretNames() []string { return slices.Sorted(maps.Keys(p.secrets)) }

// target is an endpoint that the policy accepts.
type target struct {
	name        string
	url         *url.URL
	destination tasks.Destination
	header, key string
}

func (p *Policy) target(name string, e tasks.Endpoint) (target, error) {
	u, err := url.Parse(e.URL)
	if err != nil {
		return target{}, fmt.Errorf("the endpoint %s has no valid URL", name)
	}
	d, ok := tasks.DestinationOf(u)
	if !ok {
		return target{}, fmt.Errorf("the endpoint %s has no http or https URL", name)
	}
	t := target{name: name, url: u, destination: d, header: e.Header}
	if e.Secret == "" {
		return t, nil
	}
	s, known := p.secrets[e.Secret]
	if !known {
		return t, fmt.Errorf("the endpoint %s needs the secret %s; put the key in that environment variable, and add --secret %[2]s=%s", name, e.Secret, d)
	}
	// A key crosses a network in the clear only to a port that the operator named.
	safe := u.Scheme == "https" || literal(d.Host) != nil && literal(d.Host)[0].IsLoopback()
	if !slices.ContainsFunc(s.to, func(to tasks.Destination) bool { return to.Covers(d) && (safe || to.Port != "") }) {
		return t, fmt.Errorf("the endpoint %s would send the secret %s to %s://%s, where it may not go; if it should, add --secret %[2]s=%[4]s", name, e.Secret, u.Scheme, d)
	}
	t.key = s.value
	return t, nil
}
