package replay

import (
	"archive/tar"
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func patched(name string, mode, second int64, content string) tasks.Result {
	var patch bytes.Buffer
	w := tar.NewWriter(&patch)
	_ = w.WriteHeader(&tar.Header{Name: name, Mode: mode, ModTime: time.Unix(second, 0), Size: int64(len(content))})
	_, _ = w.Write([]byte(content))
	_ = w.Close()
	return tasks.Result{Patch: patch.Bytes()}
}

func traced(truncated bool, files ...tasks.TraceFile) tasks.Result {
	return tasks.Result{Trace: &tasks.Trace{Files: files, Truncated: truncated}}
}

func TestCompare(t *testing.T) {
	const pyc, head = "__pycache__/a.pyc", "\xa7\r\r\n\x00\x00\x00\x00"
	made := func(path, sum string) tasks.TraceFile {
		return tasks.TraceFile{Path: path, Change: tasks.FileCreated, SHA256: sum}
	}
	long := strings.Repeat("é", 5000)
	for name, c := range map[string]struct {
		old, again      tasks.Result
		where, replayed string
	}{
		"time":            {old: patched("a", 0o644, 1, "x"), again: patched("a", 0o644, 2, "x")},
		"mode":            {patched("a", 0o644, 1, "x"), patched("a", 0o755, 1, "x"), "file /a", "0755"},
		"deleted":         {patched("a", 0o644, 1, "x"), patched(".wh.a", 0o644, 1, ""), "file /a", "deleted"},
		"binary":          {patched("a", 0o644, 1, "\xff"), patched("a", 0o644, 1, "\xfe"), "file /a", "sha256"},
		"bytecode's time": {old: patched(pyc, 0o644, 1, head+"1111sizecode"), again: patched(pyc, 0o644, 1, head+"2222sizecode")},
		"bytecode":        {patched(pyc, 0o644, 1, head+"1111sizecode"), patched(pyc, 0o644, 1, head+"1111sizeCODE"), "file /" + pyc, "sha256"},
		"damaged patch":   {tasks.Result{Patch: []byte("x")}, patched("a", 0o644, 1, ""), "patch", "whole"},
		"hash":            {traced(false, made("/a", "1")), traced(false, made("/a", "2")), "file /a", "sha256 2"},
		"extra file":      {traced(false), traced(false, made("/a", "1")), "file /a", "created"},
		"cut trace":       {old: traced(true), again: traced(false, made("/a", "1"))},
		"stored name":     {old: traced(false, made("/\uFFFD", "1")), again: traced(false, made("/\xff\xfe", "1"))},
		"long line":       {tasks.Result{Stdout: "\n" + long + "a"}, tasks.Result{Stdout: "\n" + long + "b"}, "stdout, line 2", "…" + long[:excerptLead] + "b"},
		"null reward":     {tasks.Result{Reward: new(0.0)}, tasks.Result{}, "reward", "null"},
		"test":            {tasks.Result{Tests: []tasks.Test{{Name: "t", Status: "passed"}}}, tasks.Result{}, "test t", absent},
	} {
		d := compareRows(&c.old, &c.again).Difference
		if (d == nil) != (c.where == "") || d != nil && (d.Where != c.where || !strings.Contains(d.Replayed, c.replayed)) {
			t.Errorf("%s: got %+v, want %q with %q", name, d, c.where, c.replayed)
		}
	}
	if c := compareRows(&tasks.Result{}, &tasks.Result{}); c.Files != nil {
		t.Error("rows that tell nothing of files are said to match in them")
	}
}

func TestFilesAreSameOnlyIfAllWereCompared(t *testing.T) {
	made := func(path, sum string, size int64) tasks.TraceFile {
		return tasks.TraceFile{Path: path, Change: tasks.FileCreated, SHA256: sum, Size: size}
	}
	gone := tasks.TraceFile{Path: "/a", Change: tasks.FileDeleted}
	for name, c := range map[string]struct {
		old, again tasks.Result
		want       string
	}{
		"cut, with other names":  {traced(true, made("/a", "1", 1)), traced(true, made("/b", "1", 1)), "null"},
		"cut, with a difference": {traced(true, made("/a", "1", 1), made("/b", "1", 1)), traced(true, made("/b", "2", 1)), "false"},
		"no hash":                {traced(false, made("/a", "", 1)), traced(false, made("/a", "", 1)), "null"},
		"no hash, another size":  {traced(false, made("/a", "", 1)), traced(false, made("/a", "", 2)), "false"},
		"deleted":                {traced(false, gone), traced(false, gone), "true"},
	} {
		if got := shown(compareRows(&c.old, &c.again).Files); got != c.want {
			t.Errorf("%s: files are the same: %s, want %s", name, got, c.want)
		}
	}
}
