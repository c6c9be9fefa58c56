package namespace_test

import (
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// sharers are modules that each make something that outlasts a fork. In each, mark changes it and marked looks at it.
var sharers = map[string]string{
	"an anonymous map": "memory = mmap.mmap(-1, 4096)\n" + markMemory,
	"a memfd's map": `fd = os.memfd_create("m"); os.ftruncate(fd, 4096)
memory = byte_at(libc.mmap(0, 4096, 3, mmap.MAP_SHARED, fd, 0)); os.close(fd)` + markMemory,
	"a read-only map that can be made writable": `
address = libc.mmap(0, 4096, 1, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
def mark(): libc.mprotect(ctypes.c_void_p(address), 4096, 3); byte_at(address)[0] = 1
def marked(): return byte_at(address)[0]`,
	"a file's map": `file = open("/tmp/mapped", "w+b"); file.truncate(4096)
memory = mmap.mmap(file.fileno(), 0)` + markMemory,
	"System V memory": "memory = byte_at(libc.shmat(libc.shmget(0, 4096, 0o1600), 0, 0))" + markMemory,
	"POSIX memory": `from multiprocessing import shared_memory
segment = shared_memory.SharedMemory(create=True, size=4096); memory = segment.buf` + markMemory,
	"a semaphore": `import multiprocessing
semaphore = multiprocessing.Semaphore(0); mark, marked = semaphore.release, semaphore.get_value`,
	"a memfd": `fd = os.memfd_create("m")
def mark(): os.write(fd, b"x")
def marked(): return os.fstat(fd).st_size`,
	"a pipe":        "near, far = os.pipe()" + markStream,
	"a socket pair": "near, far = [end.detach() for end in socket.socketpair()]" + markStream,
	"an eventfd":    "near = far = os.eventfd(0)" + markStream,
	"a pipe that a thread makes later": `import threading
def make():
    global near, far
    forking.wait(); near, far = os.pipe()
forking, maker = threading.Event(), threading.Thread(target=make); maker.start()
os.register_at_fork(before=lambda: (forking.set(), maker.join()))` + markStream,
	"the offset of a file that is open for reading": `fd = os.open("/etc/passwd", os.O_RDONLY)
def mark(): os.read(fd, 1)
def marked(): return os.lseek(fd, 0, os.SEEK_CUR)`,
	"a log": `log = open("/tmp/log", "ab", buffering=0)
def mark(): log.write(b"x")
def marked(): return os.fstat(log.fileno()).st_size`,
}

const (
	sharerPrelude = `import ctypes, mmap, os, select, socket
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p
def byte_at(address): return (ctypes.c_ubyte * 1).from_address(address)
`
	markMemory = `
def mark(): memory[0] = 1
def marked(): return memory[0]`
	markStream = `
def mark(): os.write(far, b"12345678")
def marked(): return select.select([near], [], [], 0)[0]`
)

// preloader returns a maker of snapshots that have imported source as the module "preloaded".
func preloader(t *testing.T) func(t *testing.T, source string) sandbox.Snapshot {
	h := workertest.Host(t)
	runtime := workertest.Runtime(t, h, "namespace")
	root, err := (&image.Store{Host: h}).Open(t.Context(), workertest.FullImage())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = root.Close() })
	return func(t *testing.T, source string) sandbox.Snapshot {
		spec := worker.Spec(root, workertest.Environment())
		spec.Preload, spec.Env["SOURCE"] = []string{"preloaded"}, source
		// A warm program runs before the imports, so it can supply a module without a new image.
		spec.Programs = map[string]string{"supply": `import sys
with open("/tmp/preloaded.py", "w") as module: module.write('import os; exec(os.environ["SOURCE"])')
sys.path.append("/tmp")`}
		snapshot, err := runtime.Snapshot(t.Context(), spec)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = snapshot.Close() })
		return snapshot
	}
}

// printedBy runs code in a new fork, which lasts until the test ends.
func printedBy(t *testing.T, snapshot sandbox.Snapshot, code string) string {
	t.Helper()
	box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{Light: true, OnDemand: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = box.Destroy() })
	var printed strings.Builder
	python := &process.Python{Args: []string{"-c", code}}
	if _, err := box.Exec(t.Context(), process.Command{Python: python, Stdout: &printed, Stderr: &printed}); err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(printed.String())
}

// Invariant 5.
func TestSandboxesShareNothingThatAPreloadedModuleMade(t *testing.T) {
	preloading := preloader(t)
	const look = `import sys; m = sys.modules["preloaded"]
print(bool(m.marked()), end=" "); m.mark(); print(bool(m.marked()))`
	for name, source := range sharers {
		t.Run(name, func(t *testing.T) {
			snapshot := preloading(t, sharerPrelude+source)
			for _, which := range []string{"first", "second"} {
				if got := printedBy(t, snapshot, look); got != "False True" {
					t.Errorf("before and after its own mark, the %s sandbox saw: %s", which, got)
				}
			}
		})
	}
}

func TestCommonModulesAreImportedOnceForAllSandboxes(t *testing.T) {
	preloading := preloader(t)
	snapshot := preloading(t, `import asyncio, concurrent.futures, ctypes, locale, logging, multiprocessing, numpy, ssl
locale.setlocale(locale.LC_ALL, "C.UTF-8"); multiprocessing.Lock(); drawn = os.urandom(8).hex()`)
	const show = `import sys; print(sys.modules["preloaded"].drawn)`
	if first, second := printedBy(t, snapshot, show), printedBy(t, snapshot, show); first != second || len(first) != 16 {
		t.Errorf("two sandboxes found %q and %q", first, second)
	}
}
