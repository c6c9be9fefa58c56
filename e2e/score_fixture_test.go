package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

type object = map[string]any

type scoredRow struct {
	Index                          int
	Step                           *int
	Status, Verdict, Error, Worker string
	RolloutID                      string `json:"rollout_id"`
	TaskID                         string `json:"task_id"`
	GraderOutput                   string `json:"grader_output"`
	Sample, Seed, Attempt          int64
	Reward                         *float64
}

func (r scoredRow) earned(reward float64) bool {
	return r.Status == "scored" && r.Reward != nil && *r.Reward == reward
}

func startLaneFarm(t *testing.T, env []string, args ...string) *farm {
	return startFarmWith(t, env, append(args, "--runtime", needRuntime(t, workertest.RuntimeName()))...)
}

// openCall sends a string as it is, and anything else as JSON.
func (f *farm) openCall(ctx context.Context, method, path string, body any) (*http.Response, error) {
	text, _ := json.Marshal(body)
	if plain, ok := body.(string); ok {
		text = []byte(plain)
	}
	request, err := http.NewRequestWithContext(ctx, method, f.url+path, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	if f.token != "" {
		request.Header.Set("Authorization", "Bearer "+f.token)
	}
	return http.DefaultClient.Do(request)
}

// wantCall checks an answer's status, and that it has some words. It may be called from any goroutine.
func (f *farm) wantCall(status int, words, method, path string, body any) []byte {
	f.t.Helper()
	response, err := f.openCall(f.t.Context(), method, path, body)
	if err != nil {
		f.t.Error(err)
		return nil
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != status || !strings.Contains(string(text), words) {
		f.t.Errorf("%s %s %.300s: status %d, want %d and %q (%v): %.1000s", method, path, fmt.Sprint(body), response.StatusCode, status, words, err, text)
	}
	return text
}

func (f *farm) scoreNow(request object) []scoredRow {
	f.t.Helper()
	var answer struct{ Results []scoredRow }
	if err := json.Unmarshal(f.wantCall(200, "", "POST", "/v1/score", request), &answer); err != nil || len(answer.Results) != len(request["items"].([]object)) {
		f.t.Fatalf("%d results (%v)", len(answer.Results), err)
	}
	return answer.Results
}

// scoreStream returns what reads the next result, and what hangs up.
func (f *farm) scoreStream(request object) (next func() scoredRow, hangUp func()) {
	f.t.Helper()
	request["stream"] = true
	response, err := f.openCall(f.t.Context(), "POST", "/v1/score", request)
	if err != nil || response.StatusCode != 200 {
		f.t.Fatal(response, err)
	}
	hangUp = func() { _ = response.Body.Close() }
	f.t.Cleanup(hangUp)
	lines := json.NewDecoder(response.Body)
	return func() (row scoredRow) {
		f.t.Helper()
		if err := lines.Decode(&row); err != nil {
			f.t.Fatal(err)
		}
		return row
	}, hangUp
}

func (f *farm) awaitLaneRunning(n string) {
	f.t.Helper()
	await(f.t, n+" items at workers", func() bool {
		return bytes.Contains(f.wantCall(200, "", "GET", "/metrics", ""), []byte("rollfarm_lane_running "+n+"\n"))
	})
}

func addTask(more object) object {
	score := object{"type": "function", "entry_point": "add", "tests": "assert add(1, 2) == 3"}
	for key, value := range more {
		score[key] = value
	}
	return object{"score": score}
}

const (
	rightAdd   = "def add(a, b): return a + b"
	sleepyAdd  = "import time\ndef add(a, b): time.sleep(600)"
	endlessAdd = "def add(a, b):\n  while True: pass"
)
