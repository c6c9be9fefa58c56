package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/rollfarm/rollfarm/datasets"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// addToImage moves a tag to an image with one more file.
func addToImage(t *testing.T, tag, path, text string) {
	t.Helper()
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	_ = w.WriteHeader(&tar.Header{Name: path, Mode: 0o644, Size: int64(len(text))})
	_, _ = io.WriteString(w, text)
	reference, err := name.ParseReference(tag)
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	image, err := remote.Image(reference)
	if err == nil {
		image, err = mutate.AppendLayers(image, static.NewLayer(layer.Bytes(), types.DockerUncompressedLayer))
	}
	if err == nil {
		err = remote.Write(reference, image)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestReplayServesAModelFromItsTranscript(t *testing.T) {
	t.Setenv("MODEL_KEY", modelKey)
	scripts := map[string]func(mt.Request) http.HandlerFunc{
		"tools":   mt.Turns(mt.Shell("echo 42 | tee a"), mt.Call("write", `{"path": "b", "content": "x"}`, "nothing", "{"), mt.Say("Done.")),
		"clock":   mt.Turns(mt.Shell("date +%s%N"), mt.Say("Done.")),
		"endless": mt.Turns(mt.Shell("true")),
		"full":    mt.Turns(mt.Shell("true"), mt.Status(400, `{"error": "context_length_exceeded"}`)),
		"garbled": mt.Turns(mt.Status(500, `{"error": "failed to parse tool call arguments"}`), mt.Say("Done.")),
		"cut":     mt.Turns(mt.Reply("length", map[string]any{"content": "I wi"})),
		"wordy":   mt.Turns(mt.Say(strings.Repeat("word ", 2000))),
	}
	server := mt.Start(t, func(r mt.Request) http.HandlerFunc { return scripts[r.Messages[0].Content](r) })
	job := fmt.Sprintf("agent: {model: {url: %q, name: m, secret: MODEL_KEY, max_turns: 4}}\n"+
		"environment: {limits: {output: 4KiB}}\nscore: {type: script, run: grep -qs 42 a}\ntasks:\n", server.URL)
	for id := range scripts {
		job += fmt.Sprintf("  - {id: %s, prompt: %[1]s}\n", id)
	}
	rows, out := runJob(t, workertest.RuntimeName(), writeJob(t, job), "--secret", "MODEL_KEY=127.0.0.1")
	statuses := map[string]bool{}
	for _, row := range rows {
		statuses[row.AgentStatus] = true
	}
	asked := len(server.Requests())
	wantReports(t, replayed(t, out, "--network"), len(scripts), map[string]string{"clock": `"where":"message 3 (tool), line 1"`})
	if len(server.Requests()) != asked || len(statuses) < 4 {
		t.Errorf("%d requests in the replay of models that ended as %v", len(server.Requests())-asked, statuses)
	}
}

const replayNetworkJob = `
environment: {network: {allow: [127.0.0.1]}}
agent:
  command: python3 ask.py
  endpoints: {llm: {url: "http://SERVER/v1", secret: MODEL_KEY}}
  files:
    ask.py: |
      import http.client, os, time, urllib.request as r, urllib.error
      llm = os.environ["ROLLFARM_ENDPOINT_LLM"]
      def ask(url, body=None, **headers):
          try:
              reply = r.urlopen(r.Request(url, body, headers))
          except urllib.error.HTTPError as refusal:
              reply = refusal
          print(reply.status, reply.headers["X-Count"], reply.read())
      def tunnel():
          c = http.client.HTTPConnection(os.environ["http_proxy"][7:])
          c.set_tunnel("SERVER")
          c.request("GET", "/fixed")
          print(c.getresponse().read())
      exec(open(os.environ["ROLLFARM_PROMPT_FILE"]).read())
score: {type: script, run: "true"}
tasks:
  - {id: endpoint, prompt: "for body in b'a', b'b', b'a': ask(llm + '/chat', body)"}
  - {id: proxy, prompt: "ask('http://SERVER/a?token=the-agents-own-token', Authorization='Bearer the-agents-own-key'); ask('http://refused.invalid/')"}
  - {id: tunnel, prompt: "tunnel()"}
  - {id: clock, prompt: "ask('http://SERVER/fixed', str(time.time()).encode())"}
  - id: grader
    score: {network: {allow: [127.0.0.1]}, run: "python3 -c \"import urllib.request as r; r.urlopen('http://SERVER/b')\""}
`

func TestReplayServesRecordedReplies(t *testing.T) {
	t.Setenv("MODEL_KEY", modelKey)
	var requests atomic.Int64
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		n := requests.Add(1)
		if body, _ := io.ReadAll(r.Body); r.URL.Path != "/fixed" {
			w.Header().Set("X-Count", fmt.Sprint(n))
			w.Header().Set("Set-Cookie", "id=the-servers-cookie")
			w.Header().Set("X-Echo", r.Header.Get("Authorization")+" "+r.URL.RawQuery)
			_, _ = fmt.Fprintf(w, "reply %d to %s", n, body)
		}
	})
	job := strings.ReplaceAll(replayNetworkJob, "SERVER", server.Listener.Addr().String())
	secret := []string{"--secret", "MODEL_KEY=127.0.0.1"}
	rows, out := runJob(t, workertest.RuntimeName(), writeJob(t, job), secret...)
	wantPassed(t, rows, 5, 5)
	parts, _ := filepath.Glob(filepath.Join(out, "part-*"))
	for _, part := range parts {
		whole, err := datasets.ReadWholePart(part)
		if err != nil {
			t.Fatal(err)
		}
		for _, row := range whole {
			kept := asJSON(row.Recording) + string(row.Recording.Replies[0].Body)
			if strings.Contains(kept, modelKey) || strings.Contains(kept, "the-agents-own") || strings.Contains(kept, "cookie") {
				t.Errorf("a credential is in %s", kept)
			}
		}
	}

	before := requests.Load()
	offline := map[string]string{"tunnel": "(a tunnel, such as TLS, is not recorded)", "clock": `"unreplayable","reason":"a request has no recording`}
	if wantReports(t, replayed(t, out), 5, offline); requests.Load() != before {
		t.Errorf("the replay sent %d requests", requests.Load()-before)
	}
	if wantReports(t, replayed(t, append(secret, out, "--network")...), 5, nil); requests.Load() != before+2 {
		t.Errorf("--network sent %d requests, for the 2 that have no recording", requests.Load()-before)
	}
	_, untraced := runJob(t, workertest.RuntimeName(), writeJob(t, job+"trace: false\n"), secret...)
	if sides, _ := filepath.Glob(filepath.Join(untraced, "_replies", "*")); len(sides) > 0 {
		t.Errorf("a job without traces recorded %v", sides)
	}
	server.Close()
	wantReports(t, replayed(t, out, "endpoint", "proxy", "grader"), 3, nil)
}
