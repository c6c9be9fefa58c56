package host

import (
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/home"
)

func TestEveryDiskListsFoldersInOneOrder(t *testing.T) {
	if _, err := FindTool("mke2fs"); err != nil {
		t.Skip(err)
	}
	h, err := Open(home.Dir(t.TempDir()), func(string) {})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = h.Close() }()
	path := filepath.Join(t.TempDir(), "disk")
	if err := h.FormatDisk(t.Context(), path, 16<<20); err != nil {
		t.Fatal(err)
	}
	disk, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	const hashSeed = 1024 + 0xEC // in ext4's superblock
	if got := hex.EncodeToString(disk[hashSeed : hashSeed+16]); got != strings.ReplaceAll(DirectorySeed, "-", "") {
		t.Errorf("the disk's seed is %s", got)
	}
}
