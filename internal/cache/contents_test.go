package cache_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/rollfarm/rollfarm/internal/cache"
)

func fill(dir string) error {
	return errors.Join(os.MkdirAll(dir+"/root/usr/bin", 0o755), os.Mkdir(dir+"/mnt", 0o755),
		os.WriteFile(dir+"/memory", []byte("pages"), 0o644))
}

func TestAnEntryThatLosesFilesIsBuiltAgain(t *testing.T) {
	for name, harm := range map[string]func(entry string) error{
		"the cache":   func(entry string) error { return os.RemoveAll(filepath.Dir(entry)) },
		"the entry":   os.RemoveAll,
		"a file":      func(entry string) error { return os.Remove(entry + "/memory") },
		"its end":     func(entry string) error { return os.Truncate(entry+"/memory", 2) },
		"a subfolder": func(entry string) error { return os.RemoveAll(entry + "/root/usr") },
		"what rm -r begins with": func(entry string) error {
			dir, err := os.Open(entry)
			if err != nil {
				return err
			}
			names, err := dir.Readdirnames(1)
			return errors.Join(err, dir.Close(), os.Remove(filepath.Join(entry, names[0]))) // it fails on a tree
		},
	} {
		c, held, builds := &cache.Cache{Dir: filepath.Join(t.TempDir(), "cache")}, new(cache.Holdings), 0
		build := func(dir string) error { builds++; return fill(dir) }
		entry, err := c.Get(held.Follow(t.Context()), "entry", build)
		if err != nil || held.Verify() != nil || harm(entry.Path) != nil {
			t.Fatalf("%s: %v, %v", name, err, held.Verify())
		}
		if _, err := c.Get(held.Follow(t.Context()), "derived", fill); !errors.Is(err, cache.ErrDeleted) {
			t.Errorf("without %s, a build from it gave %v", name, err)
		}
		for range 2 {
			if again, err := c.Get(t.Context(), "entry", build); err != nil || builds != 2 || again.Close() != nil {
				t.Errorf("without %s: %v after %d builds", name, err, builds)
			}
		}
		if err := errors.Join(entry.Close(), held.Verify()); !errors.Is(err, cache.ErrDeleted) {
			t.Errorf("without %s, its holder was told %v", name, err)
		}
	}
}

func TestABuildThatIsDeletedMidwayLeavesNoEntry(t *testing.T) {
	c := &cache.Cache{Dir: t.TempDir()}
	_, err := c.Get(t.Context(), "entry", func(dir string) error { return errors.Join(os.RemoveAll(dir), fill(dir)) })
	if _, missing := c.Find("entry"); !errors.Is(err, cache.ErrDeleted) || missing == nil {
		t.Errorf("got %v, and then %v", err, missing)
	}
}

func TestAnEntryWithoutAListIsTakenAsItIs(t *testing.T) {
	c := &cache.Cache{Dir: t.TempDir()}
	if err := fill(filepath.Join(c.Dir, "old")); err != nil {
		t.Fatal(err)
	}
	if entry, err := c.Find("old"); err != nil || entry.Close() != nil {
		t.Error(err)
	}
}
