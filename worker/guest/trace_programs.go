package guest

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

const (
	// maxProgram is the largest executable that rules let run, since all else waits while it is hashed.
	maxProgram  = 1 << 30
	maxPrograms = 4096
)

// program is what is known of an executable.
type program struct {
	digest           string
	sniffed, ptraces bool
}

func (t *tracer) program(exe string) (*program, stamp) {
	var stat unix.Stat_t
	if unix.Stat(exe, &stat) != nil {
		return &program{}, stamp{}
	}
	if len(t.programs) >= maxPrograms {
		clear(t.programs)
	}
	key := stampOf(&stat)
	if t.programs[key] == nil {
		t.programs[key] = &program{}
	}
	return t.programs[key], key
}

// permits judges the file that the kernel has mapped, so no path can be swapped meanwhile.
func (t *tracer) permits(rules *process.Trace, exe string) bool {
	p, file := t.program(exe)
	// Only the image's files are sure to keep their content while they keep their times.
	if p.digest == "" || file.changed >= booted.UnixNano()-1e9 {
		f, err := os.Open(exe)
		if err != nil {
			return false
		}
		defer func() { _ = f.Close() }()
		hash := sha256.New()
		if n, err := io.Copy(hash, io.LimitReader(f, maxProgram+1)); err != nil || n > maxProgram {
			return false
		}
		p.digest = hex.EncodeToString(hash.Sum(nil))
	}
	return !slices.Contains(rules.Deny, p.digest) && (len(rules.Allow) == 0 || slices.Contains(rules.Allow, p.digest))
}

// usesPtrace reports whether an executable links to ptrace, or to a sanitizer that calls it.
func (t *tracer) usesPtrace(exe string) bool {
	p, _ := t.program(exe)
	if !p.sniffed {
		names := dynamicNames(exe)
		p.sniffed, p.ptraces = true, slices.ContainsFunc([]string{"\x00ptrace\x00", "libasan.so", "liblsan.so", "__lsan_"},
			func(name string) bool { return bytes.Contains(names, []byte(name)) })
	}
	return p.ptraces
}

// dynamicNames returns the .dynstr of a 64-bit ELF file. debug/elf is not meant for hostile ones.
func dynamicNames(exe string) []byte {
	const headerSize, stringTable, allocated, mostNames = 64, 3, 2, 4 << 20
	fd, err := unix.Open(exe, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	read := func(offset, size uint64) []byte {
		data := make([]byte, size)
		n, _ := unix.Pread(fd, data, int64(offset))
		return data[:max(n, 0)]
	}
	order, header := binary.LittleEndian, read(0, headerSize)
	if len(header) < headerSize || !bytes.HasPrefix(header, []byte("\x7fELF\x02")) {
		return nil
	}
	for section := range slices.Chunk(read(order.Uint64(header[40:]), 32*headerSize), headerSize) {
		if len(section) == headerSize && order.Uint32(section[4:]) == stringTable && order.Uint64(section[8:])&allocated != 0 {
			return read(order.Uint64(section[24:]), min(order.Uint64(section[32:]), mostNames))
		}
	}
	return nil
}

// ruledStarter returns a thread whose descendants cannot start a process that we do not trace.
func (a *agent) ruledStarter() (thread, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ruled != nil {
		return a.ruled, nil
	}
	const noCall, refused = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS), unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	var f filter
	f.load(archOffset)
	f.answerUnless(auditArch, noCall)
	f.load(callOffset)
	f.answerIf(unix.BPF_JGT, 0xffff, noCall)          // x32
	f.answerIf(unix.BPF_JEQ, unix.SYS_CLONE3, noCall) // its flags are out of a filter's sight
	f.within(unix.SYS_PTRACE, func(f *filter) {       // a parked command has no tracer, and must get no other
		f.load(argumentOffset(0))
		f.answerIf(unix.BPF_JEQ, unix.PTRACE_ATTACH, refused)
		f.answerIf(unix.BPF_JEQ, unix.PTRACE_SEIZE, refused)
		f.answer(unix.SECCOMP_RET_ALLOW)
	})
	f.answerUnless(unix.SYS_CLONE, unix.SECCOMP_RET_ALLOW)
	f.load(argumentOffset(0))
	f.answerIf(unix.BPF_JSET, unix.CLONE_UNTRACED, refused)
	f.answer(unix.SECCOMP_RET_ALLOW)
	starter, err := newThread(func() error {
		return errors.Join(f.install(0), holdContinue(), a.confine.joinThreadGroups(), boundCapabilities(a.capabilities()))
	})
	if err != nil {
		return nil, errors.Join(errUnfollowed, err)
	}
	a.ruled = starter
	return starter, nil
}
