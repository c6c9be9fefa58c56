package tasks

import (
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
)

// whiteoutPrefix marks a deletion in the archives that carry files in and out of a sandbox.
const whiteoutPrefix = ".wh."

var fileMode = matching(`(0o?)?[0-7]{3}`, "a file mode", "644 or 0755")

// guestPath reads a path in a sandbox: absolute, or relative to the workdir.
func guestPath(v value) string {
	name := argument(v)
	checkPath(v, name)
	return path.Clean(name)
}

func checkPath(v value, name string) {
	for part := range strings.SplitSeq(name, "/") {
		switch {
		case part == "..":
			v.fail(`%q climbs out of its folder with ".."; write a path below the workdir, or an absolute one`, name)
		case strings.HasPrefix(part, whiteoutPrefix):
			v.fail("%q has a name that begins with %q, which marks a deleted file; rename it", name, whiteoutPrefix)
		case len(part) > 255:
			v.fail("%.60q has a name longer than 255 bytes; shorten it", name)
		default:
			continue
		}
		return
	}
}

func visibleFiles(v value) []File {
	files := readFiles(v, true)
	checkTree(v.d, v.at, files)
	return files
}

// hiddenFiles are a scorer's. Their tree is checked once the layers are merged.
func hiddenFiles(v value) []File { return readFiles(v, false) }

// readFiles returns the files in order of path, so parents come first.
func readFiles(v value, visible bool) []File {
	named := map[string][]File{}
	for _, e := range v.entries() {
		name := guestPath(e.key)
		if _, repeated := named[name]; repeated {
			e.key.fail("another key also names %q; remove one of the two", name)
		}
		named[name] = nil
		for _, f := range fileSource(e.value, visible) {
			isRoot := f.Path == "."
			if !isRoot {
				checkPath(e.value, f.Path)
			}
			if isRoot && !f.Dir && (name == "." || strings.HasSuffix(e.name, "/")) {
				e.key.fail("this names a folder, but the value is one file; add the file's name")
			}
			if f.Path = path.Join(name, f.Path); f.Path != "." && f.Path != "/" {
				named[name] = append(named[name], f)
			}
		}
	}
	// A file named by itself replaces the one in a folder that is named too.
	var all []File
	for _, name := range slices.Sorted(maps.Keys(named)) {
		all = append(all, named[name]...)
	}
	return mergeFiles(nil, all)
}

// fileSource returns files with paths relative to the entry's own, which is ".".
func fileSource(v value, visible bool) []File {
	if !v.isMapping() {
		return []File{textFile(text(v))}
	}
	var from, content, mode string
	faults := v.d.faults
	set := v.object(keys{"from": into(&from, argument), "text": into(&content, text), "mode": into(&mode, fileMode)})
	_, hasText := set["text"]
	if v.d.faults > faults {
		return nil
	}
	if hasText == (from != "") {
		v.fail("a file needs exactly one of from and text; write {from: PATH} or {text: TEXT}")
		return nil
	}
	files := []File{textFile(content)}
	if from != "" {
		var err error
		if files, err = v.d.store.Files(from, visible); err != nil {
			set["from"].fail("%v", err)
			return nil
		}
	}
	if mode != "" {
		if len(files) != 1 || files[0].Path != "." || files[0].Dir {
			set["mode"].fail("a folder takes no mode; set its files' executable bits on disk")
			return nil
		}
		bits, _ := strconv.ParseUint(mode[len(mode)-3:], 8, 32) // fileMode has checked it
		files = []File{files[0]}
		files[0].Mode = uint32(bits)
	}
	return files
}

func textFile(content string) File {
	if strings.HasPrefix(content, "#!") {
		return File{Path: ".", Mode: 0o755, Text: content}
	}
	return File{Path: ".", Mode: 0o644, Text: content}
}

func mergeFiles(base, over []File) []File {
	byPath := map[string]File{}
	for _, f := range slices.Concat(base, over) {
		byPath[f.Path] = f
	}
	return slices.SortedFunc(maps.Values(byPath), func(a, b File) int { return strings.Compare(a.Path, b.Path) })
}

// checkTree refuses a path that leads through a file or a link.
func checkTree(d *decoder, at Position, files []File) {
	leaves := map[string]bool{}
	for _, f := range files {
		leaves[f.Path] = !f.Dir
	}
	for _, f := range files {
		for end := range min(len(f.Path), maxPath) { // the Checker refuses a longer one
			if parent := f.Path[:end]; f.Path[end] == '/' && leaves[parent] {
				d.fail(at, "%q lies inside %q, which is not a folder; rename one of them", f.Path, parent)
				return
			}
		}
	}
}
