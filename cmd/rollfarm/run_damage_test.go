//go:build linux

package main

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestRunReplacesADamagedPart(t *testing.T) {
	t.Parallel()
	p := newProject(t, 30)
	p.useRanges(10)
	p.start(script{Tag: "first"}).expect(0)
	// The first leaves the footer whole.
	for i, damage := range []func([]byte) []byte{
		func(data []byte) []byte { return slices.Concat(data[:40], make([]byte, 200), data[240:]) },
		func(data []byte) []byte { return data[:len(data)/2] },
		func([]byte) []byte { return nil },
	} {
		part := p.parts()[0]
		data, err := os.ReadFile(part)
		p.must(err)
		p.must(os.WriteFile(part, damage(data), 0o644))
		p.start(script{Tag: "again"}).expect(0, filepath.Base(part)+" is damaged", "will run again")
		if rows := p.rows(30); rows[29].Stdout != "first" {
			t.Error("a sound row was replaced")
		}
		if kept, _ := os.ReadDir(filepath.Join(p.out, "_damaged")); len(kept) != i+1 {
			t.Errorf("%d damaged parts are kept, want %d", len(kept), i+1)
		}
	}
	p.start(script{}).expect(0, "already finished")

	p.must(os.WriteFile(p.parts()[0], nil, 0o644))
	before := p.listing()
	p.writeJob(31)
	if p.start(script{}).expect(2, "different job"); p.listing() != before {
		t.Error("another job's folder was changed")
	}
}
