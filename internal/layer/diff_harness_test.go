package layer

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// harnessScript tries what SWE-bench's harness does, in its order, on the diff $1.
const harnessScript = `
for apply in "git apply" "git apply --3way" "git apply --reject" "patch --batch --forward --fuzz=5 -p1 -i"; do
	git reset -q --hard; git clean -qfd
	$apply "$1" && exit
done
git apply --check --reverse "$1"`

func numbered(word string, n int) (text string) {
	for i := 1; i <= n; i++ {
		text += fmt.Sprintln(word, i)
	}
	return text
}

var repository = map[string]string{
	"f": numbered("line", 30), "sub/g": numbered("\tg", 9), "crlf": "a\r\nb\r\nc\r\n", "open": "a\nb", "with space": "a\n",
	"blob.bin": "\x00\x01",
}

type harness struct{ dir string }

func newHarness(t *testing.T) harness {
	for _, program := range []string{"git", "patch"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed, so there is nothing to compare with", program)
		}
	}
	h := harness{t.TempDir()}
	for name, text := range repository {
		name = filepath.Join(h.dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	if output, err := h.run("git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm first"); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return h
}

func (h harness) run(script string, args ...string) ([]byte, error) {
	cmd := exec.Command("sh", append([]string{"-c", script, "sh"}, args...)...)
	cmd.Dir, cmd.Env = h.dir, append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1")
	return cmd.CombinedOutput()
}

// compare fails unless we leave the files that the harness does, or refuse as it does. It reports whether the diff applied.
func (h harness) compare(t *testing.T, diff string) bool {
	t.Helper()
	name := filepath.Join(h.dir, ".git/diff")
	if err := os.WriteFile(name, []byte(diff), 0o644); err != nil {
		t.Fatal(err)
	}
	log, refusal := h.run(harnessScript, name)
	theirs := map[string]string{}
	err := fs.WalkDir(os.DirFS(h.dir), ".", func(name string, d fs.DirEntry, err error) error {
		if name == ".git" {
			return fs.SkipDir
		} else if err != nil || d.IsDir() || strings.HasSuffix(name, ".orig") || strings.HasSuffix(name, ".rej") {
			return err
		}
		data, err := os.ReadFile(filepath.Join(h.dir, name))
		theirs[name] = string(data)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}

	source, ours := texts{}, maps.Clone(repository)
	for name, text := range repository {
		source["/w/"+name] = text
	}
	written, removed, err := Site{Workdir: "/w"}.Patch(t.Context(), source, diff)
	for _, name := range removed {
		delete(ours, name[len("/w/"):])
	}
	for _, f := range written {
		ours[f.Path[len("/w/"):]] = f.Text
	}
	if (refusal == nil) != (err == nil) {
		t.Errorf("the harness gives %v, and we give %v\n%s\n%s", refusal, err, diff, log)
	} else if err == nil && !maps.Equal(ours, theirs) {
		maps.DeleteFunc(ours, func(name, text string) bool { return repository[name] == text && theirs[name] == text })
		maps.DeleteFunc(theirs, func(name, _ string) bool { _, differs := ours[name]; return !differs && repository[name] != "" })
		t.Errorf("the harness leaves %q, and we leave %q\n%s\n%s", theirs, ours, diff, log)
	}
	return refusal == nil
}

func TestDiffsApplyAsInSWEBench(t *testing.T) {
	h := newHarness(t)
	const (
		hunk    = "@@ -2,7 +2,7 @@\n line 2\n line 3\n line 4\n-line 5\n+five\n line 6\n line 7\n line 8\n"
		later   = "@@ -20,3 +20,3 @@\n line 20\n-line 21\n+twenty-one\n line 22\n"
		fix     = editsF + hunk
		newStub = "diff --git a/p.png b/p.png\nnew file mode 100644\nindex 0000000..d0463d4\nBinary files /dev/null and b/p.png differ\n"
	)
	for name, diff := range map[string]string{
		"plain":                       fix,
		"a new binary stub":           newStub + fix,
		"a binary stub, last":         fix + newStub,
		"a changed binary stub":       "diff --git a/blob.bin b/blob.bin\nindex 1111111..2222222 100644\nBinary files a/blob.bin and b/blob.bin differ\n" + fix,
		"a stub for no file":          "diff --git a/no.bin b/no.bin\nindex 1111111..2222222 100644\nBinary files a/no.bin and b/no.bin differ\n" + fix,
		"a stub from diff -r":         "Binary files a/blob.bin and b/blob.bin differ\nOnly in b: x\n" + fix,
		"all context differs":         editsF + "@@ -2,7 +2,7 @@\n a\n b\n c\n-line 5\n+five\n d\n e\n f\n",
		"so does that of an addition": editsF + "@@ -2,4 +2,5 @@\n a\n b\n+new\n d\n e\n",
		"six lines of it differ":      editsF + "@@ -2,13 +2,13 @@\n" + numbered(" a", 6) + "-line 8\n+eight\n" + numbered(" b", 6),
		"a removed line differs":      editsF + strings.Replace(hunk, "-line 5", "-line  5", 1),
		"hunks out of order":          editsF + later + hunk,
		"a hunk twice":                fix + hunk,
		"the file twice":              fix + editsF + later,
		"already applied":             editsF + "@@ -4,3 +4,3 @@\n line 4\n-old\n+line 5\n line 6\n",
		"an addition already applied": editsF + "@@ -4,2 +4,3 @@\n line 4\n+line 5\n line 6\n",
		"half already applied":        editsF + "@@ -4,2 +4,3 @@\n line 4\n+line 5\n line 6\n" + later,
		"in a fence, with words":      "Here it is:\n```diff\n" + fix + "```\nDone.\n",
		"indented":                    "  " + strings.ReplaceAll(strings.TrimSuffix(fix, "\n"), "\n", "\n  ") + "\n",
		"Windows line ends":           strings.ReplaceAll(fix, "\n", "\r\n"),
		"a Windows file":              "--- a/crlf\n+++ b/crlf\n@@ -1,3 +1,3 @@\n a\r\n-b\r\n+B\r\n c\r\n",
		"a Windows file, without":     "--- a/crlf\n+++ b/crlf\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n",
		"context that lost its space": "--- a/sub/g\n+++ b/sub/g\n@@ -1,3 +1,3 @@\n\tg 1\n-\tg 2\n+two\n\tg 3\n",
		"counts too high":             editsF + strings.Replace(hunk, ",7", ",9", 2) + later,
		"counts too low":              editsF + strings.Replace(hunk, ",7", ",6", 2),
		"counts too low, then a hunk": editsF + strings.Replace(hunk, ",7", ",6", 2) + later,
		"a blank line between hunks":  fix + "\n" + later,
		"no counts":                   editsF + "@@ ... @@\n-line 5\n+five\n",
		"a hunk without changes":      fix + "@@ -20,2 +20,2 @@\n line 20\n line 21\n",
		"no +++ line":                 "diff --git a/f b/f\n--- a/f\n" + hunk,
		"no names but git's":          "diff --git a/f b/f\n" + hunk,
		"other folders":               "--- old/f\n+++ new/f\n" + hunk,
		"one folder":                  "--- repo/f\n+++ repo/f\n" + hunk,
		"dot folders":                 "--- ./sub/g\n+++ ./sub/g\n@@ -1,2 +1,2 @@\n-\tg 1\n+one\n \tg 2\n",
		"git's other prefixes":        "diff --git i/f w/f\n--- i/f\n+++ w/f\n" + hunk,
		"from a backup":               "--- a/f.orig\n+++ b/f\n" + hunk,
		"to a copy":                   "--- a/f\n+++ b/f_fixed\n" + hunk,
		"a new file, unmarked":        "--- a/n\n+++ b/n\n@@ -0,0 +1 @@\n+n\n",
		"a new file without its mode": "diff --git a/n b/n\n--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+n\n",
		"a deletion":                  "diff --git a/crlf b/crlf\ndeleted file mode 100644\n--- a/crlf\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-a\r\n-b\r\n-c\r\n",
		"a deletion of other text":    "diff --git a/f b/f\ndeleted file mode 100644\n--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-line 1\n",
		"an unmarked last line":       "--- a/open\n+++ b/open\n@@ -1,2 +1,2 @@\n-a\n+A\n b\n",
		"a space in the name":         "diff --git a/with space b/with space\n--- a/with space\t\n+++ b/with space\t\n@@ -1 +1 @@\n-a\n+b\n",
		"a mail":                      "From " + strings.Repeat("0", 40) + " Mon\nSubject: x\n\n---\n f | 2 +-\n\n" + fix + "-- \n2.39.5\n\n",
	} {
		t.Run(name, func(t *testing.T) { h.compare(t, diff) })
	}
}

// TestGarbledDiffsApplyAsInSWEBench gets context and line numbers wrong, as models do.
func TestGarbledDiffsApplyAsInSWEBench(t *testing.T) {
	h, random, applied := newHarness(t), rand.New(rand.NewPCG(1, 2)), 0
	lines := slices.Collect(strings.Lines(repository["f"]))
	const rounds = 60
	for range rounds {
		diff := editsF
		for _, at := range []int{5 + random.IntN(3), 20 + random.IntN(3)} {
			context, removed, added := 1+random.IntN(5), random.IntN(2), 1+random.IntN(2)
			body := ""
			for i, line := range lines[at-context : at+removed+context] {
				if i == context {
					body += numbered("+new", added)
				}
				if random.IntN(10) == 0 {
					line = "wrong\n"
				}
				if i >= context && i < context+removed {
					body += "-" + line
				} else {
					body += " " + line
				}
			}
			start := max(2, at-context+random.IntN(5)-1)
			diff += fmt.Sprintf("@@ -%d,%d +%d,%d @@\n%s", start, 2*context+removed, start, 2*context+added, body)
		}
		if h.compare(t, diff) {
			applied++
		}
	}
	if applied == 0 || applied == rounds {
		t.Errorf("the harness applied %d of %d, so one side was not compared", applied, rounds)
	}
}
