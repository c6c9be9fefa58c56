package e2e

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// packageServer holds a Python index and a Debian repository, each with a package named greeting.
func packageServer(t *testing.T) *httptest.Server {
	var wheel bytes.Buffer
	zipped := zip.NewWriter(&wheel)
	for name, text := range map[string]string{
		"greeting.py":                     "print('hello from pip')\n",
		"greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
		"greeting-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"greeting-1.0.dist-info/RECORD":   "",
	} {
		w, _ := zipped.Create(name)
		_, _ = io.WriteString(w, text)
	}
	_ = zipped.Close()

	tarOf := func(name, text string) string {
		var packed strings.Builder
		w := tar.NewWriter(&packed)
		_ = w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(text))})
		_, _ = io.WriteString(w, text)
		_ = w.Close()
		return packed.String()
	}
	control := "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: none\nDescription: none\n"
	deb := "!<arch>\n"
	for _, member := range [][2]string{{"debian-binary", "2.0\n"}, {"control.tar", tarOf("./control", control)}, {"data.tar", tarOf("./greeting", "hello from apt\n")}} {
		deb += fmt.Sprintf("%-16s%-12d%-6d%-6d%-8d%-10d`\n%s", member[0], 0, 0, 0, 644, len(member[1]), member[1])
	}
	files := map[string]string{
		"/simple/greeting/":              `<!DOCTYPE html><a href="/greeting-1.0-py3-none-any.whl">greeting-1.0-py3-none-any.whl</a>`,
		"/greeting-1.0-py3-none-any.whl": wheel.String(),
		"/Packages":                      fmt.Sprintf("%sFilename: greeting.deb\nSize: %d\nSHA256: %x\n", control, len(deb), sha256.Sum256([]byte(deb))),
		"/greeting.deb":                  deb,
	}
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		if body, ok := files[strings.Replace(r.URL.Path, "/./", "/", 1)]; ok {
			_, _ = io.WriteString(w, body)
		} else {
			http.NotFound(w, r)
		}
	})
}

func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

// runWithErrors runs a job in which some rollout is not scored.
func runWithErrors(t *testing.T, job string, more ...string) (rows map[string]tasks.Result, out, printed string) {
	t.Helper()
	out = filepath.Join(t.TempDir(), "out")
	printed = expectExit(t, 1, append([]string{"run", job, "--out", out, "--runtime", needRuntime(t, workertest.RuntimeName())}, more...)...)
	rows = map[string]tasks.Result{}
	for _, row := range readRows(t, out) {
		rows[row.TaskID] = row
	}
	return rows, out, printed
}

func expectRow(t *testing.T, row tasks.Result, want, text string) {
	t.Helper()
	said := row.Stdout + row.Stderr + row.GraderOutput + row.Error
	if got := strings.TrimSpace(row.Status + " " + row.Verdict); got != want || !strings.Contains(said, text) {
		t.Errorf("%s: got %s (agent %s), want %s with %q:\n%s", row.TaskID, got, row.AgentStatus, want, text, said)
	}
}

func TestSandboxesReachWhatTheyAreAllowed(t *testing.T) {
	server := packageServer(t)
	hangsUp := serve(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	job := writeJob(t, strings.NewReplacer("SERVER", server.Listener.Addr().String(), "BROKEN", hangsUp.URL).Replace(`
environment:
  network: {allow: [127.0.0.1]}
agent:
  command: sh $ROLLFARM_PROMPT_FILE
  files: {/get: &get "#!/usr/bin/python3 -S\nimport sys, urllib.request as r\nprint(r.urlopen(sys.argv[1]).read())"}
score: {type: script, run: 'test -z "$http_proxy"', files: {/get: *get}}
tasks:
  - id: pip
    prompt: pip install -q --isolated --disable-pip-version-check --index-url http://SERVER/simple greeting && python3 -m greeting
  - id: apt
    prompt: |
      rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] http://SERVER ./' > /etc/apt/sources.list
      apt-get -qq update && apt-get -qq install greeting && cat /greeting
  - id: one-port
    environment: {network: {allow: [SERVER]}}
    prompt: http_proxy= HTTP_PROXY= /get http://SERVER/Packages; /get http://refused.invalid
  - id: grader-alone
    environment: {network: none}
    prompt: /get http://SERVER/Packages
    score: {run: /get http://SERVER/Packages, network: {allow: [SERVER]}}
  - id: download-fails
    score: {run: /get BROKEN, network: {allow: [127.0.0.1]}}
`))
	rows, _, printed := runWithErrors(t, job)
	expectRow(t, rows["pip"], "scored passed", "hello from pip")
	expectRow(t, rows["apt"], "scored passed", "hello from apt")
	expectRow(t, rows["one-port"], "scored passed", "Package: greeting")
	expectRow(t, rows["grader-alone"], "scored passed", "Connection refused")
	expectRow(t, rows["download-fails"], "error", "its download failed")
	if !strings.Contains(printed, `add "refused.invalid:80" to the job's network.allow`) {
		t.Errorf("the refusal is not shown:\n%s", printed)
	}
}

func TestSetupNeedsPermissionForAPrivateHost(t *testing.T) {
	var reached atomic.Int64
	server := serve(t, func(http.ResponseWriter, *http.Request) { reached.Add(1) })
	// The step fails either way, so that no snapshot is built.
	job := writeJob(t, fmt.Sprintf(`
environment:
  setup: no_proxy= NO_PROXY= python3 -c "import urllib.request as r; print('got', r.urlopen('%s').status)"; false
agent: nop
tasks: [{score: {type: script, run: "true"}}]
`, server.URL))
	rows, _, printed := runWithErrors(t, job)
	if expectRow(t, rows["0"], "error", "403"); reached.Load() > 0 || !strings.Contains(printed, "--allow-private") {
		t.Errorf("it reached the server %d times:\n%s", reached.Load(), printed)
	}
	rows, _, _ = runWithErrors(t, job, "--allow-private", server.Listener.Addr().String())
	expectRow(t, rows["0"], "error", "got 200")
}

const harness = `
import os, urllib.request as r
name = os.environ["ROLLFARM_TASK_ID"].upper()
answer = r.urlopen(os.environ["ROLLFARM_ENDPOINT_" + name] + "/chat/completions", b"{}").read().decode()
print(answer, dict(os.environ))
open("answer", "w").write(answer)
open("/agent/left", "w").close()
`

func TestHarnessWithItsOwnPythonCallsAnEndpoint(t *testing.T) {
	const key = "sk-never-inside-0123456789"
	t.Setenv("MODEL_KEY", key)
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch name := strings.Split(r.URL.Path, "/")[1]; {
		case r.Header.Get("Authorization") != "Bearer "+key:
			http.Error(w, "no key", http.StatusUnauthorized)
		case name == "overflow":
			http.Error(w, "too long", http.StatusBadRequest)
		default:
			time.Sleep(5 * time.Second) // longer than the agent's wall time
			_, _ = io.WriteString(w, "42 "+key)
		}
	})
	job := writeJob(t, strings.ReplaceAll(`
environment:
  setup: rm -rf /usr/bin/python* /usr/lib/python3*
agent:
  image: {debian: bookworm}
  command: '! command -v python3 && /agent/usr/bin/python3 /agent/harness.py'
  files: {/agent/harness.py: {from: harness.py}}
  wall_time: 3s
  endpoints:
    slow: {url: URL/slow, secret: MODEL_KEY}
    overflow: {url: URL/overflow, secret: MODEL_KEY}
    keyless: URL/keyless
score: {type: script, run: "test ! -e /agent && grep -q 42 answer", paths: [., /agent]}
tasks: [{id: slow}, {id: overflow}, {id: keyless}]
`, "URL", server.URL), "harness.py", harness)

	for _, flags := range [][]string{nil, {"--secret", "MODEL_KEY=other.invalid"}} {
		if printed := expectExit(t, 2, append([]string{"run", job, "--out", filepath.Join(t.TempDir(), "out")}, flags...)...); !strings.Contains(printed, "--secret MODEL_KEY=127.0.0.1:") {
			t.Errorf("no advice in: %s", printed)
		}
	}
	rows, out, printed := runWithErrors(t, job, "--secret", "MODEL_KEY=127.0.0.1")
	expectRow(t, rows["slow"], "scored passed", "42 ****")
	expectRow(t, rows["overflow"], "scored failed", "400")
	expectRow(t, rows["keyless"], "error", "answered 401")

	kept := printed
	for _, row := range rows {
		kept += fmt.Sprint(row, string(row.Patch))
	}
	err := filepath.WalkDir(out, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		if kept += string(data); strings.Contains(kept, key) {
			return errors.New("the key is in the rows, the log or " + path)
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}
