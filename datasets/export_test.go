package datasets

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

func resultsOf(t *testing.T, parts ...[]tasks.Result) Results {
	t.Helper()
	dir := t.TempDir()
	for i, rows := range parts {
		var data bytes.Buffer
		w := NewPartWriter(&data, nil)
		for _, row := range rows {
			if err := w.Write(row); err != nil {
				t.Fatal(err)
			}
		}
		if w.Close() != nil || os.WriteFile(filepath.Join(dir, "part-"+string(rune('a'+i))+".parquet"), data.Bytes(), 0o600) != nil {
			t.Fatal("cannot write a part")
		}
	}
	results, err := OpenResults(dir)
	if err != nil {
		t.Fatal(err)
	}
	return results
}

func TestCSVCellsAreSafe(t *testing.T) {
	for text, want := range map[string]string{
		"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "+cmd|x": "'+cmd|x", "-2+3": "'-2+3", " \n=1": "' \n=1", "\t1": "'\t1", "＝1": "'＝1",
		"-0.5": "-0.5", "-1e-3\n": "-1e-3\n", "a=b": "a=b", "é,\"x\"": "é,\"x\"", "\x1b[2J\u202e\r": `\x1b[2J\u202e\r`,
		strings.Repeat("x", 40000): strings.Repeat("x", maxCell) + "[cut]",
	} {
		var out bytes.Buffer
		if err := ExportCSV(&out, resultsOf(t, []tasks.Result{{Completion: text, Reward: new(-0.25)}}).Rows()); err != nil {
			t.Fatal(err)
		}
		records, err := csv.NewReader(&out).ReadAll()
		if err != nil {
			t.Fatal(err)
		}
		cell := func(name string) string { return records[1][slices.Index(records[0], name)] }
		if cell("completion") != want || cell("reward") != "-0.25" || cell("passed") != "" {
			t.Errorf("%.20q became %.20q, with reward %q and passed %q", text, cell("completion"), cell("reward"), cell("passed"))
		}
	}
}

func TestJSONLIsExactAndPrintable(t *testing.T) {
	const text = "=1\x1b\x7f\u009b\u202e\U000e0001é"
	var out bytes.Buffer
	if err := ExportJSONL(&out, resultsOf(t, []tasks.Result{{Completion: text, Patch: []byte{0xff}, Metadata: "{\n\"a\": 1}"}}).Rows()); err != nil {
		t.Fatal(err)
	}
	var row map[string]any
	if err := json.Unmarshal(out.Bytes(), &row); err != nil || strings.ContainsAny(strings.TrimSpace(out.String()), "\n\x1b\x7f\u009b\u202e") {
		t.Fatalf("%v in %q", err, out.String())
	}
	got, want := []any{row["completion"], row["patch"], row["metadata"], row["reward"], row["error"]}, []any{text, "/w==", map[string]any{"a": 1.0}, nil, nil}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRewardsReadsItsColumnsAndRefusesStrayParts(t *testing.T) {
	want := []tasks.Result{
		{JobID: "j", RolloutID: "j-0", TaskID: "a", Status: "scored", Reward: new(0.0), Passed: new(false), Verdict: "failed", Metrics: []tasks.Metric{{Name: "m", Value: 2}, {Name: "n"}}},
		{JobID: "j", RolloutID: "j-64", TaskID: "b", Sample: 1, Status: "error", Error: "died"},
	}
	full := slices.Clone(want)
	full[0].Stdout, full[0].Tests = "left unread", []tasks.Test{{Name: "t"}}
	for fault, more := range map[string][]tasks.Result{"": nil, "repeats rollout": want[1:], "different jobs": {{JobID: "k", RolloutID: "k-1"}}} {
		var got []tasks.Result
		message := ""
		for row, err := range resultsOf(t, full, more).Rewards() {
			if err != nil {
				message = err.Error()
			} else {
				got = append(got, row)
			}
		}
		if !reflect.DeepEqual(got, want) || !strings.Contains(message, fault) || fault == "" && message != "" {
			t.Errorf("got %+v and %q, want %q", got, message, fault)
		}
	}
}
