package cache_test

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/internal/cache"
)

func TestBuildsAtOnceBuildOnce(t *testing.T) {
	dir := t.TempDir()
	var builds atomic.Int32
	var users sync.WaitGroup
	for range 8 {
		users.Go(func() {
			entry, err := (&cache.Cache{Dir: dir}).Get(t.Context(), "entry", func(dir string) error {
				return cache.WriteJSON(dir, "value", builds.Add(1))
			})
			var value int
			if err != nil || entry.ReadJSON("value", &value) != nil || value != 1 || entry.Close() != nil {
				t.Errorf("got %d, %v", value, err)
			}
		})
	}
	users.Wait()
}

func TestAnUnfinishedBuildLeavesNoEntry(t *testing.T) {
	c, failure := &cache.Cache{Dir: t.TempDir()}, errors.New("failed")
	var unfinished string
	_, err := c.Get(t.Context(), "entry", func(dir string) error {
		unfinished = dir
		return errors.Join(cache.WriteJSON(dir, "half", 1), failure)
	})
	if left, _ := os.ReadDir(c.Dir); !errors.Is(err, failure) || len(left) > 0 {
		t.Fatalf("got %v, and %v is left", err, left)
	}

	// A killed build cannot clear up after itself.
	if err := errors.Join(os.Mkdir(unfinished, 0o755), cache.WriteJSON(unfinished, "half", 1)); err != nil {
		t.Fatal(err)
	}
	entry, err := c.Get(t.Context(), "entry", func(string) error { return nil })
	if err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(filepath.Join(entry.Path, "half")); err == nil {
		t.Error("the entry holds a file of the killed build")
	}
}
