package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store/storetest"
	"github.com/rollfarm/rollfarm/tasks"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const modelKey = "sk-e2e-0123456789"

// readModelRows also checks that each row has its own transcript, and that there are no others.
func readModelRows(t *testing.T, dir string) (rows []tasks.Result) {
	t.Helper()
	parts, _ := filepath.Glob(filepath.Join(dir, "part-*"))
	sides, _ := filepath.Glob(filepath.Join(dir, "_transcripts", "*"))
	transcripts := 0
	for _, side := range sides {
		for _, err := range datasets.ReadPartRewards(side) {
			if transcripts++; err != nil {
				t.Fatal(err)
			}
		}
	}
	for _, part := range parts {
		whole, err := datasets.ReadWholePart(part)
		if err != nil {
			t.Fatal(err)
		}
		rows = append(rows, whole...)
	}
	for _, row := range rows {
		if row.Transcript == nil || strings.Contains(fmt.Sprint(row, *row.Transcript), modelKey) {
			t.Fatalf("%s has no transcript, or has the key", row.RolloutID)
		}
		if m := row.Transcript.Messages; row.Status == tasks.StatusScored && m[len(m)-1].Role == "assistant" && m[len(m)-1].Content != row.Completion {
			t.Errorf("%s said %q, and its transcript %q", row.RolloutID, row.Completion, m[len(m)-1].Content)
		}
	}
	if transcripts != len(rows) {
		t.Errorf("%d transcripts for %d rows", transcripts, len(rows))
	}
	return rows
}

func wantPassed(t *testing.T, rows []tasks.Result, passed, all int) {
	t.Helper()
	got := 0
	for _, row := range rows {
		if row.Passed != nil && *row.Passed {
			got++
		} else if row.Reward != nil {
			t.Errorf("%s earned %v: %s", row.RolloutID, *row.Reward, row.GraderOutput)
		}
	}
	if got != passed || len(rows) != all {
		t.Fatalf("%d of %d passed, want %d of %d", got, len(rows), passed, all)
	}
}

// flakyModel answers 4 with a text that never repeats, and refuses the key of every third request until it is mended.
type flakyModel struct {
	mended   atomic.Bool
	requests atomic.Int64
}

func (m *flakyModel) answer(r mt.Request) http.HandlerFunc {
	n := m.requests.Add(1)
	if r.Header.Get("Authorization") != "Bearer "+modelKey || n%3 == 0 && !m.mended.Load() {
		return mt.Status(401, r.Header.Get("Authorization"))
	}
	return mt.Say(fmt.Sprintf("Reply %d to %s.\n#### 4", n, r.Header.Get("Authorization")))
}

func sumJob(t *testing.T, url string, rollouts int) string {
	return writeJob(t, fmt.Sprintf("tasks: [{prompt: 2+2, score: {type: answer, expected: '4'}}]\nrollouts: %d\n"+
		"agent: {model: {url: %q, name: m, secret: MODEL_KEY, concurrency: 2}}", rollouts, url))
}

func TestModelThroughAKillAndARetry(t *testing.T) {
	t.Setenv("MODEL_KEY", modelKey)
	var model flakyModel
	var holding atomic.Bool
	var held atomic.Int64
	holding.Store(true)
	server := mt.Start(t, func(r mt.Request) http.HandlerFunc {
		if holding.Load() && model.requests.Load() >= 12 {
			held.Add(1)
			return mt.Hang
		}
		return model.answer(r)
	})
	out := filepath.Join(t.TempDir(), "out")
	run := []string{"run", sumJob(t, server.URL, 30), "--out", out, "--concurrency", "16"}
	if output := expectExit(t, 2, run...); !strings.Contains(output, "--secret MODEL_KEY=127.0.0.1:") {
		t.Errorf("without its secret: %s", output)
	}
	run = append(run, "--secret", "MODEL_KEY=127.0.0.1")

	cmd, _ := rollfarm(t, run...)
	first := startDaemon(t, cmd.Env, cmd.Args...)
	await(t, "a part", func() bool { return len(readRows(t, out)) >= 12 && held.Load() >= 2 })
	first.kill()
	if held.Load() != 2 {
		t.Errorf("%d requests waited at once, with a concurrency of 2", held.Load())
	}
	holding.Store(false)
	if output := expectExit(t, 1, run...); !strings.Contains(output, "401 Unauthorized") || strings.Contains(output, modelKey) {
		t.Errorf("the summary is %s", output)
	}
	wantPassed(t, readModelRows(t, out), 20, 30)
	model.mended.Store(true)
	expectExit(t, 0, append(run, "--retry")...)
	wantPassed(t, readModelRows(t, out), 30, 30)
}

func TestModelOnAHarborTaskAndRescored(t *testing.T) {
	needRuntime(t, workertest.RuntimeName())
	t.Run("harbor", func(t *testing.T) {
		server := mt.Start(t, mt.Turns(mt.Call("write", `{"path": "/opt/made", "content": "42"}`), mt.Say("Done.")))
		_, out := runJob(t, workertest.RuntimeName(), writeJob(t,
			fmt.Sprintf("tasks: {from: task}\nenvironment: {network: none}\nagent: {model: {url: %q, name: m}}", server.URL),
			"task/task.toml", "version = \"1.0\"\n", "task/instruction.md", "Write 42 to /opt/made.",
			"task/environment/Dockerfile", "FROM "+publishDefaultImage(t)+"\n",
			"task/tests/test.sh", "#!/bin/sh\ngrep -c 42 /opt/made > /logs/verifier/reward.txt\n"))
		wantPassed(t, readModelRows(t, out), 1, 1)
	})
	t.Run("rescore", func(t *testing.T) {
		server := mt.Start(t, mt.Turns(mt.Shell("echo 42 > a"), mt.Say("Done.")))
		job := func(wanted int) string {
			return writeJob(t, fmt.Sprintf("tasks: [{prompt: p, score: {type: script, run: grep -qs %d a}}]\nagent: {model: {url: %q, name: m}}", wanted, server.URL))
		}
		rows, out := runJob(t, workertest.RuntimeName(), job(41))
		again := filepath.Join(t.TempDir(), "again")
		expectExit(t, 0, "rescore", out, "--out", again, "--job", job(42), "--runtime", workertest.RuntimeName())
		rescored := readModelRows(t, again)
		wantPassed(t, rescored, 1, 1)
		if *rows[0].Passed || len(server.Requests()) != 2 || *rescored[0].CompletionTokens != 10 || len(rescored[0].Transcript.Messages) != 4 {
			t.Errorf("after %d requests: %+v", len(server.Requests()), rescored[0].Transcript)
		}
	})
}

func TestModelOnAFarm(t *testing.T) {
	f := startFarmWith(t, storetest.Env, "--results", storetest.StartSeaweed(t).Location("farm"))
	var model flakyModel
	var held atomic.Int64
	release := make(chan struct{})
	server := mt.Start(t, func(r mt.Request) http.HandlerFunc {
		held.Add(1)
		return func(w http.ResponseWriter, request *http.Request) {
			select {
			case <-release:
				model.answer(r)(w, request)
			case <-request.Context().Done():
			}
		}
	})
	id, out := f.submit(sumJob(t, server.URL, 12)), filepath.Join(t.TempDir(), "out")
	finish := func() []tasks.Result {
		await(t, "the job to end", func() bool { return f.status(id).State == "finished" })
		f.expect(0, "results", id, "--out", out)
		return readModelRows(t, out)
	}
	f.startWorker(nil, "--allow-private", "127.0.0.1")
	await(t, "the job to want its secret", func() bool { return strings.Contains(f.status(id).Reason, "MODEL_KEY") })

	env, secret := []string{"MODEL_KEY=" + modelKey}, "--secret=MODEL_KEY=127.0.0.1"
	wary := f.startWorker(env, secret)
	for _, row := range finish() {
		if !strings.Contains(row.Error, "--allow-private") || held.Load() > 0 {
			t.Fatalf("without permission, after %d requests: %s %s", held.Load(), row.Status, row.Error)
		}
	}
	wary.stop()

	for range 2 {
		f.startWorker(env, secret, "--allow-private", "127.0.0.1").awaitLog("working")
	}
	f.expect(0, "retry", id)
	await(t, "two requests", func() bool { return held.Load() >= 2 && f.status(id).Running >= 2 })
	if running := f.status(id).Running; running != 2 || held.Load() != 2 {
		t.Errorf("%d rollouts run and %d requests wait, with a concurrency of 2", running, held.Load())
	}
	close(release)
	wantPassed(t, finish(), 8, 12)
	model.mended.Store(true)
	f.expect(0, "retry", id)
	wantPassed(t, finish(), 12, 12)
}
