package cache

import (
	"context"
	"os"
	"path/filepath"
)

const noteFile = "note"

// Recall returns what Remember kept under name, or nothing.
func (c *Cache) Recall(name string) []byte {
	entry, err := c.Find(name)
	if err != nil {
		return nil
	}
	defer func() { _ = entry.Close() }()
	note, err := os.ReadFile(filepath.Join(entry.Path, noteFile))
	if err != nil {
		return nil
	}
	return note
}

// Remember keeps a few bytes that can be worked out again, so a failure costs only time. The first under a name stay.
func (c *Cache) Remember(ctx context.Context, name string, note []byte) {
	entry, err := c.Get(ctx, name, func(dir string) error { return os.WriteFile(filepath.Join(dir, noteFile), note, 0o600) })
	if err == nil {
		_ = entry.Close()
	}
}
