package datasets_test

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

const localJob = `
score: {type: script, run: "true"}
agent: {command: /agent/run, files: {/agent: {from: harness}, /agent/data: replaced}}
tasks:
  - environment: {image: {dir: harness}}
  - environment: {image: {dockerfile: build/Dockerfile, args: {V: 1}, target: test}}
`

func localFolder(t *testing.T) (jobPath, dir string) {
	jobPath = folder(t, files{
		"job.yaml": localJob, "harness/run": "x", "harness/data": "d",
		"build/Dockerfile": "\uFEFFFROM scratch\r\n", "build/.dockerignore": "*.log\r\nlogs\r\n!**/keep\r\n",
		"build/a.log": "", "build/logs/drop": "", "build/logs/keep": "",
	})
	dir = filepath.Dir(jobPath)
	must(t, os.Chmod(dir+"/harness/run", 0o750))
	must(t, os.Chmod(dir+"/harness/data", 0o600))
	must(t, os.Symlink("run", dir+"/harness/link"))
	must(t, os.Link(dir+"/harness/run", dir+"/harness/same"))
	return jobPath, dir
}

func (c compiled) read(t *testing.T, digest string) string {
	f, err := c.blobs.Open(t.Context(), digest)
	must(t, err)
	data, err := io.ReadAll(f)
	must(t, errors.Join(err, f.Close()))
	return string(data)
}

func (c compiled) list(t *testing.T, digest string, describe func(*tar.Header) string) (entries []string) {
	for archive := tar.NewReader(strings.NewReader(c.read(t, digest))); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return entries
		}
		must(t, err)
		entries = append(entries, describe(h))
	}
}

func TestLocalSourcesAreStored(t *testing.T) {
	jobPath, dir := localFolder(t)
	owner := os.Getuid()
	if os.Chown(dir+"/harness/data", 123, 123) == nil {
		owner = 123
	}
	c := compile(t, jobPath)
	x := blob.Digest([]byte("x"))
	equal(t, "agent files", c.Manifest.Agent.Files, []tasks.File{
		{Path: "/agent/data", Mode: 0o644, Text: "replaced"}, {Path: "/agent/link", Mode: 0o777, Link: "run"},
		{Path: "/agent/run", Mode: 0o755, Blob: x, Size: 1}, {Path: "/agent/same", Mode: 0o755, Blob: x, Size: 1},
	})
	root := c.rollouts[0].Task.Environment.Image.Dir
	equal(t, "root", c.list(t, root, func(h *tar.Header) string {
		if h.Name == "data" {
			equal(t, "owner", h.Uid, owner)
		}
		return fmt.Sprintf("%s %c %o %s", h.Name, h.Typeflag, h.Mode, h.Linkname)
	}), []string{"data 0 600 ", "link 2 777 run", "run 0 750 ", "same 1 750 run"})

	build := c.rollouts[1].Task.Environment.Image
	equal(t, "build", build, tasks.Image{Dockerfile: "FROM scratch\n", Context: build.Context, Args: map[string]string{"V": "1"}, Target: "test"})
	equal(t, "context", c.list(t, build.Context, func(h *tar.Header) string { return h.Name }), []string{".dockerignore", "Dockerfile", "logs/keep"})

	saved := compile(t, folder(t, sampled, files{
		"job.yaml": sampled["job.yaml"] + "environment: {image: {archive: i.tgz}}", "i.tgz": gzipped(c.read(t, root)),
	}))
	equal(t, "archive", saved.rollouts[0].Task.Environment.Image.Archive, root)
}

func TestDigestFollowsContentOnly(t *testing.T) {
	first, _ := localFolder(t)
	want := compile(t, first).Digest
	_, dir := localFolder(t)
	for _, name := range []string{"/harness/run", "/build/Dockerfile"} {
		must(t, os.Chtimes(dir+name, time.Unix(9, 0), time.Unix(9, 0)))
	}
	must(t, os.MkdirAll(dir+"/build/runs/1", 0o755))
	must(t, os.WriteFile(dir+"/build/runs/1/_job.yaml", nil, 0o644))
	t.Chdir(dir)
	equal(t, "moved, touched and run", compile(t, "job.yaml").Digest, want)
	must(t, os.WriteFile(dir+"/build/logs/keep", []byte("new"), 0o644))
	if compile(t, "job.yaml").Digest == want {
		t.Error("a changed file left the digest as it was")
	}
}

func TestShowingTheJobFileToTheAgentWarns(t *testing.T) {
	c := compile(t, folder(t, files{"job.yaml": "agent: nop\ntasks: [{files: {.: {from: .}}, score: {type: script, run: x}}]"}))
	if len(c.Warnings) != 1 || !strings.Contains(c.Warnings[0], "shows the agent this job file") {
		t.Errorf("warnings = %q", c.Warnings)
	}
}
