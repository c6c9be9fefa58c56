package sandboxtest

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
)

func (s *suite) putAndGet(t *testing.T) {
	b := s.fork(t)
	owner := 1000
	if s.snapshot.Info().SingleUser {
		owner = 0
	}
	tool := entry{tar.Header{Typeflag: tar.TypeReg, Name: "new/deep/tool", Mode: 0o4750, Uid: owner, Gid: owner, ModTime: time.Unix(1e9, 0)}, "#!"}
	must(t, b.Put(t.Context(), tarOf(t,
		tool,
		entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: "new/link", Linkname: "/etc/passwd"}},
		entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: "new/twin", Linkname: "new/deep/tool"}},
		entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: "bin/", Mode: 0o700}}, // a link to a directory in this image
		file("bin/through-link", "here"),
		file("tmp/prompt", strings.Repeat("é", 100<<10)),
		file("etc/.wh.debian_version", ""),
	)))
	b.expect(shell(`stat -c '%a %Y' /new/deep/tool; test /new/twin -ef /new/deep/tool && cat /usr/bin/through-link; wc -c </tmp/prompt; test ! -e /etc/debian_version`),
		"4750 1000000000\nhere204800")
	b.expect(shell("stat -c %u /new/deep /new/deep/tool | uniq"), map[int]string{0: "0", 1000: "1000"}[owner])

	var got bytes.Buffer
	must(t, b.Get(t.Context(), []string{"/missing", "/new"}, 1<<20, &got))
	equal(t, listing(t, &got), "new/ new/deep/ new/deep/tool=#! new/link->/etc/passwd new/twin->new/deep/tool")
	if err := b.Get(t.Context(), []string{"/tmp/prompt"}, 100<<10, io.Discard); !errors.Is(err, process.ErrTooLarge) {
		t.Errorf("a file over the bound gave %v", err)
	}
}

func (s *suite) changes(t *testing.T) {
	s.skipIfNoted(t, "cannot remove or replace a folder")
	b := s.fork(t)
	b.expect(shell(`set -e; echo outside >/tmp/other; echo new >added; echo changed >sources.list; ln -s added link; mkfifo pipe
		rmdir preferences.d; rm -r apt.conf.d; mkdir apt.conf.d; echo again >apt.conf.d/only`), "")
	var changes bytes.Buffer
	must(t, b.Changes(t.Context(), []string{"/etc/apt", "/usr"}, 1<<20, &changes))
	got := listing(t, bytes.NewReader(changes.Bytes()))
	for _, want := range []string{"etc/apt/added=new", "etc/apt/sources.list=changed", "etc/apt/link->added", "etc/apt/.wh.preferences.d", "etc/apt/apt.conf.d/.wh.01autoremove"} {
		if !strings.Contains(got, want) {
			t.Errorf("%s is missing from %s", want, got)
		}
	}
	for _, unwanted := range []string{"tmp/other", "trusted.gpg.d", "usr"} {
		if strings.Contains(got, unwanted) {
			t.Errorf("%s is among %s", unwanted, got)
		}
	}

	clean := s.fork(t)
	must(t, clean.Put(t.Context(), &changes))
	tree := shell("find . ! -name pipe -printf '%p %y %m %l\n' | sort; cat added sources.list apt.conf.d/*")
	clean.expect(tree, b.output(tree))

	// Files that a daemon makes, shortens and removes meanwhile are no failure.
	churn := python(`
import os
if os.fork() == 0:
    while True:
        os.makedirs("/tmp/churn/dir")
        for name in "abcdefgh":
            with open("/tmp/churn/dir/" + name, "w") as f:
                f.write("x" * 100000); f.flush(); f.truncate(1)
        for name in "abcdefgh":
            os.remove("/tmp/churn/dir/" + name)
        os.rmdir("/tmp/churn/dir")`)
	churn.KeepBackground = true
	b.expect(churn, "")
	for range 40 {
		must(t, b.Changes(t.Context(), []string{"/tmp"}, 1<<30, io.Discard))
	}
}

func (s *suite) hostileFiles(t *testing.T) {
	b := s.fork(t)
	b.expect(shell(`set -e; cd /tmp; echo mine >target; ln -s target was-link; mkdir -p was-dir/inner; touch was-file; ln -s loop loop
		mkfifo pipe; ln -s /dev/zero endless; truncate -s 1G sparse; ln -s /proc/1/fd agent`), "")
	must(t, b.Put(t.Context(), tarOf(t, file("tmp/was-link", "a"), file("tmp/was-dir", "b"), file("tmp/was-file/c", "c"), file("../../tmp/climbed", "d"))))
	b.expect(shell("cd /tmp; cat target was-link was-dir was-file/c climbed"), "mine\nabcd")

	if err := b.Put(t.Context(), tarOf(t, file("tmp/loop/x", ""))); !errors.Is(err, process.ErrRefused) {
		t.Errorf("a loop of links gave %v", err)
	}
	var got bytes.Buffer
	must(t, b.Get(t.Context(), []string{"/tmp/pipe", "/tmp/endless", "/tmp/loop/x"}, 1<<20, &got))
	equal(t, listing(t, &got), "tmp/endless->/dev/zero")
	if err := b.Changes(t.Context(), []string{"/tmp"}, 1<<20, io.Discard); !errors.Is(err, process.ErrTooLarge) {
		t.Errorf("a sparse gigabyte gave %v", err)
	}
	// No link leads to the folders that the agent holds open.
	for fd := 3; fd < 16; fd++ {
		dir := "/tmp/agent/" + strconv.Itoa(fd)
		if got := b.run(process.Command{Argv: []string{"ls"}, Dir: dir}); strings.Contains(got.stdout, "cgroup.procs") {
			t.Errorf("%s leads to the cgroups", dir)
		}
	}
}

// imageFolders does what an overlay can do only if its writable layer holds extended attributes.
func (s *suite) imageFolders(t *testing.T) {
	s.skipIfNoted(t, "a folder of its image")
	b := s.fork(t)
	b.expect(shell("rm -r /etc/dpkg && mkdir /etc/dpkg && ls -A /etc/dpkg"), "")
	b.expect(python(`import os; os.mkdir("/tmp/draft"); os.rename("/tmp/draft", "/tmp/final"); print("moved")`), "moved")
}
