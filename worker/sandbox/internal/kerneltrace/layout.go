package kerneltrace

import (
	"fmt"
	"strings"

	"github.com/cilium/ebpf/btf"
)

// Offsets say where the running kernel keeps the fields that the programs read.
type Offsets map[string]int32

// layout finds the offsets that are not known yet. It remembers a failure.
type layout struct {
	known  Offsets
	kernel *btf.Spec
	err    error
}

// offset takes a struct's name and the way to a field that lies within it, as in "file.f_path.dentry".
func (l *layout) offset(path string) int32 {
	if offset, ok := l.known[path]; ok || l.err != nil {
		return offset
	}
	if l.kernel == nil {
		var err error
		if l.kernel, err = btf.LoadKernelSpec(); err != nil {
			l.err = fmt.Errorf("it takes a kernel with CONFIG_DEBUG_INFO_BTF: %w", err)
			return 0
		}
	}
	names := strings.Split(path, ".")
	var outer *btf.Struct
	if err := l.kernel.TypeByName(names[0], &outer); err != nil {
		l.err = fmt.Errorf("the kernel's struct %s: %w", names[0], err)
		return 0
	}
	within, total := btf.Type(outer), btf.Bits(0)
	for _, name := range names[1:] {
		member, ok := findMember(within, name)
		if !ok {
			l.err = fmt.Errorf("the kernel has no field %s", path)
			return 0
		}
		within, total = member.Type, total+member.Offset
	}
	l.known[path] = int32(total.Bytes())
	return l.known[path]
}

// findMember also looks into the structs and unions that have no name.
func findMember(within btf.Type, name string) (btf.Member, bool) {
	var members []btf.Member
	switch t := btf.UnderlyingType(within).(type) {
	case *btf.Struct:
		members = t.Members
	case *btf.Union:
		members = t.Members
	}
	for _, member := range members {
		if member.Name == name {
			return member, true
		} else if member.Name != "" {
			continue
		}
		if inner, ok := findMember(member.Type, name); ok {
			inner.Offset += member.Offset
			return inner, true
		}
	}
	return btf.Member{}, false
}
