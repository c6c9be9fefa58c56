package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/livewire"
)

// visitor makes plain HTTP requests of a farm's live sandboxes.
type visitor struct {
	t          *testing.T
	url, token string
}

func (f *farm) visitor(t *testing.T) visitor { return visitor{t, f.url, f.token} }

// startLiveFarm returns once the server's own worker is ready.
func startLiveFarm(t *testing.T, runtime string, env []string, args ...string) *farm {
	f := startFarmWith(t, env, append([]string{"--runtime", needRuntime(t, runtime)}, args...)...)
	f.awaitReady(1)
	return f
}

func (f *farm) awaitReady(workers int) {
	await(f.t, "the workers", func() bool { return strings.Count(f.expect(0, "workers", "--json"), `"ready"`) == workers })
}

// open sends bytes as they are, and anything else as JSON.
func (v visitor) open(route string, in any) *http.Response {
	v.t.Helper()
	body, raw := in.([]byte)
	if !raw && in != nil {
		body, _ = json.Marshal(in)
	}
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(v.t.Context(), method, v.url+path, bytes.NewReader(body))
	if err != nil {
		v.t.Fatal(err)
	}
	if v.token != "" {
		request.Header.Set("Authorization", "Bearer "+v.token)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		v.t.Fatal(err)
	}
	return response
}

func (v visitor) try(route string, in any) (*http.Response, []byte) {
	v.t.Helper()
	response := v.open(route, in)
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		v.t.Fatalf("%s: %v", route, err)
	}
	return response, data
}

func (v visitor) do(route string, in any) []byte {
	v.t.Helper()
	response, data := v.try(route, in)
	if response.StatusCode >= 300 {
		v.t.Fatalf("%s: %s", route, data)
	}
	return data
}

func (v visitor) refused(route string, in any, status int, kind string) {
	v.t.Helper()
	response, data := v.try(route, in)
	var failure livewire.Failure
	_ = json.Unmarshal(data, &failure)
	if response.StatusCode != status || strings.TrimPrefix(failure.Type, "urn:rollfarm:") != kind {
		v.t.Errorf("%s: got %d %.300s, want %d %s", route, response.StatusCode, data, status, kind)
	}
	if (status == 429 || status == 503) && response.Header.Get("Retry-After") == "" {
		v.t.Errorf("%s has no Retry-After", route)
	}
}

func answerOf[T any](v visitor, route string, in any) (out T) {
	v.t.Helper()
	if err := json.Unmarshal(v.do(route, in), &out); err != nil {
		v.t.Fatalf("%s: %v", route, err)
	}
	return out
}

// liveBox is a sandbox, and the way to it.
type liveBox struct {
	visitor
	livewire.Sandbox
}

func (v visitor) create(request object) liveBox {
	v.t.Helper()
	return liveBox{v, answerOf[livewire.Sandbox](v, "POST /v1/sandboxes", request)}
}

// route takes "METHOD" or "METHOD /below".
func (b liveBox) route(route string) string {
	method, below, _ := strings.Cut(route, " ")
	return method + " /v1/sandboxes/" + b.ID + below
}

func (b liveBox) destroy() { b.do(b.route("DELETE"), nil) }

func (b liveBox) exec(request object) livewire.ExecOutcome {
	b.t.Helper()
	return answerOf[livewire.ExecOutcome](b.visitor, b.route("POST /exec"), request)
}

// sh returns the output of a command that must succeed.
func (b liveBox) sh(command string) string {
	b.t.Helper()
	outcome := b.exec(object{"command": command})
	if outcome.Status != "exited" || outcome.ExitCode != 0 {
		b.t.Fatalf("%.100s: %+v", command, outcome)
	}
	return strings.TrimSpace(outcome.Stdout)
}

func (b liveBox) prints(command, want string) {
	b.t.Helper()
	if got := b.sh(command); got != want {
		b.t.Errorf("%.100s printed %q, want %q", command, got, want)
	}
}

// sleepers is a command that counts the processes `sleep N`.
func sleepers(n string) string {
	return `for p in /proc/[0-9]*; do tr '\0' ' ' < $p/cmdline; echo; done 2>/dev/null | grep -c '^sleep ` + n + ` '; true`
}

func (b liveBox) fork(count int) (copies []liveBox) {
	b.t.Helper()
	for _, box := range answerOf[livewire.Forks](b.visitor, b.route("POST /fork"), object{"count": count}).Sandboxes {
		copies = append(copies, liveBox{b.visitor, box})
	}
	if len(copies) != count {
		b.t.Fatalf("%d forks, want %d", len(copies), count)
	}
	return copies
}

func (b liveBox) snapshot(request object) string {
	b.t.Helper()
	return answerOf[livewire.SandboxSnapshot](b.visitor, b.route("POST /snapshot"), request).ID
}

func (b liveBox) earns(reward float64, ended bool, request object) livewire.SandboxGrade {
	b.t.Helper()
	grade := answerOf[livewire.SandboxGrade](b.visitor, b.route("POST /score"), request)
	if grade.Reward == nil || *grade.Reward != reward || grade.Ended != ended {
		text, _ := json.Marshal(grade)
		b.t.Errorf("got %s, want the reward %v and ended %v", text, reward, ended)
	}
	return grade
}
