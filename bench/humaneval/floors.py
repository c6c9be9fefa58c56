"""The least that a fork for each sample can cost: no limits, no queue, no output, no hidden tests.

    floors.py PROGRAMS WORKERS [ROOT [apart]]

PROGRAMS has one JSON string a line. With ROOT, each fork gets six new namespaces, an overlay on
ROOT and its own /proc. With "apart" it also forks again, as a grader that hides its tests must,
though nothing crosses between the two. Prints a JSON list that says which programs ran to their end.
"""

import ctypes
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

# What HumanEval's programs import.
WARM = ["collections", "copy", "hashlib", "math", "random", "re", "string", "typing"]

NEW_PID = 0x20000000
NEW_USER = 0x10000000
# Mount, UTS, IPC and network.
NEW_OTHERS = 0x00020000 | 0x04000000 | 0x08000000 | 0x40000000
MS_REC_PRIVATE = 0x4000 | 0x40000

libc = ctypes.CDLL(None, use_errno=True)


def check(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    name = kind.encode()
    check(libc.mount(name, target.encode(), name, ctypes.c_ulong(flags), options.encode()))


def isolate(root: str, scratch: str) -> None:
    check(libc.unshare(NEW_OTHERS))
    mount("none", "/", MS_REC_PRIVATE)
    mount("tmpfs", scratch)
    os.chdir(scratch)
    for folder in ("upper", "work", "merged"):
        os.mkdir(folder)
    mount("overlay", "merged", options=f"lowerdir={root},upperdir=upper,workdir=work")
    mount("proc", "merged/proc")
    check(libc.unshare(NEW_USER))
    os.chroot("merged")
    os.chdir("/")


def run(program: str, root: str | None, scratch: str, apart: bool) -> int:
    try:
        if root:
            isolate(root, scratch)
        if apart and os.fork() != 0:
            return os.wait()[1] and 1
        exec(program, {})  # noqa: S102
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        return 1
    return 0


def main() -> None:
    path, workers = Path(sys.argv[1]), int(sys.argv[2])
    root = sys.argv[3] if len(sys.argv) > 3 else None
    programs: list[str] = [json.loads(line) for line in path.read_text().splitlines()]
    scratch = str(path.parent)
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    for module in WARM:
        importlib.import_module(module)
    gc.freeze()

    passed = [False] * len(programs)
    running: dict[int, int] = {}

    def reap() -> None:
        pid, status = os.wait()
        passed[running.pop(pid)] = status == 0

    for index, program in enumerate(programs):
        if len(running) == workers:
            reap()
        if root:  # a PID namespace is for children, so asking here saves a second fork
            check(libc.unshare(NEW_PID))
        if (pid := os.fork()) == 0:
            os._exit(run(program, root, scratch, len(sys.argv) > 4))
        if root:
            check(libc.setns(own_pids, NEW_PID))
        running[pid] = index
    while running:
        reap()
    print(json.dumps(passed))


if __name__ == "__main__":
    main()
