package image

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/rollfarm/rollfarm/worker/egress"
)

// Policy is what a host's operator lets images have of the host. With only a Gateway it gives
// them public registries, with no login, and runs nothing of their choice outside a sandbox.
type Policy struct {
	// Gateway carries the pulls.
	Gateway *egress.Gateway

	loans []loan
	// ownJob is set where the job's author is the operator.
	ownJob bool
}

// loan lets users pull with the host's login for a registry.
type loan struct {
	// scope is a registry, or a path in one.
	scope string
	// users is empty for everyone.
	users []string
}

// LendLogin takes REGISTRY[/PATH][=USER,...]. Those users, or else all,
// pull what is at or below it with the host's login.
func (p *Policy) LendLogin(entry string) error {
	scope, users, limited := strings.Cut(entry, "=")
	host, path, _ := strings.Cut(strings.TrimSuffix(scope, "/"), "/")
	registry, err := name.NewRegistry(host, name.StrictValidation)
	// Without a dot or a port, an image's first word names an account on Docker Hub.
	valid := err == nil && (strings.ContainsAny(host, ".:") || host == "localhost") &&
		!strings.Contains(scope, "*") && !strings.ContainsAny(path, ":@") && (path == "" || isPlainPath(path))
	granted := loan{scope: strings.TrimSuffix(registry.Name()+"/"+path, "/")}
	if limited {
		granted.users = strings.Split(users, ",")
	}
	if !valid || slices.Contains(granted.users, "") {
		return fmt.Errorf("%q is not a registry or a path in one; "+
			"write it like docker.io/library, ghcr.io/acme or ghcr.io/acme=ann,bob", entry)
	}
	p.loans = append(p.loans, granted)
	return nil
}

// TrustJob takes the job as the operator's own word. Its pulls have the host's logins and
// may go to private registries, and its Debian packages are installed on the host.
func (p *Policy) TrustJob() { p.ownJob = true }

func (p *Policy) trusts() bool { return p == nil || p.ownJob }

// lends reports whether a user's pulls from a repository have the host's login.
func (p *Policy) lends(repository name.Repository, user string) bool {
	return p.trusts() || slices.ContainsFunc(p.loans, func(l loan) bool {
		return strings.HasPrefix(repository.Name()+"/", l.scope+"/") &&
			(l.users == nil || slices.Contains(l.users, user))
	})
}

var plainGateway = egress.New(egress.Policy{}, nil)

func (p *Policy) gateway() *egress.Gateway {
	if p == nil {
		return plainGateway
	}
	return p.Gateway
}

// isPlainPath refuses what a server would tidy into another path, such as lent/../secret.
func isPlainPath(path string) bool {
	return !slices.ContainsFunc(strings.Split(path, "/"), func(part string) bool {
		return strings.Trim(part, ".") == ""
	})
}
