package image

import (
	"cmp"
	"debug/elf"
	"encoding/binary"
	"maps"
	"path"
	"slices"
	"strings"
)

// libraryDirs lists where an image keeps shared libraries, as its loader would search them.
func libraryDirs(root *node) ([]string, error) {
	var dirs []string
	lists := []string{"/etc/ld.so.conf", "/etc/ld-musl-x86_64.path"}
	for _, name := range root.find("/etc/ld.so.conf.d").names() {
		lists = append(lists, "/etc/ld.so.conf.d/"+name)
	}
	for _, list := range lists {
		text, err := root.find(list).head(1 << 20)
		if err != nil {
			return nil, err
		}
		for _, line := range strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == ':' }) {
			dirs = append(dirs, strings.TrimSpace(line))
		}
	}
	dirs = append(dirs, "/usr/local/lib", "/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib")
	return slices.DeleteFunc(dirs, func(dir string) bool { return !path.IsAbs(dir) || !root.find(dir).isDir() }), nil
}

// libraryCache is what glibc's ldconfig would write for the libraries once they are under harnessDir.
func libraryCache(root *node, dirs []string) []byte {
	paths := map[string]string{}
	for _, dir := range dirs {
		for _, name := range root.find(dir).names() {
			if paths[name] != "" || !strings.Contains(name, ".so") {
				continue
			}
			if head, _ := root.find(dir + "/" + name).head(5); string(head) == elf.ELFMAG+"\x02" { // of 64 bits
				paths[name] = path.Join(harnessDir, dir, name)
			}
		}
	}
	const headerSize, entrySize, amd64Library = 48, 24, 0x303
	le := binary.LittleEndian
	var entries, texts []byte
	for _, name := range slices.SortedFunc(maps.Keys(paths), func(a, b string) int { return cmp.Or(compareLibraries(b, a), cmp.Compare(a, b)) }) {
		entries = le.AppendUint32(entries, amd64Library)
		for _, text := range []string{name, paths[name]} {
			entries = le.AppendUint32(entries, uint32(headerSize+entrySize*len(paths)+len(texts)))
			texts = append(texts, text+"\x00"...)
		}
		entries = append(entries, make([]byte, 12)...)
	}
	header := le.AppendUint32(le.AppendUint32([]byte("glibc-ld.so.cache1.1"), uint32(len(paths))), uint32(len(texts)))
	return slices.Concat(header, make([]byte, headerSize-len(header)), entries, texts)
}

// compareLibraries is the order that the loader's search relies on: numbers go by value, and after all else.
func compareLibraries(a, b string) int {
	for a != "" && b != "" {
		restA, restB := strings.TrimLeft(a, "0123456789"), strings.TrimLeft(b, "0123456789")
		var order int
		switch {
		case restA != a && restB != b:
			x, y := strings.TrimLeft(a[:len(a)-len(restA)], "0"), strings.TrimLeft(b[:len(b)-len(restB)], "0")
			order, a, b = cmp.Or(cmp.Compare(len(x), len(y)), cmp.Compare(x, y)), restA, restB
		case restA != a:
			order = 1
		case restB != b:
			order = -1
		default:
			order, a, b = cmp.Compare(a[0], b[0]), a[1:], b[1:]
		}
		if order != 0 {
			return order
		}
	}
	return cmp.Compare(len(a), len(b))
}
