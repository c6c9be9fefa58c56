package api

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/orchestrator/access"
)

var errNoToken = errors.New("this farm needs a token, sent as Authorization: Bearer TOKEN")

// guard lets through to next only what the rule allows, and records what becomes of it.
func (s *server) guard(route string, rule rule, next http.Handler) http.Handler {
	rule.maxBody = cmp.Or(rule.maxBody, defaultMaxBody)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		v, r := s.beginVisit(w, r, route, rule)
		defer v.end()
		if rule.maxBody != unbounded && r.ContentLength != 0 {
			v.awaitBody() // even a refusal waits for some of the body
		}
		if refusal := s.checkOrigin(r); refusal != nil {
			v.refuse(refusal)
			return
		}
		ctx, release, refusal := s.login(v, r)
		if release != nil {
			defer release()
		}
		v.who = access.From(ctx)
		if refusal == nil {
			refusal = s.admit(v, r)
		}
		if refusal != nil {
			v.refuse(refusal)
			return
		}
		r = r.WithContext(ctx)
		if rule.maxBody != unbounded && r.ContentLength != 0 {
			r.Body = &body{ReadCloser: http.MaxBytesReader(w, r.Body, rule.maxBody), ctx: ctx, visit: v}
		}
		next.ServeHTTP(v, r)
		v.settle(http.StatusOK)
	})
}

// checkOrigin keeps pages in a browser from using the farm in their visitor's name.
func (s *server) checkOrigin(r *http.Request) *huma.ErrorModel {
	foreign := problem(http.StatusForbidden, "the request comes from a web page of another origin, which this farm does not serve")
	if s.RequireTokens {
		if new(http.CrossOriginProtection).Check(r) != nil {
			return foreign
		}
		return nil
	}
	// A page can point its own name at loopback, and is then of the same origin.
	if !isLoopback(hostOf(r.Host)) {
		return problem(http.StatusForbidden, "a farm without tokens answers only to localhost and loopback addresses; use one, or serve with --auth")
	}
	scheme := "http://"
	if r.TLS != nil {
		scheme = "https://"
	}
	// Another port of this host is "same-site", and no more to be trusted.
	site, origin := r.Header.Get("Sec-Fetch-Site"), r.Header.Get("Origin")
	if site != "" && site != "same-origin" && site != "none" || origin != "" && !strings.EqualFold(origin, scheme+r.Host) {
		return foreign
	}
	return nil
}

func hostOf(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		return host
	}
	return strings.Trim(address, "[]")
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}

// isLocal is false too for what a proxy on this host passes on from elsewhere, if it says so.
func isLocal(r *http.Request) bool {
	return isLoopback(hostOf(r.RemoteAddr)) && r.Header.Get("Forwarded")+r.Header.Get("X-Forwarded-For")+r.Header.Get("X-Real-Ip") == ""
}

// login returns the request's context with its Principal. release may be nil.
func (s *server) login(v *visit, r *http.Request) (ctx context.Context, release func(), refusal *huma.ErrorModel) {
	ctx = r.Context()
	header := r.Header.Get("Authorization")
	scheme, secret, _ := strings.Cut(header, " ")
	if !strings.EqualFold(scheme, "Bearer") {
		secret = ""
	}
	if v.rule.pathToken != "" {
		secret = r.PathValue(v.rule.pathToken)
	}
	switch secret = strings.TrimSpace(secret); {
	case secret == "" && header == "" && !s.RequireTokens && isLocal(r):
		if err := access.CheckLocal(ctx); err == nil {
			ctx = access.With(ctx, access.Local)
		} else if !v.rule.anyone {
			refusal = problem(http.StatusUnauthorized, "this request needs a token, since %v; "+
				"the server's own account can make one with `rollfarm token create`", err)
		}
		return ctx, nil, refusal
	case secret == "" && v.rule.anyone:
		return ctx, nil, nil
	case secret == "":
		return ctx, nil, problem(http.StatusUnauthorized, "%v", errNoToken)
	}
	ctx, release, err := s.Tokens.Login(ctx, secret)
	if errors.Is(err, access.ErrUnknown) {
		// Known tokens are not held up, or one bad client would lock out all who share its address.
		if wait := s.failedLogins.Take(network(v.remote)); wait > 0 {
			return ctx, nil, v.slowDown(wait, "too many unknown tokens have come from this address; check the token")
		}
		lookup, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		if err := s.Tokens.Refresh(lookup, secret); err != nil {
			v.fault = err
			return ctx, nil, problem(http.StatusServiceUnavailable, "the farm cannot check the token at present; try again")
		}
		ctx, release, err = s.Tokens.Login(ctx, secret)
	}
	if err != nil {
		return ctx, nil, unauthorized(err)
	}
	return ctx, release, nil
}

// network widens an IPv6 address to the /64 that one host commonly has.
func network(remote string) string {
	if ip, err := netip.ParseAddr(remote); err == nil && ip.Unmap().Is6() {
		return netip.PrefixFrom(ip, 64).Masked().String()
	}
	return remote
}

func (s *server) admit(v *visit, r *http.Request) *huma.ErrorModel {
	if !v.rule.anyone && !v.who.May(v.rule.role) {
		return problem(http.StatusForbidden, "this takes the role %s, and the token has the role %s; ask an admin of the farm for another", v.rule.role, v.who.Role)
	}
	if !v.rule.anyone && !v.rule.unmetered {
		if wait := s.requests.Take(v.who.User); wait > 0 {
			return v.slowDown(wait, "too many requests; each user may make "+strconv.FormatFloat(s.Rate, 'g', -1, 64)+" a second")
		}
	}
	if v.rule.maxBody != unbounded && r.ContentLength > v.rule.maxBody {
		return tooLarge(v.rule.maxBody)
	}
	return nil
}

func (v *visit) slowDown(wait time.Duration, why string) *huma.ErrorModel {
	v.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(wait.Seconds()))))
	return problem(http.StatusTooManyRequests, "%s", why)
}
