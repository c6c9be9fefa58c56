package guest

import (
	"os"
	"path/filepath"
	"testing"
)

func TestALinkReplacesAFileThatCameBackMeanwhile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "reward")
	if err := os.WriteFile(path, []byte("1"), 0o644); err != nil {
		t.Fatal(err)
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = dir.Close() }()
	err = symlinkOver("/private", int(dir.Fd()), "reward")
	target, _ := os.Readlink(path)
	if names, _ := dir.Readdirnames(0); err != nil || target != "/private" || len(names) != 1 {
		t.Errorf("%v: it leads to %q, in a folder of %q", err, target, names)
	}
}
