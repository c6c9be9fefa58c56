package cache_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
)

func TestEvict(t *testing.T) {
	c := &cache.Cache{Dir: t.TempDir()}
	const size = 1 << 20
	for i, name := range []string{"held", "reused", "old", "new"} {
		entry, err := c.Get(t.Context(), name, func(dir string) error {
			file := filepath.Join(dir, "file") // the hole and the link take no room
			return errors.Join(os.WriteFile(file, bytes.Repeat([]byte(name), size)[:size], 0o600), os.Truncate(file, 1<<30), os.Link(file, file+"2"))
		})
		if err != nil {
			t.Fatal(err)
		}
		if name == "held" {
			defer func() { _ = entry.Close() }()
		} else {
			_ = entry.Close()
		}
		used := time.Now().Add(time.Duration(i-10) * time.Hour)
		_ = os.Chtimes(entry.Path, used, used)
	}
	reused, err := c.Find("reused")
	if err != nil {
		t.Fatal(err)
	}
	killed := filepath.Join(c.Dir, "killed")
	if err := errors.Join(reused.Close(), os.Mkdir(killed+".unfinished", 0o700), os.WriteFile(killed+".lock", nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	evict := func(budget int64, want ...string) {
		t.Helper()
		usage, err := c.Evict(budget)
		left, _ := filepath.Glob(filepath.Join(c.Dir, "*"))
		for i := range left {
			left[i] = filepath.Base(left[i])
		}
		if err != nil || !slices.Equal(left, want) || usage.Held != 1 {
			t.Errorf("under %d: left %q, want %q (%+v, %v)", budget, left, want, usage, err)
		}
	}
	evict(7*size/2, "held", "new", "reused")
	busy, err := c.Get(t.Context(), "busy", func(string) error {
		evict(0, "busy.lock", "busy.unfinished", "held")
		return nil
	})
	if err != nil || busy.Close() != nil {
		t.Fatal(err)
	}
}
