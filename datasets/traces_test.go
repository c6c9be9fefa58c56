package datasets_test

import (
	"path/filepath"
	"reflect"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestTracesRoundTrip(t *testing.T) {
	results := func(bad string) []tasks.Result {
		return []tasks.Result{
			{RolloutID: "j-0", Metadata: "{}", Flags: []string{tasks.FlagRefusedEgress}, Trace: &tasks.Trace{
				Processes: []tasks.TraceProcess{
					{ID: 1, Argv: []string{"sh", "", bad}, Program: "/bin/sh", EndMS: new(0.0), Exit: new(int64(0))},
					{ID: 2, Parent: 1, StartMS: 1.5, Denied: true},
				},
				Files:     []tasks.TraceFile{{Path: "/" + bad, Change: tasks.FileCreated, Size: 1, SHA256: "ab", Diff: "+x"}},
				Requests:  []tasks.TraceRequest{{TimeMS: 2, Method: "CONNECT", URL: "a:443", Status: 403}},
				Truncated: true,
			}},
			{RolloutID: "j-1", Metadata: "{}", Trace: &tasks.Trace{}},
			{RolloutID: "j-2", Metadata: "{}"},
		}
	}
	dir := t.TempDir()
	writeWholePart(t, dir, "part-0.parquet", results("\xff")...)
	got, err := datasets.ReadWholePart(filepath.Join(dir, "part-0.parquet"))
	must(t, err)
	for i, want := range results("\uFFFD") {
		if !reflect.DeepEqual(got[i].Trace, want.Trace) || !reflect.DeepEqual(got[i].Flags, want.Flags) {
			t.Errorf("got %+v and %v, want %+v and %v", got[i].Trace, got[i].Flags, want.Trace, want.Flags)
		}
	}
}
