package layer

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// pack makes a tar from "name=text", "name/", "name->target" and "name=>hard link's target".
func pack(t *testing.T, mode int64, entries ...string) []byte {
	t.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, entry := range entries {
		name, text, _ := strings.Cut(entry, "=")
		h := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: int64(len(text))}
		if from, to, ok := strings.Cut(entry, "->"); ok {
			h = &tar.Header{Typeflag: tar.TypeSymlink, Name: from, Linkname: to}
		} else if to, ok := strings.CutPrefix(text, ">"); ok {
			h = &tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: to}
		} else if strings.HasSuffix(name, "/") {
			h.Typeflag, h.Mode = tar.TypeDir, 0o755
		} else if strings.HasSuffix(name, "device") {
			h.Typeflag = tar.TypeChar
		}
		if err := w.WriteHeader(h); err != nil {
			t.Fatal(err)
		}
		if _, err := w.Write([]byte(text[:h.Size])); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

func spool(t *testing.T, data []byte, limit int64) (*Changes, error) {
	dir := t.TempDir()
	c, err := Spool(dir, []string{"/w"}, limit, func(w io.Writer) error { _, err := w.Write(data); return err })
	t.Cleanup(c.Close)
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("the spool has a name, so it could outlive the worker: %v", left)
	}
	return c, err
}

func expect(t *testing.T, c *Changes, want ...string) {
	t.Helper()
	data, err := Bytes(t.Context(), 1<<20, c.Part)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for r := tar.NewReader(bytes.NewReader(data)); ; {
		h, err := r.Next()
		if err != nil {
			break
		}
		text, _ := io.ReadAll(r)
		got = append(got, strings.TrimSpace(fmt.Sprintf("%s %c %o %s%s", h.Name, h.Typeflag, h.Mode, h.Linkname, text)))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestHostileTarIsTamed(t *testing.T) {
	c, err := spool(t, pack(t, 0o6755,
		"w/a=one", "w/b=>w/a", "w/stolen=>etc/shadow", "w/device", "etc/passwd=x", "w2/x=x", "w/../etc/x=x",
		"w/early/x=x", "w/early->/etc", "w/late->/etc", "w/late/x=x", "w/a/x=x",
		"w/.wh.gone", "w/.wh...", "w/.wh.", "w/.wh.d/x=x", "etc/.wh.passwd", ".wh..wh..opq", "w/new/", "w/new/.wh..wh..opq",
	), 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	expect(t, c, "w/a 0 755 one", "w/b 1 755 w/a", "w/early 2 0 /etc", "w/.wh.gone 0 0", "w/late 2 0 /etc", "w/.wh.new 0 0", "w/new/ 5 755")
	c.Drop("/w/a")
	if e, _ := c.Lookup("/w/b"); e.size != 3 {
		t.Errorf("a hard link lost its content with its first name: %+v", e)
	}
}

func TestOddNamesHideNothingFromASurvey(t *testing.T) {
	long := strings.Repeat("x", maxPath)
	data := pack(t, 0o755, ".wh.a=x", ".wh.d/a=x", long+"=x", "bin/a=>.wh.a", "bin/b=>.wh.d/a", "bin/c=>"+long,
		"root/.local/", "root/.local/hook=x", "root/.wh..local")
	c, err := Survey(t.TempDir(), 1<<20, 1<<20, func(w io.Writer) error { _, err := w.Write(data); return err })
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	for _, name := range []string{"/bin/a", "/bin/b", "/bin/c", "/root/.local/hook"} {
		if e, ok := c.Lookup(name); !ok || e.Kind != File {
			t.Errorf("%s goes unseen", name)
		}
	}
}

func TestBadTarsAreTheGuestsFault(t *testing.T) {
	data := pack(t, 0o644, "w/a="+strings.Repeat("x", 5000))
	if _, err := spool(t, data, 4000); !errors.Is(err, process.ErrTooLarge) {
		t.Errorf("past the limit: %v", err)
	}
	for _, bad := range [][]byte{data[:3000], bytes.Repeat([]byte("junk"), 500)} {
		if _, err := spool(t, bad, 1<<20); !errors.Is(err, process.ErrBroken) {
			t.Errorf("malformed: %v", err)
		}
	}
}

type emptySource struct{}

func (emptySource) Get(context.Context, []string, int64, io.Writer) error { return nil }

func TestSubtractLeavesOnlyTheAgentsWork(t *testing.T) {
	c, err := spool(t, pack(t, 0o644, "w/", "w/same=1", "w/edited=2", "w/chmod=1", "w/harness=h", "w/link/", "w/link/x=x", "w/new=n"), 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	task := []tasks.File{
		{Path: "same", Text: "1"}, {Path: "edited", Text: "1"}, {Path: "chmod", Text: "1", Mode: 0o755},
		{Path: "deleted"}, {Path: "dir/a"}, {Path: "link", Link: "/etc"}, {Path: "/outside"},
	}
	extra := []tasks.File{{Path: "harness", Text: "h"}}
	if err := c.Subtract(t.Context(), emptySource{}, Site{Workdir: "/w"}, []string{"/w"}, task, extra); err != nil {
		t.Fatal(err)
	}
	expect(t, c, "w/chmod 0 644 1", "w/.wh.deleted 0 0", "w/.wh.dir 0 0", "w/edited 0 644 2",
		"w/.wh.link 0 0", "w/link/ 5 755", "w/link/x 0 644 x", "w/new 0 644 n")
}
