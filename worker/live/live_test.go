package live

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// client calls one sandbox of a Host.
type client struct {
	t   *testing.T
	url string
}

func newClient(t *testing.T, request string) client {
	host := New(Config{Runner: &worker.Runner{TempDir: t.TempDir(), Snapshots: workertest.Snapshots(t)}})
	server := httptest.NewServer(host)
	t.Cleanup(server.Close)
	t.Cleanup(host.Close)
	c, box := client{t, server.URL + "/v1/sandboxes"}, livewire.Sandbox{}
	if err := json.Unmarshal([]byte(c.expect("POST", "", request, `"id"`)), &box); err != nil || box.ID == "" {
		t.FailNow()
	}
	c.url += "/" + box.ID
	return c
}

// expect returns an answer, which must be whole and hold want.
func (c client) expect(method, below, body, want string) string {
	c.t.Helper()
	return c.expectOf(method, below, strings.NewReader(body), want)
}

func (c client) expectOf(method, below string, body io.Reader, want string) string {
	c.t.Helper()
	var answer []byte
	request, _ := http.NewRequestWithContext(c.t.Context(), method, c.url+below, body)
	response, err := (&http.Client{Timeout: time.Minute}).Do(request)
	if err == nil {
		answer, err = io.ReadAll(response.Body)
		_ = response.Body.Close()
	}
	if err != nil || !strings.Contains(string(answer), want) {
		c.t.Errorf("%s %s: got %d bytes, %.200q, %v; want %s", method, below, len(answer), answer, err, want)
	}
	return string(answer)
}

// replace puts a script in the place of one of the image's tools.
func (c client) replace(tool, script string) {
	request, _ := json.Marshal(livewire.ExecRequest{
		Command: `p=/usr/bin/` + tool + `; rm $p && { echo '#!/bin/sh'; tee; } > $p && chmod +x $p`, Stdin: script,
	})
	c.expect("POST", "/exec", string(request), `"exit_code":0`)
}

func shorten(t *testing.T, wait *time.Duration, to time.Duration) {
	was := *wait
	*wait = to
	t.Cleanup(func() { *wait = was })
}

// An answer that breaks off is a fault of the farm to a client, and so would earn the agent a null.
func TestAFailedReadGetsAWholeAnswer(t *testing.T) {
	c := newClient(t, "{}")
	c.replace("cat", "echo begun; exit 1")
	c.expect("GET", "/file?path=/etc/passwd", "", "file_error")
	c.replace("head", "yes | dd bs=64k count=16")
	c.expect("GET", "/file?path=/etc/passwd&length=10", "", "too_large")
}

func TestOnlyTheClientMayKeepAFileCallWaiting(t *testing.T) {
	c := newClient(t, "{}")
	shorten(t, &scriptTime, time.Second)
	slow, sender := io.Pipe()
	go func() {
		_, _ = io.WriteString(sender, "early ")
		time.Sleep(2 * scriptTime)
		_, _ = io.WriteString(sender, "late")
		_ = sender.Close()
	}()
	c.expectOf("PUT", "/file?path=a", slow, "")
	c.expect("GET", "/file?path=a", "", "early late")

	c.replace("cat", "exec sleep 1000")
	c.expect("GET", "/file?path=a", "", "file_error")
	c.expect("PUT", "/file?path=a", "text", "file_error")
}

// A client repeats the call when its connection breaks, and the first grading is then still under way.
func TestAScoreWaitsForAnother(t *testing.T) {
	c := newClient(t, `{"task": {"score": {"type": "script", "run": "sleep 0.5"}}}`)
	shorten(t, &busyWait, 50*time.Millisecond)
	var calls sync.WaitGroup
	for range 2 {
		calls.Go(func() { c.expect("POST", "/score", "", `"reward":1`) })
	}
	calls.Wait()
}
