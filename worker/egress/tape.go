package egress

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/tasks"
)

// Tape stands between a rollout's sandboxes and the network: a *Recorder, or a *Player.
type Tape interface {
	// handle answers a request, with the help of next if it may.
	handle(w http.ResponseWriter, r *http.Request, to addressee, next http.Handler)
	// connects reports whether a connection that is not HTTP may be made.
	connects(d tasks.Destination) bool
}

// addressee is whom a request is for.
type addressee struct {
	name string
	// allowed keeps the replies to a grader from an agent that has another network.
	allowed string
}

// taped puts the session's tape, if it has one, in front of a handler.
func (s *Session) taped(next http.Handler) http.Handler {
	if s.tape == nil {
		return next
	}
	allowed := fmt.Sprint(s.allow)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		e, direct := next.(*endpoint)
		if !direct {
			e = s.endpoints[r.URL.Host]
		}
		to := addressee{fmt.Sprintf("%.300s", r.URL.Host), allowed}
		if e != nil {
			to.name = "endpoint " + e.name
		}
		s.tape.handle(w, r, to, next)
	})
}

// digest names a request. A nil sum of its body stands for any body.
func (a addressee) digest(r *http.Request, body []byte) string {
	parts := []string{a.allowed, a.name, r.Method, r.URL.Scheme, r.URL.RequestURI(), r.Header.Get("Range")}
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %x", parts, body)))
}

const maxUnrecorded = 20

// Player answers requests from a recording. Equal requests get their replies in the recorded order.
type Player struct {
	live, truncated bool

	mu         sync.Mutex
	replies    map[string][]tasks.Reply
	unrecorded []string
}

// NewPlayer takes nil for an empty recording. If live, a request that has no recording goes to the network.
func NewPlayer(recording *tasks.Recording, live bool) *Player {
	p := &Player{live: live, replies: map[string][]tasks.Reply{}}
	if recording != nil {
		p.truncated = recording.Truncated
		for _, reply := range recording.Replies {
			p.replies[reply.Request] = append(p.replies[reply.Request], reply)
		}
	}
	return p
}

// Unrecorded describes the first few different requests that had no recording.
func (p *Player) Unrecorded() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.unrecorded)
}

func (p *Player) miss(request string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.unrecorded) < maxUnrecorded && !slices.Contains(p.unrecorded, request) {
		p.unrecorded = append(p.unrecorded, request)
	}
}

func (p *Player) connects(d tasks.Destination) bool {
	p.miss(fmt.Sprintf("a connection to %s (a forwarded port is not recorded)", d))
	return p.live
}

func (p *Player) take(requests ...string) (reply tasks.Reply, found bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, request := range requests {
		if left := p.replies[request]; len(left) > 0 {
			p.replies[request] = left[1:]
			return left[0], true
		}
	}
	return reply, false
}

func (p *Player) handle(w http.ResponseWriter, r *http.Request, to addressee, next http.Handler) {
	hash := sha256.New()
	body, release, err := p.hold(r, hash)
	defer release()
	if err != nil {
		http.Error(w, "rollfarm: cannot read the request: "+err.Error(), http.StatusBadRequest)
		return
	}
	reply, found := p.take(to.digest(r, hash.Sum(nil)), to.digest(r, nil))
	if found && reply.Missing == "" {
		play(w, r, reply)
		return
	}
	request := fmt.Sprintf("%.20s %s %.200s", r.Method, to.name, r.URL.EscapedPath())
	switch {
	case r.Method == http.MethodConnect:
		request = fmt.Sprintf("CONNECT %s (%s)", to.name, missingTunnel)
	case found:
		request += " (" + reply.Missing + ")"
	case p.truncated:
		request += " (the recording was full)"
	}
	if p.miss(request); !p.live {
		http.Error(w, "rollfarm: this replay has no recording of "+request, http.StatusBadGateway)
		return
	}
	onward := *r
	onward.Body = body
	next.ServeHTTP(w, &onward)
}

// hold reads a request's body into hash. If it may be needed again, it is kept on disk until release.
func (p *Player) hold(r *http.Request, hash io.Writer) (body io.ReadCloser, release func(), err error) {
	if !p.live || r.Body == http.NoBody {
		_, err = io.Copy(hash, r.Body)
		return http.NoBody, func() {}, err
	}
	f, err := scratch.File("")
	if err != nil {
		return nil, func() {}, err
	}
	size, err := io.Copy(io.MultiWriter(hash, f), http.MaxBytesReader(nil, r.Body, maxBody))
	return io.NopCloser(io.NewSectionReader(f, 0, size)), func() { _ = f.Close() }, err
}

func play(w http.ResponseWriter, r *http.Request, reply tasks.Reply) {
	if reply.Status < 200 || reply.Status > 999 { // none came, so the client must give up again
		<-r.Context().Done()
		panic(http.ErrAbortHandler)
	}
	for _, h := range reply.Headers {
		w.Header().Add(h.Name, h.Value)
	}
	w.WriteHeader(int(reply.Status))
	_ = http.NewResponseController(w).Flush() // or the server would add headers of its own
	_, _ = w.Write(reply.Body)
	if reply.Broken {
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}
}
