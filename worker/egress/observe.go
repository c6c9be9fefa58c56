package egress

import (
	"bufio"
	"bytes"
	"cmp"
	"net"
	"net/http"
)

// Observer hears of each request as it starts, on any goroutine, and returns what hears of its answer.
type Observer func(method, url string) (answer func(allowed bool, status int))

// observed shows a handler's requests to the observer, without their queries and credentials.
func (s *Session) observed(address string, handler http.Handler) http.Handler {
	if s.observer == nil {
		return handler
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		url, hijacked := r.URL.Scheme+"://"+r.URL.Host+r.URL.EscapedPath(), http.StatusSwitchingProtocols
		if r.Method == http.MethodConnect {
			url, hijacked = r.URL.Host, http.StatusOK
		} else if e := cmp.Or(s.endpoints[address], s.endpoints[r.URL.Host]); e != nil {
			url = "endpoint://" + e.name + r.URL.EscapedPath()
		} else if r.URL.Host == "" {
			url = r.URL.EscapedPath()
		}
		handler.ServeHTTP(&observedWriter{ResponseWriter: w, answer: s.observer(r.Method, url), hijacked: hijacked}, r)
	})
}

// observeForward tells of a connection to a forwarded port.
func (s *Session) observeForward(address string, err error) {
	if s.observer != nil {
		s.observer("TCP", address)(!IsRefusal(err), 0)
	}
}

type observedWriter struct {
	http.ResponseWriter
	answer           func(allowed bool, status int)
	status, hijacked int
	wrote            bool
}

func (w *observedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *observedWriter) WriteHeader(status int) {
	w.status = status
	w.answer(true, status)
	w.ResponseWriter.WriteHeader(status)
}

// Write tells our refusals from a server's by their words, which holds for recorded answers too.
func (w *observedWriter) Write(p []byte) (int, error) {
	if !w.wrote {
		w.wrote = true
		w.answer(w.status != http.StatusForbidden || !bytes.HasPrefix(p, []byte("rollfarm: ")), cmp.Or(w.status, http.StatusOK))
	}
	return w.ResponseWriter.Write(p)
}

func (w *observedWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.answer(true, w.hijacked)
	return http.NewResponseController(w.ResponseWriter).Hijack()
}
