package orchestrator

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

func TestDamageThatTheParquetReaderMissesIsFound(t *testing.T) {
	job, dir := testJob(t, 1)
	row := tasks.Result{Status: tasks.StatusScored, Reward: new(1.0), Completion: "text", Runtime: "qemu"}
	if err := writePart(t.Context(), dir, job, 0, 0, map[int64]tasks.Result{0: row}); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(string(dir), partName(0, 0))
	sound, _ := os.ReadFile(path)
	for name, change := range map[string][2]string{
		"none":            {"", ""},
		"a column's name": {"completion", "complction"},
		"a codec":         {"completion\x15\x0c", "completion\x15\x0e"},
		"a dictionary":    {"qemu", "qemX"},
		"the tally":       {`"scored":1`, `"scored":0`},
	} {
		if err := os.WriteFile(path, bytes.Replace(sound, []byte(change[0]), []byte(change[1]), 1), 0o644); err != nil {
			t.Fatal(err)
		}
		if found, err := FindDamage(t.Context(), dir); err != nil || (found == nil) != (name == "none") {
			t.Errorf("%s: found %v, %v", name, found, err)
		}
	}
}
