package egress

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/rollfarm/rollfarm/tasks"
)

// Registry returns the host's way to the container registry at HOST[:PORT]. It holds every request to the rule
// for private addresses, wherever a redirect or a token realm leads,
// and fails at once if the registry itself is refused.
//
// own says that the operator's job file names the registry. It may then be private, and
// if it is, so may the servers that it sends its clients on to.
func (g *Gateway) Registry(ctx context.Context, address string, own bool) (http.RoundTripper, error) {
	t := &registryTransport{gateway: g}
	err := t.check(ctx, address)
	if t.trusted = own && err != nil; t.trusted {
		err = t.check(ctx, address)
	}
	if IsRefusal(err) { // one that merely cannot be reached may have its image in the cache
		return nil, err
	}
	return t, nil
}

type registryTransport struct {
	gateway *Gateway
	trusted bool
}

// check tries both schemes, since they differ in their port where the address has none.
func (t *registryTransport) check(ctx context.Context, address string) error {
	_, err := t.route(ctx, &url.URL{Scheme: "https", Host: address})
	if IsRefusal(err) {
		if _, plain := t.route(ctx, &url.URL{Scheme: "http", Host: address}); plain == nil {
			return nil
		}
	}
	return err
}

func (t *registryTransport) route(ctx context.Context, u *url.URL) (route, error) {
	d, ok := tasks.DestinationOf(u)
	if !ok {
		return route{}, refusal(fmt.Sprintf("%.100q is no http or https server", u.Scheme+"://"+u.Host))
	}
	return t.gateway.route(ctx, u.Scheme, d, t.trusted || t.gateway.policy.names(d))
}

func (t *registryTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	way, err := t.route(r.Context(), r.URL)
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	return t.gateway.endpoints.RoundTrip(withRoute(r, way))
}
