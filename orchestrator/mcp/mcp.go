// Package mcp gives models live sandboxes as tools, by the Model Context Protocol.
// The tools are a client of the sandboxes' routes, wherever those are served.
package mcp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/livewire"
)

// MaxMessage bounds what a client sends at once, in bytes.
const MaxMessage = 16 << 20

// Farm makes requests of the sandboxes' routes, as a *client.Client does. A refusal is an error.
type Farm interface {
	Do(ctx context.Context, method, path, contentType string, body io.Reader) (*http.Response, error)
}

// session is one client's use of a farm.
type session struct {
	farm  Farm
	terms livewire.SandboxTerms

	mu sync.Mutex
	// made has the paths of what the client has made and not destroyed.
	made []string
}

// A person may be slow to answer a model, so these are longer than a trainer's.
var (
	farmTerms  = livewire.SandboxTerms{Lifetime: 8 * 3600, IdleTimeout: 1800}
	localTerms = livewire.SandboxTerms{Lifetime: 86400, IdleTimeout: 86400}
)

type requestKey struct{}

// Handler serves streamable HTTP. It keeps nothing between requests, so any server may get the next.
// The tools call api with the credentials of the request.
func Handler(api http.Handler) http.Handler {
	server := sync.OnceValue(func() *sdk.Server {
		return newServer(func(ctx context.Context) *session {
			outer, _ := ctx.Value(requestKey{}).(*http.Request)
			return &session{farm: inProcess{api, outer}, terms: farmTerms}
		})
	})
	protocol := sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server() }, &sdk.StreamableHTTPOptions{
		Stateless: true, JSONResponse: true, MaxRequestBodyBytes: MaxMessage,
		DisableLocalhostProtection: true, // the API's guard sees to origins, and lets a proxy on this host in
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		protocol.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), requestKey{}, r)))
	})
}

// ServeLocal speaks to one client until it goes, and serves its tools by a handler of this process.
func ServeLocal(ctx context.Context, sandboxes http.Handler, in io.ReadCloser, out io.WriteCloser) error {
	return (&session{farm: inProcess{sandboxes, &http.Request{}}, terms: localTerms}).serve(ctx, in, out)
}

// Serve speaks to one client until it goes, and then destroys what it has left on the farm.
func Serve(ctx context.Context, farm Farm, in io.ReadCloser, out io.WriteCloser) error {
	s := &session{farm: farm, terms: farmTerms}
	defer s.cleanUp(context.WithoutCancel(ctx))
	return s.serve(ctx, in, out)
}

func (s *session) serve(ctx context.Context, in io.ReadCloser, out io.WriteCloser) error {
	// The SDK would let the calls under way run to their ends.
	present, gone := context.WithCancel(ctx)
	defer gone()
	server := newServer(func(context.Context) *session { return s })
	server.AddReceivingMiddleware(func(next sdk.MethodHandler) sdk.MethodHandler {
		return func(ctx context.Context, method string, request sdk.Request) (sdk.Result, error) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(present, cancel)()
			return next(ctx, method, request)
		}
	})
	err := server.Run(ctx, &sdk.IOTransport{Reader: watched{in, gone}, Writer: out, MaxLineLength: MaxMessage})
	if present.Err() != nil {
		return nil
	}
	return err
}

// watched tells of its reader's end.
type watched struct {
	io.ReadCloser
	ended func()
}

func (w watched) Read(data []byte) (int, error) {
	n, err := w.ReadCloser.Read(data)
	if err == io.EOF {
		w.ended()
	}
	return n, err
}

func (s *session) remember(path string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.made = append(s.made, path)
}

func (s *session) forget(path string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.made = slices.DeleteFunc(s.made, func(made string) bool { return made == path })
}

// cleanUp leaves to the farm's reaper what it cannot destroy in time.
func (s *session) cleanUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	var deleting sync.WaitGroup
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, path := range s.made {
		deleting.Go(func() { _ = s.call(ctx, "DELETE "+path, nil, nil) })
	}
	deleting.Wait()
}

// call sends in as JSON, and decodes the answer into out. Either may be nil.
func (s *session) call(ctx context.Context, route string, in, out any) (err error) {
	var data []byte
	if in != nil {
		if data, err = jsonio.Marshal(in); err != nil {
			return err
		}
	}
	if data, err = s.send(ctx, route, "application/json", data); err != nil || out == nil {
		return err
	}
	return json.Unmarshal(data, out)
}

func (s *session) send(ctx context.Context, route, contentType string, body []byte) ([]byte, error) {
	method, path, _ := strings.Cut(route, " ")
	response, err := s.farm.Do(ctx, method, path, contentType, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	return io.ReadAll(response.Body)
}

// inProcess is a Farm whose requests come from whoever made outer, and end with it.
type inProcess struct {
	handler http.Handler
	outer   *http.Request
}

func (p inProcess) Do(ctx context.Context, method, path, contentType string, body io.Reader) (_ *http.Response, err error) {
	if p.outer == nil {
		return nil, errors.New("the tool was called outside of a request")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.outer.Context(), cancel)()
	request, err := http.NewRequestWithContext(ctx, method, path, body)
	if err != nil {
		return nil, err
	}
	request.Host, request.RemoteAddr = p.outer.Host, p.outer.RemoteAddr
	request.Header = http.Header{"Content-Type": {contentType}, "Authorization": p.outer.Header["Authorization"]}
	defer func() {
		if recover() != nil { // as a server would
			err = errors.New("the answer broke off; try again")
		}
	}()
	answer := &recorder{header: http.Header{}, status: http.StatusOK}
	p.handler.ServeHTTP(answer, request)
	response := &http.Response{StatusCode: answer.status, Body: io.NopCloser(answer)}
	if answer.status >= http.StatusMultipleChoices {
		return nil, livewire.ReadFailure(response)
	}
	return response, nil
}

// recorder keeps an answer. The tools ask only for small ones.
type recorder struct {
	bytes.Buffer
	header http.Header
	status int
}

func (r *recorder) Header() http.Header    { return r.header }
func (r *recorder) WriteHeader(status int) { r.status = status }
