package kernel

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Initramfs returns an archive of programs at the root, and of the named
// modules with those that they need. The modules are in /modules, named in the
// order to load them. One that has no file is taken to be built in.
func (k *Kernel) Initramfs(programs map[string][]byte, modules []string) ([]byte, error) {
	var archive cpio
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		archive.add(name, 0o100755, programs[name])
	}
	archive.add("modules", 0o040755, nil)
	files := map[string]string{}
	if k.modules != "" {
		err := filepath.WalkDir(k.modules+"/", func(path string, _ fs.DirEntry, err error) error {
			files[moduleName(path)] = path
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("find the kernel's modules: %w; name their folder with --kernel-modules", err)
		}
	}
	var add func(names []string) error
	add = func(names []string) error {
		for _, name := range names {
			name = strings.ReplaceAll(name, "-", "_")
			path := files[name]
			if name == "" || path == "" {
				continue
			}
			delete(files, name)
			module, needs, err := readModule(path)
			if err != nil {
				return fmt.Errorf("read the kernel module %s: %w", path, err)
			}
			if err := add(needs); err != nil {
				return err
			}
			archive.add(fmt.Sprintf("modules/%03d-%s.ko", archive.entries, name), 0o100644, module)
		}
		return nil
	}
	err := add(modules)
	archive.add("TRAILER!!!", 0, nil)
	return archive.Bytes(), err
}

// moduleName is empty for a file that is not a module.
func moduleName(path string) string {
	name, packing, ok := strings.Cut(filepath.Base(path), ".ko")
	if !ok || !slices.Contains([]string{"", ".gz", ".xz", ".zst"}, packing) {
		return ""
	}
	return strings.ReplaceAll(name, "-", "_")
}

func readModule(path string) (module []byte, needs []string, err error) {
	packed, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	unpacked, err := decompress(packed)
	if err == nil {
		module, err = io.ReadAll(unpacked)
	}
	if err != nil {
		return nil, nil, err
	}
	object, err := elf.NewFile(bytes.NewReader(module))
	if err != nil {
		return nil, nil, err
	}
	var info []byte
	if section := object.Section(".modinfo"); section != nil {
		info, err = section.Data()
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok {
			needs = strings.Split(list, ",")
		}
	}
	return module, needs, err
}

// cpio writes the "newc" format, with every entry owned by root.
type cpio struct {
	bytes.Buffer
	entries int
}

func (c *cpio) add(name string, mode int, data []byte) {
	c.entries++
	c.WriteString("070701")
	for _, field := range []int{c.entries, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(&c.Buffer, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}
