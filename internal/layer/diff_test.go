package layer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

// texts is a sandbox that holds files, by absolute path.
type texts map[string]string

func (s texts) Get(ctx context.Context, paths []string, _ int64, w io.Writer) error {
	if text, ok := s[paths[0]]; ok {
		return Write(ctx, w, Site{}.Files(tasks.File{Path: paths[0], Text: text}))
	}
	return Write(ctx, w)
}

const editsF = "diff --git a/f b/f\n--- a/f\n+++ b/f\n"

var (
	patchable = texts{"/w/f": "1\n2\n3\n4\n5\n", "/w/a/f": "x", "/w/blank": "1\n\n\n2\n"}
	diffs     = map[string]string{
		editsF + "@@ -2,3 +2,3 @@\n 2\n-3\n+c\n 4\n":                 `/w/f 644 "1\n2\nc\n4\n5\n"`,
		editsF + "@@ -70,3 +70,3 @@\n 2\n-3\n+c\n 4":                 `/w/f 644 "1\n2\nc\n4\n5\n"`,
		editsF + "@@ -2,3 +2,3 @@\n other\n-3\n+c\n 4\n":             `/w/f 644 "1\n2\nc\n4\n5\n"`,
		editsF + "@@ -1,0 +2 @@\n+a\n@@ -5 +5,0 @@\n-5\n":            `/w/f 644 "1\na\n2\n3\n4\n"`,
		"--- a/f\n+++ b/f\n@@ -1 +1 @@\n-1\n+a\n":                    `/w/f 644 "a\n2\n3\n4\n5\n"`,
		"--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+n\n":                `/w/n 644 "n\n"`,
		"diff --git a/a/f b/a/f\nold mode 100644\nnew mode 100755\n": `/w/a/f 755 "x"`,
		"diff --git a/a/f b/g\nrename from a/f\nrename to g\n":       `/w/g 644 "x"-/w/a/f`,
		editsF + "@@ -2,3 +2,3 @@\n 2\n-9\n+c\n 4\n":                 "",
		"diff --git a/../x b/../x\nnew file mode 100644\n":           "",
		"diff --git a/.wh.f b/.wh.f\nnew file mode 100644\n":         "",
		"--- a/absent\n+++ b/absent\n@@ -1 +1 @@\n-1\n+a\n":          "",
		"Here is my fix.\n": "",
		"--- a/a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n\\ No newline at end of file\n": "-/w/a/f",

		"--- a/blank\n+++ b/blank\n@@ -1,3 +1,3 @@\n-1\n+a": `/w/blank 644 "a\n\n\n2\n"`,
		editsF + "@@ -1,9 +1,9 @@\n-1\n+a\n":                "",

		"--- a/a/f\n+++ b/a/f\n@@ -1,0 +2 @@\n+y\n":                    `/w/a/f 644 "x\ny\n"`,
		editsF + "@@ -3 +3 @@\n-3\n+c\n\\ No newline at end of file\n": `/w/f 644 "1\n2\nc\n4\n5\n"`,

		"diff --recursive -u old/f new/f\n--- old/f\t2024-01-01\n+++ new/f\t2024-01-02\n@@ -1 +0,0 @@\n-1\n" +
			"--- /dev/null\n+++ new/n\n@@ -0,0 +1 @@\n+n\n": `/w/f 644 "2\n3\n4\n5\n"/w/n 644 "n\n"`,

		editsF + "@@ -1 +0,0 @@\n-1\ndiff --git a/f b/g\ncopy from f\ncopy to g\n": `/w/f 644 "2\n3\n4\n5\n"/w/g 644 "1\n2\n3\n4\n5\n"`,

		"diff --git a/f b/f\ndeleted file mode 100644\nBinary files a/f and /dev/null differ\n": "-/w/f",
	}
)

func TestPatch(t *testing.T) {
	for diff, want := range diffs {
		written, removed, err := Site{Workdir: "/w"}.Patch(t.Context(), patchable, diff)
		got := ""
		for _, f := range written {
			got += fmt.Sprintf("%s %o %q", f.Path, f.Mode, f.Text)
		}
		for _, name := range removed {
			got += "-" + name
		}
		if got != want || errors.Is(err, ErrDiff) != (want == "") {
			t.Errorf("%q gives %s, %v; want %s", diff, got, err, want)
		}
		if IsDiff(diff) == strings.HasPrefix(diff, "Here") || IsDiff("git apply <<E\n"+diff) {
			t.Errorf("IsDiff is wrong about %q", diff)
		}
	}
}

func FuzzPatch(f *testing.F) {
	for diff := range diffs {
		f.Add(diff)
	}
	f.Fuzz(func(t *testing.T, diff string) {
		site := Site{Workdir: "/w"}
		written, names, err := site.Patch(t.Context(), patchable, diff)
		if err != nil && !errors.Is(err, ErrDiff) {
			t.Errorf("a diff caused an error that would be retried: %v", err)
		}
		if err := Write(t.Context(), io.Discard, Remove(names...), site.Files(written...)); err != nil {
			t.Errorf("the result cannot be laid: %v", err)
		}
		for _, file := range written {
			names = append(names, file.Path)
		}
		for _, name := range names {
			if !strings.HasPrefix(name, "/w/") {
				t.Errorf("it reaches %q", name)
			}
		}
	})
}
