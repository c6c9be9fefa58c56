package orchestrator

import (
	"compress/gzip"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

// A history that no longer replays is a running job that an upgrade would strand. Never
// replace one: guard the change with workflow.GetVersion, and add the new histories that
// `go test ./cmd/rollfarm -run TestOrchestrator -histories DIR` writes.
func TestStoredHistoriesReplay(t *testing.T) {
	paths, _ := filepath.Glob("testdata/histories/*.json.gz")
	if len(paths) == 0 {
		t.Fatal("there are no histories")
	}
	changed := func(ctx workflow.Context, c cursor) error {
		if err := workflow.Sleep(ctx, 1); err != nil {
			return err
		}
		return jobWorkflow(ctx, c)
	}
	for _, path := range paths {
		if err := replay(t, path, jobWorkflow); err != nil {
			t.Errorf("%s: %v", path, err)
		}
		if replay(t, path, changed) == nil {
			t.Errorf("%s does not notice a changed workflow", path)
		}
	}
}

func replay(t *testing.T, path string, code func(workflow.Context, cursor) error) error {
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = f.Close() }()
	unpacked, err := gzip.NewReader(f)
	if err != nil {
		t.Fatal(err)
	}
	history, err := client.HistoryFromJSON(unpacked, client.HistoryJSONOptions{})
	if err != nil {
		t.Fatal(err)
	}
	replayer := worker.NewWorkflowReplayer()
	replayer.RegisterWorkflowWithOptions(code, workflow.RegisterOptions{Name: jobWorkflowName})
	return replayer.ReplayWorkflowHistory(log.NewStructuredLogger(slog.New(slog.DiscardHandler)), history)
}
