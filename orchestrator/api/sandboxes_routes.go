package api

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/mcp"
)

// liveRoute is one whose body a worker checks, so it is described here and not by a handler's types.
type liveRoute struct {
	pattern, id, summary string
	rule                 rule
	serve                func(http.ResponseWriter, *http.Request) error
	// query has the names of its parameters, with spaces between.
	query   string
	in, out map[string]*huma.MediaType
	status  int
}

func (s *server) addSandboxes() {
	if s.Hosts == nil {
		return
	}
	live := &sandboxes{server: s, started: time.Now()}
	// A trainer makes thousands of calls a second. Only those that make or end something are audited.
	look := rule{role: access.Viewer, unmetered: true, target: "id"}
	audited := rule{role: access.User, unmetered: true, target: "id", maxBody: s.MaxJobBytes}
	use := rule{role: access.User, unmetered: true, quiet: true, target: "id", maxBody: livewire.MaxJSON,
		streamed: true}
	upload := use
	upload.maxBody = livewire.MaxFile

	const one, offsets = " /v1/sandboxes/{id}", "stdout_offset stderr_offset encoding wait"
	sandbox, command, process := jsonOf[livewire.Sandbox](s), jsonOf[livewire.ExecRequest](s), jsonOf[livewire.Process](s)
	lifetime := jsonOf[livewire.LifetimeRequest](s)
	file, archive := media("application/octet-stream", binary()), media("application/x-tar", binary())
	events := media("application/x-ndjson", schemaOf[livewire.ExecEvent](s))
	for _, route := range []liveRoute{
		{"POST /v1/sandboxes", "createSandbox", "Create a live sandbox", audited, live.create, "", jsonOf[livewire.SandboxRequest](s), sandbox, 201},
		{"GET /v1/sandboxes", "listSandboxes", "List live sandboxes", rule{role: access.Viewer}, live.list, "", nil, jsonOf[livewire.SandboxList](s), 200},
		{"GET" + one, "getSandbox", "Show a sandbox", look, live.relay, "", nil, sandbox, 200},
		{"DELETE" + one, "destroySandbox", "Destroy a sandbox", audited, live.destroy, "", nil, nil, 204},
		{"POST" + one + "/keepalive", "keepSandbox", "Keep a sandbox from being idle", use, live.relay, "", lifetime, sandbox, 200},
		{"POST" + one + "/exec", "execCommand", "Run a command", use, live.relay, "", command, jsonOf[livewire.ExecOutcome](s), 200},
		{"POST" + one + "/exec/stream", "streamCommand", "Run a command, and stream its output", use, live.relay, "", command, events, 200},
		{"POST" + one + "/processes", "startProcess", "Start a command in the background", use, live.relay, "", command, process, 201},
		{"GET" + one + "/processes/{process}", "pollProcess", "Read a background command's output", use, live.relay, offsets, nil, process, 200},
		{"DELETE" + one + "/processes/{process}", "killProcess", "Kill a background command", use, live.relay, offsets, nil, process, 200},
		{"GET" + one + "/file", "readSandboxFile", "Read a file", use, live.relay, "path user limit offset length", nil, file, 200},
		{"PUT" + one + "/file", "writeSandboxFile", "Write a file", upload, live.relay, "path user mode", file, nil, 204},
		{"GET" + one + "/directory", "listDirectory", "List a directory", use, live.relay, "path user", nil, jsonOf[livewire.Directory](s), 200},
		{"GET" + one + "/archive", "readArchive", "Read a directory as a tar", use, live.relay, "path user limit", nil, archive, 200},
		{"PUT" + one + "/archive", "writeArchive", "Unpack a tar into a directory", upload, live.relay, "path user", archive, nil, 204},
		{"POST" + one + "/snapshot", "snapshotSandbox", "Save a sandbox's state", use, live.relay, "", lifetime, jsonOf[livewire.SandboxSnapshot](s), 201},
		{"POST" + one + "/restore", "restoreSandbox", "Take a sandbox back to a snapshot", use, live.relay, "", jsonOf[livewire.RestoreRequest](s), sandbox, 200},
		{"POST" + one + "/fork", "forkSandbox", "Copy a sandbox", audited, live.fork, "", jsonOf[livewire.ForkRequest](s), jsonOf[livewire.Forks](s), 201},
		{"POST" + one + "/score", "scoreSandbox", "Grade a sandbox", use, live.relay, "", jsonOf[livewire.GradeRequest](s), jsonOf[livewire.SandboxGrade](s), 200},
		{"GET /v1/snapshots", "listSnapshots", "List snapshots", rule{role: access.Viewer}, live.listSnapshots, "", nil, jsonOf[livewire.SnapshotList](s), 200},
		{"DELETE /v1/snapshots/{id}", "deleteSnapshot", "Delete a snapshot", audited, live.deleteSnapshot, "", nil, nil, 204},
	} {
		s.handle(route.pattern, route.rule, fallible(s, route.handle))
		s.huma.OpenAPI().AddOperation(route.operation(s))
	}
	// Each tool calls the routes above, through their guard.
	// It holds its memory meanwhile, so that cannot come from their budget.
	tools := rule{role: access.User, unmetered: true, quiet: true, maxBody: mcp.MaxMessage,
		budget: budget.New(budget.DefaultSize)}
	s.handle("/mcp", tools, mcp.Handler(s))
}

func (route liveRoute) handle(w http.ResponseWriter, r *http.Request) error {
	for name := range r.URL.Query() {
		if known := strings.Fields(route.query); !slices.Contains(known, name) {
			return asModel(livewire.Invalid.Errorf("this route has no parameter %.40q; it takes %q", name, known))
		}
	}
	err := route.serve(w, r)
	if fault := visitOf(r.Context()).bodyFault; err != nil && fault != nil {
		return fault
	}
	return asModel(err)
}

func asModel(err error) error {
	if f, ok := errors.AsType[*livewire.Failure](err); ok {
		p := problem(f.Status, "%s", f.Detail)
		p.Type = f.Type
		return p
	}
	return err
}

var wildcard = regexp.MustCompile(`\{(\w+)\}`)

func (route liveRoute) operation(s *server) *huma.Operation {
	op := &huma.Operation{
		OperationID: route.id, Summary: route.summary, Description: fmt.Sprintf("Takes the role `%s`.", route.rule.role),
		Security:  []map[string][]string{{"token": {}}},
		Responses: map[string]*huma.Response{strconv.Itoa(route.status): {Description: http.StatusText(route.status), Content: route.out}, "default": problemResponse(s)},
	}
	op.Method, op.Path, _ = strings.Cut(route.pattern, " ")
	text := &huma.Schema{Type: huma.TypeString}
	for _, match := range wildcard.FindAllStringSubmatch(op.Path, -1) {
		op.Parameters = append(op.Parameters, &huma.Param{Name: match[1], In: "path", Required: true, Schema: text})
	}
	for name := range strings.FieldsSeq(route.query) {
		op.Parameters = append(op.Parameters, &huma.Param{Name: name, In: "query", Required: name == "path", Schema: text})
	}
	if route.in != nil {
		op.RequestBody = &huma.RequestBody{Content: route.in}
	}
	return op
}
