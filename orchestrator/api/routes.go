package api

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

const (
	defaultMaxBody = 1 << 20
	unbounded      = -1
)

// rule says how a route is guarded. With the zero value, nobody may use it.
type rule struct {
	// role is what the route takes. Users pass for viewers, so such a route must ask Principal.Sees.
	role access.Role
	// anyone lets in requests without a token, which then have no Principal, unless the server is on loopback.
	anyone bool
	// pathToken names a wildcard that holds the token, for clients that can send no header. Paths are never logged.
	pathToken string
	// maxBody is in bytes. Zero means defaultMaxBody.
	maxBody int64
	// streamed hands the body on as it comes.
	// The handler must keep little of it in memory, or see to the budget itself.
	streamed bool
	// anyText says that the body may not be JSON, so the handler must bound its values.
	anyText bool
	// cost is the memory that a request may take beyond what follows from its body.
	cost int64
	// budget, if set, is used in place of the server's.
	budget *budget.Budget
	// unmetered frees the route of the limit on rate.
	unmetered bool
	// quiet keeps what succeeds out of the audit log, where otherwise all but GET and HEAD goes.
	quiet bool
	// target names the wildcard that the audit log gives as the target. A handler may call describe instead.
	target string
}

// reply is an operation's output when that is only a JSON body.
type reply[T any] struct{ Body T }

// StreamedBody takes a request's body as a stream, which huma would otherwise hold in memory.
type StreamedBody struct{ body io.Reader }

// Resolve implements huma.Resolver.
func (in *StreamedBody) Resolve(ctx huma.Context) []error {
	in.body = ctx.BodyReader()
	return nil
}

// handle adds a plain handler, which the OpenAPI document leaves out. The pattern is one of http.ServeMux.
func (s *server) handle(pattern string, r rule, handler http.Handler) {
	if !r.streamed && r.maxBody != unbounded {
		handler = s.withinBudget(r, handler)
	}
	s.mux.Handle(pattern, s.guard(pattern, r, handler))
}

// fallible is a plain handler that may return an error before it writes, as an operation's does.
func fallible(s *server, handler func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := handler(w, r); err != nil {
			writeProblem(w, s.asProblem(r.Context(), err))
		}
	})
}

// operation adds a route, "METHOD /path", that is validated and documented by its types.
// The handler returns a problem for the client's faults. Any other error is the farm's, and a 503.
func operation[I, O any](s *server, pattern, id, summary string, r rule, handler func(context.Context, *I) (*O, error), more ...func(*huma.Operation)) {
	op := huma.Operation{
		OperationID: id, Summary: summary, Metadata: map[string]any{"rule": r},
		MaxBodyBytes: unbounded, BodyReadTimeout: unbounded, // the guard sees to both
	}
	op.Method, op.Path, _ = strings.Cut(pattern, " ")
	if !r.anyone {
		op.Description = fmt.Sprintf("Takes the role `%s`.", r.role)
		op.Security = []map[string][]string{{"token": {}}}
	}
	for _, change := range more {
		change(&op)
	}
	huma.Register(s.huma, op, func(ctx context.Context, input *I) (*O, error) {
		output, err := handler(ctx, input)
		if err != nil {
			return nil, s.asProblem(ctx, err)
		}
		return output, nil
	})
}

func newHuma(s *server) huma.API {
	config := huma.DefaultConfig("rollfarm", "1")
	config.OpenAPIPath, config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", "", nil
	format := huma.Format{Marshal: writeJSON, Unmarshal: json.Unmarshal}
	config.Formats = map[string]huma.Format{"application/json": format, "json": format}
	config.RejectUnknownQueryParameters = true
	config.Transformers = []huma.Transformer{wholeDetail}
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}}
	return huma.NewAPI(config, adapter{s})
}

func writeJSON(w io.Writer, value any) error {
	err := jsonio.Encode(w, value)
	if err == nil {
		_, err = io.WriteString(w, "\n")
	}
	return err
}

// adapter puts huma's operations behind the guard.
type adapter struct{ *server }

func (a adapter) Handle(op *huma.Operation, handler func(huma.Context)) {
	rule, _ := op.Metadata["rule"].(rule)
	a.handle(op.Method+" "+op.Path, rule, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handler(humago.NewContext(op, r, w))
	}))
}

func (s *server) noRoute(w http.ResponseWriter, r *http.Request) {
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
		if _, pattern := s.mux.Handler(&http.Request{Method: method, Host: r.Host, URL: r.URL}); pattern != "" {
			allowed = append(allowed, method)
		}
	}
	methods := strings.Join(allowed, ", ")
	if methods == "" {
		writeProblem(w, problem(http.StatusNotFound, "this farm has no such route; /openapi.json lists them"))
		return
	}
	w.Header().Set("Allow", methods)
	writeProblem(w, problem(http.StatusMethodNotAllowed, "this route takes %s, and not %s", methods, r.Method))
}
