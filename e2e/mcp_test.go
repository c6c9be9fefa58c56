package e2e

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

type toolUser struct {
	t *testing.T
	*mcp.ClientSession
}

func connectMCP(t *testing.T, transport mcp.Transport) toolUser {
	t.Helper()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = session.Close() })
	return toolUser{t, session}
}

func (u toolUser) text(tool string, arguments object, wantError bool) string {
	u.t.Helper()
	result, err := u.CallTool(u.t.Context(), &mcp.CallToolParams{Name: "environment_" + tool, Arguments: arguments})
	if err != nil {
		u.t.Fatal(err)
	}
	text := result.Content[0].(*mcp.TextContent).Text
	if result.IsError != wantError {
		u.t.Fatalf("%s: %s", tool, text)
	}
	return text
}

func (u toolUser) use(tool string, arguments object) (out object) {
	u.t.Helper()
	if err := json.Unmarshal([]byte(u.text(tool, arguments, false)), &out); err != nil {
		u.t.Fatal(err)
	}
	return out
}

func (u toolUser) fails(tool string, arguments object, advice string) {
	u.t.Helper()
	if text := u.text(tool, arguments, true); !strings.Contains(text, advice) {
		u.t.Errorf("%s: %s", tool, text)
	}
}

// useEveryTool returns an environment that it leaves alive.
func (u toolUser) useEveryTool() (id any) {
	t := u.t
	for tool, err := range u.Tools(t.Context(), nil) {
		if err != nil {
			t.Fatal(err)
		}
		schema, _ := json.Marshal(tool.InputSchema)
		if !regexp.MustCompile(`^[a-z_]{1,64}$`).MatchString(tool.Name) || strings.Contains(string(schema), `"null"`) {
			t.Errorf("not every client takes %s: %s", tool.Name, schema)
		}
	}
	id = u.use("create", nil)["environment_id"]
	run := func(id any, command string) any {
		return u.use("execute", object{"environment_id": id, "command": command})["stdout"]
	}
	u.use("write_file", object{"environment_id": id, "path": "a b/n", "content": "one"})
	saved := u.use("snapshot", object{"environment_id": id})["snapshot_id"]
	run(id, "printf two > 'a b/n'; printf x > long; yes é | tr -d '\n' | head -c 40000 >> long")
	child := u.use("fork", object{"environment_id": id})["environment_ids"].([]any)[0]
	u.use("restore", object{"environment_id": id, "snapshot_id": saved})
	if here, there := run(id, "cat a*/n"), u.use("read_file", object{"environment_id": child, "path": "a b/n"})["content"]; here != "one" || there != "two" {
		t.Errorf("the restored one has %v, and the fork %v", here, there)
	}
	first := u.use("read_file", object{"environment_id": child, "path": "long"})
	rest := u.use("read_file", object{"environment_id": child, "path": "long", "offset": first["next_offset"]})
	if first["content"].(string)+rest["content"].(string) != "x"+strings.Repeat("é", 20000) || rest["next_offset"] != nil {
		t.Error("a long file was changed")
	}
	if listed := u.text("list_files", object{"environment_id": id}, false); !strings.Contains(listed, "a b") {
		t.Error(listed)
	}
	if text := u.text("execute", object{"environment_id": id, "command": "seq 1000000"}, false); len(text) > 40<<10 || !strings.Contains(text, "1000000") {
		t.Errorf("%d bytes of output", len(text))
	}
	u.use("destroy", object{"environment_id": child})
	if listed := u.use("list", nil)["environments"].([]any); len(listed) != 1 {
		t.Error(listed)
	}
	u.fails("execute", object{"environment_id": child, "command": "true"}, "create another")
	u.fails("execute", object{"environment_id": "../jobs", "command": "true"}, "environment_list")
	u.fails("read_file", object{"environment_id": id, "path": "a b"}, "is a directory")
	u.fails("create", object{"memory": "plenty"}, "memory")
	return id
}

func TestMCPOverStdioNeedsNoFarmAndLeavesNothing(t *testing.T) {
	t.Parallel()
	cmd, stderr := rollfarm(t, "mcp", "--runtime", needRuntime(t, workertest.RuntimeName()))
	cmd.Stdout = nil
	u := connectMCP(t, &mcp.CommandTransport{Command: cmd})
	u.use("execute", object{"environment_id": u.useEveryTool(), "command": "sleep 1008 &"})
	if err := u.Close(); err != nil {
		t.Errorf("%v: %s", err, stderr)
	}
	names, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, name := range names {
		if argv, _ := os.ReadFile(name); string(argv) == "sleep\x001008\x00" {
			t.Errorf("%s is left", name)
		}
	}
}

func TestMCPOnAFarm(t *testing.T) {
	t.Parallel()
	f := startLiveFarm(t, workertest.RuntimeName(), liveAdmin)
	ann, bob := f.newVisitor("ann", "--quota", "2"), f.newVisitor("bob")
	overHTTP := func(v visitor) toolUser {
		c, err := client.New(f.url, v.token, "")
		if err != nil {
			t.Fatal(err)
		}
		return connectMCP(t, &mcp.StreamableClientTransport{Endpoint: f.url + "/mcp", HTTPClient: c.HTTP})
	}
	id := overHTTP(ann).useEveryTool()
	overHTTP(ann).fails("fork", object{"environment_id": id, "count": 2}, "quota")
	overHTTP(bob).fails("execute", object{"environment_id": id, "command": "true"}, "you have no sandbox")
	visitor{t, f.url, ""}.refused("POST /mcp", object{}, http.StatusUnauthorized, "")

	cmd, stderr := f.as(bob.token).command("mcp", "--server", f.url)
	cmd.Stdout = nil
	u := connectMCP(t, &mcp.CommandTransport{Command: cmd})
	u.useEveryTool()
	if err := u.Close(); err != nil {
		t.Errorf("%v: %s", err, stderr)
	}
	sandboxes, snapshots := answerOf[livewire.SandboxList](bob, "GET /v1/sandboxes", nil), answerOf[livewire.SnapshotList](bob, "GET /v1/snapshots", nil)
	if len(sandboxes.Sandboxes)+len(snapshots.Snapshots) > 0 {
		t.Errorf("it left %+v and %+v", sandboxes, snapshots)
	}
}
