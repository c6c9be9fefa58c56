package layer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/tasks"
)

// Subtract turns changes since the snapshot into changes since the task's files
// were laid. Those files, and the extra ones laid after them, are dropped where
// they are untouched; task files that are gone from source become deletions.
func (c *Changes) Subtract(ctx context.Context, source Source, site Site, roots []string, task, extra []tasks.File) error {
	if err := c.addDeletions(ctx, source, site, roots, task); err != nil {
		return err
	}
	for name, f := range site.tree(slices.Concat(task, extra)) {
		e, ok := c.entries[name]
		if !ok || e.Fresh || c.above(name, func(parent Entry) bool { return parent.Fresh }) {
			continue
		}
		if e.Kind == Dir && !f.Dir {
			c.Refresh(name)
			continue
		}
		same, err := c.same(ctx, site, e, f)
		if err != nil {
			return err
		}
		if same {
			delete(c.entries, name)
		}
	}
	return nil
}

// tree maps each path that laying files makes, parents included, to what ends up there.
func (s Site) tree(files []tasks.File) map[string]tasks.File {
	tree := map[string]tasks.File{}
	for _, f := range files {
		name := s.Abs(f.Path)
		tree[name] = f
		for _, parent := range Parents(name) {
			if _, ok := tree[parent]; !ok {
				tree[parent] = tasks.File{Dir: true}
			}
		}
	}
	return tree
}

func (c *Changes) addDeletions(ctx context.Context, source Source, site Site, roots []string, task []tasks.File) error {
	occupied := map[string]bool{"/": true}
	for name := range c.entries {
		occupied[name] = true
		for _, parent := range Parents(name) {
			if occupied[parent] {
				break
			}
			occupied[parent] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(site.tree(task))) {
		if occupied[name] || !Within(name, roots...) || c.above(name, func(e Entry) bool { return e.Kind != Dir }) {
			continue
		}
		// It is also absent from the changes if it was laid through a link of the image.
		if there, err := exists(ctx, source, name); err != nil {
			return err
		} else if !there {
			c.Delete(name)
		}
	}
	return nil
}

func (c *Changes) same(ctx context.Context, site Site, e Entry, f tasks.File) (bool, error) {
	switch {
	case f.Link != "":
		return e.Kind == Link && e.Target == f.Link, nil
	case e.mode != mode(f)&0o1777 || e.uid != site.UID || e.gid != site.GID:
		return false, nil
	case f.Dir:
		return e.Kind == Dir, nil
	case e.Kind != File || e.Elided || e.size != size(f):
		return false, nil
	}
	laid, err := site.Open(ctx, f)
	if err != nil {
		return false, err
	}
	defer func() { _ = laid.Close() }()
	before, after := sha256.New(), sha256.New()
	if _, err := io.Copy(before, laid); err != nil {
		return false, err
	}
	_, err = io.Copy(after, c.Content(e))
	return bytes.Equal(before.Sum(nil), after.Sum(nil)), err
}
