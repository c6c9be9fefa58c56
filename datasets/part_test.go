package datasets_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writePart(t *testing.T, path string, rows ...tasks.Result) []byte {
	t.Helper()
	var buf bytes.Buffer
	w := datasets.NewPartWriter(&buf, map[string]string{"first": "7"})
	for _, r := range rows {
		must(t, w.Write(r))
	}
	must(t, w.Close())
	must(t, os.WriteFile(path, buf.Bytes(), 0o600))
	return buf.Bytes()
}

func awkwardResults() []tasks.Result {
	return []tasks.Result{
		{
			JobID: "j", RolloutID: "j-0", TaskID: "t", Sample: 1, Attempt: 2, Seed: 3,
			Status: tasks.StatusScored, Reward: new(0.0), Passed: new(false), Verdict: "failed", AgentStatus: "exited",
			Completion: "c", Stdout: "a\xff\x00b", Stderr: "e", Truncated: true, ExitCode: new(int64(0)),
			Patch: []byte{0xff, 0}, Artifacts: []tasks.Artifact{{Path: "p", Data: []byte{0, 0xff}}},
			GraderOutput: "g", Metadata: `{"expected":true}`,
			Tests:   []tasks.Test{{Name: "n", Status: "failed", Message: "\xfe"}},
			Metrics: []tasks.Metric{{Name: "m", Value: 0}},
			Runtime: "qemu", Emulated: true, CPUScale: 9.5, Snapshot: "s", Worker: "w",
			StartedAt: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC),
			QueueMS:   1, ForkMS: 2, AgentMS: 3, ScoreMS: 4, CPUMS: 5, PeakMemory: 6,
		},
		{RolloutID: "j-1", Status: tasks.StatusError, Error: "lost"},
		{RolloutID: "j-2", Status: tasks.StatusCancelled, Metadata: "{cut", Patch: []byte{}},
	}
}

func TestPartRoundTrip(t *testing.T) {
	path := filepath.Join(t.TempDir(), "part-0.parquet")
	var in, want, got []tasks.Result
	for range 40 {
		in = append(in, awkwardResults()...)
		clean := awkwardResults()
		clean[0].Stdout, clean[0].Tests[0].Message = "a\uFFFD\x00b", "\uFFFD"
		clean[1].Metadata, clean[2].Metadata = "{}", `{"raw":"{cut"}`
		want = append(want, clean...)
	}
	writePart(t, path, in...)
	for r, err := range datasets.ReadPart(path) {
		must(t, err)
		got = append(got, r)
	}
	if len(got) != len(want) {
		t.Fatalf("read %d rows of %d", len(got), len(want))
	}
	for i := range want {
		if !reflect.DeepEqual(got[i], want[i]) {
			t.Fatalf("row %d:\n got %#v\nwant %#v", i, got[i], want[i])
		}
	}
	data, err := os.ReadFile(path)
	must(t, err)
	part, err := datasets.OpenPart(bytes.NewReader(data), int64(len(data)))
	must(t, err)
	if first, version := part.Metadata("first"), part.Metadata("rollfarm.schema_version"); first != "7" || version != "1" {
		t.Errorf("metadata has %q and %q", first, version)
	}
}

func TestLargeRowsSplitGroupsAndStayOutOfTheFooter(t *testing.T) {
	rows := make([]tasks.Result, 40)
	for i := range rows {
		rows[i].Stdout = fmt.Sprint(i) + strings.Repeat("x", 1<<20)
	}
	data := writePart(t, filepath.Join(t.TempDir(), "p"), rows...)
	file, err := parquet.OpenFile(bytes.NewReader(data), int64(len(data)))
	must(t, err)
	if groups := len(file.RowGroups()); groups < 2 || len(data) > 1<<20 {
		t.Errorf("%d row groups in %d bytes", groups, len(data))
	}
}

func TestReadPartRefusesOtherFiles(t *testing.T) {
	dir := t.TempDir()
	data := writePart(t, filepath.Join(dir, "whole"), awkwardResults()...)
	must(t, os.WriteFile(filepath.Join(dir, "cut"), data[:len(data)/2], 0o600))
	must(t, parquet.WriteFile(filepath.Join(dir, "foreign"), []struct{ A int }{{1}}))
	for _, name := range []string{"cut", "foreign", "missing"} {
		var last error
		for _, last = range datasets.ReadPart(filepath.Join(dir, name)) {
		}
		if last == nil || !strings.Contains(last.Error(), name) {
			t.Errorf("%s: error = %v", name, last)
		}
	}
}

func TestOtherReadersReadParts(t *testing.T) {
	python := filepath.Join("..", ".tools", "venv", "bin", "python")
	if _, err := os.Stat(python); err != nil {
		t.Skip("needs pyarrow, pandas and duckdb in .tools/venv")
	}
	dir := t.TempDir()
	writePart(t, filepath.Join(dir, "part-0.parquet"), awkwardResults()[0])
	writePart(t, filepath.Join(dir, "part-1.parquet"), awkwardResults()[1:]...)
	writePart(t, filepath.Join(dir, "part-2.parquet"))
	must(t, os.WriteFile(filepath.Join(dir, "_summary.json"), []byte("{}"), 0o600))
	if out, err := exec.Command(python, filepath.Join("testdata", "read_parts.py"), dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
