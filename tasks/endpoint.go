package tasks

import (
	"cmp"
	"net"
	"net/url"
	"regexp"
	"strings"
)

// Endpoint is a server that the agent calls through the host.
type Endpoint struct {
	URL string `json:"url"`
	// Secret is the name of a key that the worker's operator holds, never the key.
	Secret string `json:"secret,omitempty"`
	// Header carries the key; empty means Authorization, as a bearer token.
	Header string `json:"header,omitempty"`
}

// EndpointVariable names the variable that holds an endpoint's URL inside the sandbox.
func EndpointVariable(name string) string {
	return "ROLLFARM_ENDPOINT_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
}

// DestinationOf returns the one host and port of an http or https URL, and reports whether it has them.
func DestinationOf(u *url.URL) (Destination, bool) {
	port, known := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	d, ok := ParseDestination(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)))
	return d, ok && known && d.Port != "" && !strings.Contains(d.Host, "*")
}

var (
	endpointName = regexp.MustCompile(`^[A-Za-z][\w-]{0,63}$`)
	secretName   = regexp.MustCompile(`^[A-Za-z_]\w{0,63}$`)
	headerName   = matching(`[A-Za-z][\w-]*`, "the name of a header", "x-api-key")
)

const maxEndpoints = 64

func endpoints(v value) map[string]Endpoint {
	all, variables := map[string]Endpoint{}, map[string]string{}
	for _, e := range v.entries() {
		variable := EndpointVariable(e.name)
		if !endpointName.MatchString(e.name) {
			e.key.fail("this cannot name an endpoint; use letters, digits, - and _, like llm")
		} else if other, taken := variables[variable]; taken {
			e.key.fail("this and %q would both be %s; rename one", other, variable)
		}
		variables[variable], all[e.name] = e.name, endpoint(e.value)
	}
	if len(all) > maxEndpoints {
		v.fail("there are more than %d endpoints; remove some", maxEndpoints)
	}
	return all
}

func endpoint(v value) (e Endpoint) {
	if !v.isMapping() {
		return Endpoint{URL: endpointURL(v)}
	}
	faults := v.d.faults
	set := v.object(keys{"url": into(&e.URL, endpointURL), "secret": into(&e.Secret, secret), "header": into(&e.Header, headerName)})
	switch {
	case v.d.faults > faults:
	case e.URL == "":
		v.fail("the endpoint has no url; add one, like https://example.org/v1")
	case e.Header != "" && e.Secret == "":
		set["header"].fail("a header carries a secret; add secret or remove it")
	}
	return e
}

// Neither of these two quotes what it refuses, which may be a key.

func secret(v value) string {
	s, ok := v.scalar()
	if ok && !secretName.MatchString(s) {
		v.fail("this is not the name of a secret; write a name like API_KEY, never the key, and run with --secret API_KEY=HOST")
	}
	return s
}

func endpointURL(v value) string {
	s, ok := v.scalar()
	if !ok {
		return ""
	}
	u, err := url.Parse(s)
	if err == nil {
		_, ok = DestinationOf(u)
	}
	if err != nil || !ok || u.Fragment != "" {
		v.fail("this is not an http or https URL; write it like http://localhost:8000/v1")
	} else if u.User != nil {
		v.fail("a password in the URL would be stored with the results; remove it, and write {url: URL, secret: NAME}")
	}
	return s
}
