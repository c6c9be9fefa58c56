package replay

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"path"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

// file is what a row tells of one path. Its zero value is a path that the row does not list.
type file struct {
	// kind holds all but the content, such as "file, mode 0644".
	kind    string
	content []byte
}

// compareFiles uses what both rows hold: a patch, artifacts, a trace.
// Without a difference, one file that cannot be compared leaves them all not compared.
func compareFiles(old, again *tasks.Result) (first *Difference, compared bool) {
	if len(old.Patch) > 0 && len(again.Patch) > 0 {
		a, errA := readPatch(old.Patch)
		b, errB := readPatch(again.Patch)
		if compared, first = true, firstOf(a, b, compareFile); errA != nil || errB != nil {
			first = &Difference{"patch", fmt.Sprint(cmp.Or[any](errA, "whole")), fmt.Sprint(cmp.Or[any](errB, "whole"))}
		}
	} else if len(old.Patch)+len(again.Patch) > 0 {
		kept := map[bool]string{true: "kept", false: "not kept"}
		compared, first = true, compareValue("patch", kept[len(old.Patch) > 0], kept[len(again.Patch) > 0])
	}
	if len(old.Artifacts)+len(again.Artifacts) > 0 {
		compared, first = true, cmp.Or(first, firstOf(artifactsOf(old), artifactsOf(again), compareFile))
	}
	if old.Trace != nil && again.Trace != nil {
		a, b := tracedFiles(old.Trace), tracedFiles(again.Trace)
		compared = compared || len(a)+len(b) > 0 || !old.Trace.Truncated && !again.Trace.Truncated
		first = cmp.Or(first, firstOf(a, b, func(name string, a, b tasks.TraceFile) *Difference {
			if a.Change == "" && old.Trace.Truncated || b.Change == "" && again.Trace.Truncated {
				compared = false
				return nil
			} else if a.Change != tasks.FileDeleted && (a.SHA256 == "" || b.SHA256 == "") {
				compared = false // only its size is known
			}
			return compareTraced(name, a, b)
		}))
	}
	return first, compared || first != nil
}

func compareFile(name string, a, b file) *Difference {
	where := "file " + name
	if d := compareValue(where, cmp.Or(a.kind, absent), cmp.Or(b.kind, absent)); d != nil || bytes.Equal(a.content, b.content) {
		return d
	}
	if utf8.Valid(a.content) && utf8.Valid(b.content) {
		return compareText(where, string(a.content), string(b.content))
	}
	describe := func(data []byte) string { return fmt.Sprintf("%d bytes, sha256 %x", len(data), sha256.Sum256(data)) }
	return compareValue(where, describe(a.content), describe(b.content))
}

// readPatch leaves out times and owners.
func readPatch(patch []byte) (map[string]file, error) {
	files := map[string]file{}
	left := int64(len(patch)) // which only sparse files could exceed
	for reader := tar.NewReader(bytes.NewReader(patch)); ; {
		h, err := reader.Next()
		if err == io.EOF {
			return files, nil
		} else if err != nil {
			return nil, err
		}
		if left -= h.Size; left < 0 {
			return nil, tar.ErrHeader
		}
		name, f := path.Clean("/"+h.Name), file{}
		gone, deleted := strings.CutPrefix(path.Base(name), ".wh.")
		switch {
		case deleted: // a folder that was made anew follows its own whiteout
			name, f.kind = path.Join(path.Dir(name), gone), "deleted"
		case h.Typeflag == tar.TypeDir:
			f.kind = fmt.Sprintf("folder, mode %04o", h.Mode)
		case h.Typeflag == tar.TypeSymlink:
			f.kind, f.content = "link", []byte(h.Linkname)
		case h.Typeflag == tar.TypeLink:
			f = files[path.Clean("/"+h.Linkname)]
		default:
			if f.content, err = io.ReadAll(reader); err != nil {
				return nil, err
			}
			f.kind, f.content = fmt.Sprintf("file, mode %04o", h.Mode), timeless(name, f.content)
		}
		files[name] = f
	}
}

func artifactsOf(row *tasks.Result) map[string]file {
	files := map[string]file{}
	for _, artifact := range row.Artifacts {
		files[artifact.Path] = file{"file", timeless(artifact.Path, artifact.Data)}
	}
	return files
}

func isBytecode(name string) bool {
	return strings.HasSuffix(name, ".pyc") && path.Base(path.Dir(name)) == "__pycache__"
}

// timeless blanks the one field in which Python's bytecode holds the time of its source (PEP 552).
func timeless(name string, content []byte) []byte {
	if isBytecode(name) && len(content) >= 16 && string(content[2:8]) == "\r\n\x00\x00\x00\x00" {
		content = bytes.Clone(content)
		clear(content[8:12])
	}
	return content
}

// mangled matches bytes that are not UTF-8, and what storing a trace makes of them.
var mangled = regexp.MustCompile(`\x{FFFD}+`)

func tracedFiles(trace *tasks.Trace) map[string]tasks.TraceFile {
	files := map[string]tasks.TraceFile{}
	for _, f := range trace.Files {
		files[mangled.ReplaceAllString(f.Path, "\uFFFD")] = f
	}
	return files
}

func compareTraced(name string, a, b tasks.TraceFile) *Difference {
	hashed := a.SHA256 != "" && b.SHA256 != "" && !isBytecode(name) // whose hash covers a time
	describe := func(f tasks.TraceFile) string {
		switch {
		case f.Change == "":
			return absent
		case f.Change == tasks.FileDeleted:
			return f.Change
		case hashed:
			return fmt.Sprintf("%s, %d bytes, sha256 %s", f.Change, f.Size, f.SHA256)
		}
		return fmt.Sprintf("%s, %d bytes", f.Change, f.Size)
	}
	d := compareValue("file "+name, describe(a), describe(b))
	if d != nil && a.Diff != "" && b.Diff != "" {
		return cmp.Or(compareText("diff of file "+name, a.Diff, b.Diff), d)
	}
	return d
}
