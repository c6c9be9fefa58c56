package api

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// bodyStall is how long a request's body may pause. As a whole it may take any time.
const bodyStall = time.Minute

type requestMetrics struct {
	total       *prometheus.CounterVec
	seconds     *prometheus.HistogramVec
	auditErrors prometheus.Counter
}

// A route is a pattern of ours, so no client can add a label.
func newRequestMetrics(registry prometheus.Registerer) requestMetrics {
	m := requestMetrics{
		prometheus.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_http_requests_total", Help: "HTTP requests, by route and status."}, []string{"route", "code"}),
		prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "rollfarm_http_request_seconds", Help: "Time until an HTTP request's answer began.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"route"}),
		prometheus.NewCounter(prometheus.CounterOpts{Name: "rollfarm_audit_errors_total", Help: "Events that could not be written to the audit log."}),
	}
	registry.MustRegister(m.total, m.seconds, m.auditErrors)
	return m
}

// visit is one request, and the writer of its answer.
type visit struct {
	http.ResponseWriter
	server *server
	route  string
	rule   rule
	remote string
	began  time.Time
	change bool

	who            access.Principal
	target, detail string
	// refused is set for what the status does not show to be a refusal.
	refused bool
	// fault is the farm's, and bodyFault the client's.
	fault     error
	bodyFault *huma.ErrorModel
	status    int
}

type visitKey struct{}

func visitOf(ctx context.Context) *visit { return ctx.Value(visitKey{}).(*visit) }

// describe tells the audit log what a request acted on, and optionally how.
func describe(ctx context.Context, target, detail string) {
	v := visitOf(ctx)
	v.target, v.detail = target, detail
}

// conceal tells the audit log that the request asked for what is another's, though it is told that there is no such thing.
func conceal(ctx context.Context) {
	v := visitOf(ctx)
	v.refused, v.detail = true, "it belongs to another user"
}

func (s *server) beginVisit(w http.ResponseWriter, r *http.Request, route string, rule rule) (*visit, *http.Request) {
	v := &visit{
		ResponseWriter: w, server: s, route: route, rule: rule, remote: hostOf(r.RemoteAddr), began: time.Now(),
		change: !rule.quiet && r.Method != http.MethodGet && r.Method != http.MethodHead, target: r.PathValue(rule.target),
	}
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	return v, r.WithContext(context.WithValue(r.Context(), visitKey{}, v))
}

func (v *visit) refuse(p *huma.ErrorModel) {
	v.refused, v.detail = true, p.Detail
	writeProblem(v, p)
}

func (v *visit) Unwrap() http.ResponseWriter { return v.ResponseWriter }

func (v *visit) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		v.settle(status)
	}
	v.ResponseWriter.WriteHeader(status)
}

func (v *visit) Write(data []byte) (int, error) {
	v.settle(http.StatusOK)
	return v.ResponseWriter.Write(data)
}

func (v *visit) Flush() {
	v.settle(http.StatusOK)
	_ = http.NewResponseController(v.ResponseWriter).Flush()
}

func (v *visit) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	v.settle(http.StatusSwitchingProtocols)
	return http.NewResponseController(v.ResponseWriter).Hijack()
}

// end records a request whose handler panicked.
func (v *visit) end() { v.settle(http.StatusInternalServerError) }

// settle records the request before its client hears of the outcome. Only the first call counts.
func (v *visit) settle(status int) {
	if v.status != 0 {
		return
	}
	v.status = status
	switch header := v.Header(); status {
	case http.StatusUnauthorized:
		header.Set("WWW-Authenticate", `Bearer realm="rollfarm"`)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		header.Set("Retry-After", cmp.Or(header.Get("Retry-After"), "2"))
	}
	s, took := v.server, time.Since(v.began)
	s.metrics.total.WithLabelValues(v.route, strconv.Itoa(status)).Inc()
	s.metrics.seconds.WithLabelValues(v.route).Observe(took.Seconds())

	event := access.Event{
		User: v.who.User, Role: v.who.Role, TokenID: v.who.TokenID, Remote: v.remote,
		Action: v.route, Target: access.Redact(v.target), Detail: v.detail, Status: status, Outcome: access.Done,
	}
	switch {
	case v.refused || status >= 400 && status < 500:
		event.Outcome = access.Refused
	case status >= 500:
		event.Outcome = access.Failed
	}
	attributes := []any{"route", v.route, "target", event.Target, "status", status, "user", v.who.User, "remote", v.remote, "ms", took.Milliseconds()}
	level := slog.LevelDebug
	if v.fault != nil {
		level, attributes = slog.LevelWarn, append(attributes, "error", access.Redact(v.fault.Error()))
	}
	s.Log.Log(context.Background(), level, "request", attributes...)
	denied := status == http.StatusUnauthorized || status == http.StatusForbidden || status == http.StatusRequestEntityTooLarge
	if v.change || v.refused || denied || status == http.StatusSwitchingProtocols {
		if err := s.Audit.Record(event); err != nil {
			s.metrics.auditErrors.Inc()
			s.Log.Error("an event is missing from the audit log", append(attributes, "audit_error", err)...)
		}
	}
}

func (v *visit) awaitBody() {
	_ = http.NewResponseController(v.ResponseWriter).SetReadDeadline(time.Now().Add(bodyStall))
}

// body is a request's, bounded in size and in its pauses, and cut off when the token is revoked.
type body struct {
	io.ReadCloser
	ctx   context.Context
	visit *visit
	err   error
}

func (b *body) Read(data []byte) (n int, err error) {
	// The server lifts the deadline at the body's end. One set after that would cancel a slow handler.
	if b.err = cmp.Or(b.err, b.ctx.Err()); b.err != nil {
		return 0, b.err
	}
	b.visit.awaitBody()
	n, b.err = b.ReadCloser.Read(data)
	if limit, ok := errors.AsType[*http.MaxBytesError](b.err); ok {
		b.visit.bodyFault = tooLarge(limit.Limit)
	} else if b.err != nil && b.err != io.EOF {
		b.visit.bodyFault = problem(http.StatusRequestTimeout, "the request's body stalled or broke off; send it again")
	}
	return n, b.err
}
