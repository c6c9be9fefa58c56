package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const smallModel = "HuggingFaceTB/SmolLM2-135M-Instruct"

// TestRealModel runs the example against `transformers serve`. What so small a model earns is only logged.
func TestRealModel(t *testing.T) {
	environment := os.Getenv("ROLLFARM_TEST_MODELS")
	if environment == "" {
		t.Skip("needs ROLLFARM_TEST_MODELS to name a Python environment with transformers[serving]; run `make test-models`")
	}
	address := freeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	server := startDaemon(t, os.Environ(), filepath.Join(environment, "bin", "transformers"), "serve", smallModel,
		"--host", host, "--port", port, "--device", "cpu", "--dtype", "float32")
	await(t, "the server", func() bool {
		server.awaitLog("") // which fails if it has ended
		response, err := http.Get("http://" + address + "/health")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	example, err := os.ReadFile("../examples/model/job.yaml")
	if err != nil {
		t.Fatal(err)
	}
	job := strings.Replace(string(example), "localhost:8000", address, 1)
	scored := func(t *testing.T, job string) []tasks.Result {
		_, out := runJob(t, workertest.RuntimeName(), writeJob(t, job))
		rows := readModelRows(t, out)
		for _, row := range rows {
			if row.PromptTokens == nil || *row.PromptTokens == 0 || *row.CompletionTokens == 0 || row.Completion == "" {
				t.Fatalf("%s has no reply or no counts: %+v", row.TaskID, row.Transcript)
			}
			t.Logf("%s: reward %v, %s, %d+%d tokens: %.80q", row.TaskID, *row.Reward, row.AgentStatus, *row.PromptTokens, *row.CompletionTokens, row.Completion)
		}
		return rows
	}

	t.Run("the example", func(t *testing.T) {
		if rows := scored(t, job); len(rows) != 6 {
			t.Errorf("%d rows", len(rows))
		}
	})
	t.Run("plain completions that run out of tokens", func(t *testing.T) {
		row := scored(t, fmt.Sprintf("tasks: [{prompt: '1, 2, 3, 4,', score: {type: answer, expected: '5'}}]\n"+
			"agent: {model: {url: 'http://%s/v1', name: %s, api: completions, temperature: 0, max_tokens: 2}}", address, smallModel))[0]
		if row.AgentStatus != tasks.AgentTokenLimit || *row.CompletionTokens != 2 {
			t.Errorf("it ended as %s", row.AgentStatus)
		}
	})
	t.Run("a wrong name", func(t *testing.T) {
		out := filepath.Join(t.TempDir(), "out")
		t.Log(expectExit(t, 1, "run", writeJob(t, strings.Replace(job, smallModel, "absent", 1)), "--out", out, "--runtime", workertest.RuntimeName()))
		wantPassed(t, readModelRows(t, out), 0, 6)
	})
}
