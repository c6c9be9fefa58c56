package datasets_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

func talkativeResults(bad string) []tasks.Result {
	return []tasks.Result{
		{RolloutID: "j-0", Metadata: "{}", Turns: new(int64(1)), PromptTokens: new(int64(3)), CompletionTokens: new(int64(0)), Transcript: &tasks.Transcript{
			Model: "m", Tools: "[]", Messages: []tasks.ChatMessage{
				{Step: "s", Role: "user", Content: "a" + bad + "\x00"},
				{
					Role: "assistant", Reasoning: "r", FinishReason: "tool_calls", PromptTokens: new(int64(3)), CompletionTokens: new(int64(0)),
					ToolCalls: []tasks.ChatToolCall{{ID: "1", Name: "shell", Arguments: "{" + bad}},
					Logprobs: []tasks.Logprob{
						{Token: bad, Bytes: []byte{0xc3}, Logprob: new(0.0), Top: []tasks.TopLogprob{{Token: "x", Logprob: new(-1.5)}, {Token: "y"}}},
						{Token: "b"},
					},
				},
				{Role: "tool", ToolCallID: "1"},
			},
		}},
		{RolloutID: "j-1", Metadata: "{}", Transcript: &tasks.Transcript{Model: "m"}},
		{RolloutID: "j-2", Metadata: "{}"},
	}
}

func writeWholePart(t *testing.T, dir, name string, rows ...tasks.Result) {
	t.Helper()
	writePart(t, filepath.Join(dir, name), rows...)
	for _, table := range datasets.Tables {
		var side bytes.Buffer
		must(t, table.Write(&side, nil, rows))
		must(t, os.MkdirAll(filepath.Join(dir, table.Folder()), 0o700))
		must(t, os.WriteFile(filepath.Join(dir, table.Folder(), name), side.Bytes(), 0o600))
	}
}

func TestTranscriptsRoundTrip(t *testing.T) {
	dir := t.TempDir()
	writeWholePart(t, dir, "part-0.parquet", talkativeResults("\xff")...)
	got, err := datasets.ReadWholePart(filepath.Join(dir, "part-0.parquet"))
	must(t, err)
	if want := talkativeResults("\uFFFD"); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v %+v\nwant %+v %+v", got, got[0].Transcript, want, want[0].Transcript)
	}
	var exported bytes.Buffer
	must(t, datasets.ExportJSONL(&exported, func(yield func(tasks.Result, error) bool) { yield(got[0], nil) }))
	if line := exported.String(); !strings.HasSuffix(line, `"turns":1,"prompt_tokens":3,"completion_tokens":0,"flags":[]}`+"\n") {
		t.Errorf("exported %s", line)
	}
}

func TestAPartWithoutTokenColumnsIsRead(t *testing.T) {
	type earlier struct {
		RolloutID  string `parquet:"rollout_id"`
		PeakMemory int64  `parquet:"peak_memory"`
	}
	path := filepath.Join(t.TempDir(), "part-0.parquet")
	must(t, parquet.WriteFile(path, []earlier{{"j-0", 6}}, parquet.KeyValueMetadata("rollfarm.schema_version", "1")))
	rows, err := datasets.ReadWholePart(path)
	if must(t, err); len(rows) != 1 || rows[0].PeakMemory != 6 || rows[0].Turns != nil || rows[0].PromptTokens != nil {
		t.Errorf("read %+v", rows)
	}
}

func TestOtherReadersReadTranscripts(t *testing.T) {
	python := filepath.Join("..", ".tools", "venv", "bin", "python")
	if _, err := os.Stat(python); err != nil {
		t.Skip("needs pyarrow, pandas and duckdb in .tools/venv")
	}
	dir, rows := t.TempDir(), talkativeResults("\xff")
	writeWholePart(t, dir, "part-0.parquet", rows[0])
	writeWholePart(t, dir, "part-1.parquet", rows[1])
	writeWholePart(t, dir, "part-2.parquet")
	if out, err := exec.Command(python, filepath.Join("testdata", "read_transcripts.py"), dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
