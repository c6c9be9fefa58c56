package egress

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"maps"
	"net"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// Bounds on one rollout's recording.
const (
	maxReplies       = 4096
	maxRecordedBytes = 16 << 20
	// A credential that is shorter is a placeholder, which could match ordinary text.
	shortestCredential = 12
	maxCredentials     = 16
)

// Why a reply is not kept.
const (
	missingTunnel = "a tunnel, such as TLS, is not recorded"
	missingLarge  = "its reply was too large to record"
)

// credentialName matches the headers and query parameters that are taken to hold one.
var credentialName = regexp.MustCompile(`(?i)authorization|cookie|secret|password|credential|signature|(key|token|auth|session)$`)

// Recorder keeps the replies that a rollout's sandboxes get. Its zero value is ready.
type Recorder struct {
	mu        sync.Mutex
	takes     []*take
	size      int
	truncated bool
}

// Recording returns what has been answered so far, or nil if nothing was asked.
func (c *Recorder) Recording() *tasks.Recording {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.takes) == 0 {
		return nil
	}
	recording := &tasks.Recording{Truncated: c.truncated}
	for _, t := range c.takes {
		reply := t.reply
		reply.Body = slices.Clone(reply.Body)
		t.bodySecrets.overwrite(reply.Body)
		recording.Replies = append(recording.Replies, reply)
	}
	return recording
}

func (*Recorder) connects(tasks.Destination) bool { return true }

func (c *Recorder) handle(w http.ResponseWriter, r *http.Request, to addressee, next http.Handler) {
	t := &take{ResponseWriter: w, recorder: c, request: r, to: to}
	t.secrets, t.bodySecrets = credentialsOf(r)
	t.reply = tasks.Reply{Request: to.digest(r, nil), Method: fmt.Sprintf("%.20s", r.Method), To: to.name}
	if !c.add(t) {
		next.ServeHTTP(w, r)
		return
	}
	onward := *r
	if t.body = (&hashedBody{ReadCloser: r.Body, hash: sha256.New(), left: r.ContentLength}); r.Body != http.NoBody {
		onward.Body = t.body
	}
	whole := false // a handler panics to break off
	defer func() { t.end(whole) }()
	next.ServeHTTP(t, &onward)
	whole = true
}

func (c *Recorder) add(t *take) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, spelling := range slices.Concat(t.secrets, t.bodySecrets) {
		c.size += len(spelling)
	}
	if len(c.takes) == maxReplies || c.size > maxRecordedBytes {
		c.truncated = true
		return false
	}
	c.takes = append(c.takes, t)
	return true
}

// credentialsOf finds those that the sandbox itself sends, since a server may echo them.
func credentialsOf(r *http.Request) (secrets, bodySecrets redactor) {
	password, _ := r.URL.User.Password()
	values := []string{password}
	for _, fields := range []map[string][]string{r.Header, r.URL.Query()} {
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			if credentialName.MatchString(name) {
				values = append(values, fields[name]...)
			}
		}
	}
	for _, cookie := range r.Cookies() {
		values = append(values, cookie.Value)
	}
	for _, value := range values[:min(len(values), maxCredentials)] {
		if len(withoutScheme(value)) >= shortestCredential {
			secrets = append(secrets, newRedactor(value)...)
			bodySecrets = append(bodySecrets, newBodyRedactor(value)...)
		}
	}
	return secrets, bodySecrets
}

// take is one reply on its way. Each piece is kept before it is passed on, so a client that has it cannot outrun the recording.
type take struct {
	http.ResponseWriter
	recorder *Recorder
	to       addressee
	// secrets is for headers.
	secrets, bodySecrets redactor
	// These are the handler's alone, and nil once it has ended.
	request *http.Request
	body    *hashedBody
	begun   bool
	// The recorder's lock guards reply.
	reply tasks.Reply
}

func (t *take) Unwrap() http.ResponseWriter { return t.ResponseWriter }

// keep changes the reply, if there is room for so many more bytes.
func (t *take) keep(size int, change func(*tasks.Reply)) {
	c := t.recorder
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case t.reply.Missing != "":
	case size > 0 && c.size+size > maxRecordedBytes:
		c.size, c.truncated = c.size-len(t.reply.Body), true
		t.reply.Body, t.reply.Missing = nil, missingLarge
	default:
		c.size += size
		change(&t.reply)
	}
}

func (t *take) end(whole bool) {
	t.keep(0, func(reply *tasks.Reply) { reply.Broken = !whole })
	t.ResponseWriter, t.request, t.body = nil, nil, nil
}

func (t *take) WriteHeader(status int) {
	if status >= 200 && !t.begun {
		t.begun = true
		t.keepHead(status)
	}
	t.ResponseWriter.WriteHeader(status)
}

func (t *take) keepHead(status int) {
	request := t.to.digest(t.request, t.body.sum())
	t.keep(0, func(reply *tasks.Reply) { reply.Request = request })
	if t.request.Context().Err() != nil {
		return // nobody hears this answer
	}
	header := t.Header()
	if header.Get("Date") == "" { // the server would add the time, and another in a replay
		header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
	}
	var lines []tasks.Header
	size := 0
	for _, name := range slices.Sorted(maps.Keys(header)) {
		if credentialName.MatchString(name) || t.secrets.inName(name) {
			continue
		}
		for _, value := range header[name] {
			lines, size = append(lines, tasks.Header{Name: name, Value: t.secrets.text(value)}), size+32+len(name)+len(value)
		}
	}
	t.keep(size, func(reply *tasks.Reply) { reply.Status, reply.Headers = int64(status), lines })
}

func (t *take) Write(piece []byte) (int, error) {
	if !t.begun {
		t.WriteHeader(http.StatusOK)
	}
	t.keep(len(piece), func(reply *tasks.Reply) { reply.Body = append(reply.Body, piece...) })
	return t.ResponseWriter.Write(piece)
}

func (t *take) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	t.keep(0, func(reply *tasks.Reply) { reply.Missing = missingTunnel })
	return http.NewResponseController(t.ResponseWriter).Hijack()
}

// hashedBody is a request's, which a transport reads on a goroutine of its own.
type hashedBody struct {
	io.ReadCloser
	mu   sync.Mutex
	hash hash.Hash
	// left is negative while the length is not known.
	left int64
}

func (b *hashedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hash.Write(p[:n])
	if b.left -= int64(n); err == io.EOF {
		b.left = 0
	}
	return n, err
}

// sum is nil if the reply came before the body's end.
func (b *hashedBody) sum() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.left != 0 {
		return nil
	}
	return b.hash.Sum(nil)
}
