package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
)

// proxy serves CONNECT, and requests for an absolute URL.
func (s *Session) proxy(w http.ResponseWriter, r *http.Request) {
	u := r.URL
	if r.Method == http.MethodConnect {
		u = &url.URL{Scheme: "https", Host: r.URL.Host}
	} else if e := s.endpoints[u.Host]; e != nil { // no_proxy is not always heeded
		e.ServeHTTP(w, r)
		return
	}
	d, ok := tasks.DestinationOf(u)
	if !ok {
		http.Error(w, "rollfarm: this is an HTTP proxy; send CONNECT HOST:PORT, or a request for an http or https URL", http.StatusBadRequest)
		return
	}
	way, err := s.route(r.Context(), u.Scheme, d)
	switch {
	case err != nil:
		s.fail(w, r, d, err)
	case r.Method == http.MethodConnect:
		s.connect(w, r, way)
	default:
		relay := httputil.ReverseProxy{
			Transport: s.transport, FlushInterval: -1, ErrorLog: quiet,
			Rewrite:      func(p *httputil.ProxyRequest) { p.Out.URL.RawQuery = p.In.URL.RawQuery },
			ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { s.fail(w, r, d, err) },
		}
		relay.ServeHTTP(w, withRoute(r, way))
	}
}

// route checks the job's list before anything is resolved, since a lookup can carry data out.
func (s *Session) route(ctx context.Context, scheme string, d tasks.Destination) (route, error) {
	covers := func(entry tasks.Destination) bool { return entry.Covers(d) }
	if !s.build && !slices.ContainsFunc(s.allow, covers) {
		return route{}, refusal(fmt.Sprintf("%s is not allowed; to allow it, add %q to the job's network.allow", d, d.String()))
	}
	named := func(entry tasks.Destination) bool { return entry.Host == d.Host && covers(entry) }
	return s.gateway.route(ctx, scheme, d, slices.ContainsFunc(s.allow, named) && s.gateway.policy.names(d))
}

func (s *Session) fail(w http.ResponseWriter, r *http.Request, d tasks.Destination, err error) {
	status, reason := s.record(r.Context(), d, err)
	http.Error(w, "rollfarm: "+reason, status)
}

// record notes a request that was refused or failed, and words the answer.
func (s *Session) record(ctx context.Context, d tasks.Destination, err error) (status int, reason string) {
	if refused, ok := errors.AsType[refusal](err); ok {
		if s.gateway.onRefusal != nil {
			s.gateway.onRefusal(string(refused))
		}
		return http.StatusForbidden, string(refused)
	}
	reason = fmt.Sprintf("%s cannot be reached: %v", d, err)
	lookup, _ := errors.AsType[*net.DNSError](err)
	madeUp := lookup != nil && lookup.IsNotFound && !slices.ContainsFunc(s.allow, func(entry tasks.Destination) bool { return entry.Host == d.Host })
	if ctx.Err() == nil && !madeUp {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unreachable = reason
	}
	return http.StatusBadGateway, reason
}

// Unreachable describes the last allowed destination that could not be reached, or is empty.
func (s *Session) Unreachable() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unreachable
}

func (s *Session) connect(w http.ResponseWriter, r *http.Request, way route) {
	outside, err := s.gateway.tunnel(s.ctx, way)
	if err != nil {
		s.fail(w, r, way.to, err)
		return
	}
	inside, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		_ = outside.Close()
		return
	}
	_, _ = io.WriteString(inside, "HTTP/1.1 200 Connection established\r\n\r\n")
	early := io.LimitReader(buffered, int64(buffered.Reader.Buffered()))
	s.join(bufferedConn{inside, io.MultiReader(early, inside)}, outside)
}

// forward carries a port of the sandbox's loopback to the host's.
func (s *Session) forward(l net.Listener, d tasks.Destination) {
	for {
		inside, err := l.Accept()
		if err != nil {
			return
		}
		if s.tape != nil && !s.tape.connects(d) {
			_ = inside.Close()
			continue
		}
		go func() {
			var outside net.Conn
			way, err := s.route(s.ctx, "http", d)
			if err == nil {
				outside, err = s.gateway.tunnel(s.ctx, way)
			}
			if s.observeForward(d.String(), err); err != nil {
				s.record(s.ctx, d, err)
				_ = inside.Close()
				return
			}
			s.join(inside, outside)
		}()
	}
}

// join copies both ways until both have ended, either fails, or the session closes.
func (s *Session) join(inside, outside net.Conn) {
	end := func() { _, _ = inside.Close(), outside.Close() }
	defer end()
	defer context.AfterFunc(s.ctx, end)()
	done := make(chan struct{}, 2)
	pour := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil || closeWrite(to) != nil {
			end()
		}
		done <- struct{}{}
	}
	go pour(outside, inside)
	go pour(inside, outside)
	<-done
	<-done
}
