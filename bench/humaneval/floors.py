"""The least that a fork for each sample can cost: no limits, no queue, no output, no trace.

    floors.py PROGRAMS WORKERS [ROOT [apart | GRADER]]

PROGRAMS has one JSON string a line. With ROOT, each fork gets six new namespaces, an overlay on
ROOT and its own /proc. With "apart" it also forks again, as a grader that hides its tests must,
though nothing crosses between the two. With GRADER, the file of the `function` scorer's source,
each string is an order for that instead, and there is no user namespace, as in a bare sandbox.
Prints a JSON list that says which programs passed.
"""

import ctypes
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

# What HumanEval's programs import.
WARM = ["collections", "copy", "hashlib", "math", "random", "re", "string", "typing"]

NEW_PID = 0x20000000
NEW_USER = 0x10000000
# Mount, UTS, IPC and network.
NEW_OTHERS = 0x00020000 | 0x04000000 | 0x08000000 | 0x40000000
MS_BIND = 0x1000
MS_REC_PRIVATE = 0x4000 | 0x40000

libc = ctypes.CDLL(None, use_errno=True)
# It skips Python's after-fork hooks, as a sandbox does.
quick_fork = ctypes.PyDLL(None).fork


def check(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    name = kind.encode()
    check(libc.mount(name, target.encode(), name, ctypes.c_ulong(flags), options.encode()))


def isolate(root: str, scratch: str, for_grader: bool = False) -> None:
    check(libc.unshare(NEW_OTHERS))
    mount("none", "/", MS_REC_PRIVATE)
    mount("tmpfs", scratch)
    os.chdir(scratch)
    for folder in ("upper", "work", "merged"):
        os.mkdir(folder)
    mount("overlay", "merged", options=f"lowerdir={root},upperdir=upper,workdir=work")
    mount("proc", "merged/proc")
    if for_grader:
        check(libc.mount(b"/dev", b"merged/dev", None, ctypes.c_ulong(MS_BIND), None))
    else:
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


def load_grader(path: str) -> Any:
    names: dict[str, Any] = {}
    exec(Path(path).read_text(), names)  # noqa: S102
    names["prepare"]()
    sys.prefix = sys.base_prefix = "/"  # it wants to reach these, and ours may not be in the root
    return names["main"]


def grade(grader: Any, order: str, root: str, scratch: str) -> NoReturn:
    try:
        isolate(root, scratch, for_grader=True)
        for stream in (0, 1):
            os.dup2(os.memfd_create("stream"), stream)
        os.pwrite(0, order.encode(), 0)
        grader(os._exit, quick_fork)
    finally:
        os._exit(1)


def main() -> None:
    path, workers = Path(sys.argv[1]), int(sys.argv[2])
    root = sys.argv[3] if len(sys.argv) > 3 else None
    programs: list[str] = [json.loads(line) for line in path.read_text().splitlines()]
    scratch = str(path.parent)
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    for module in WARM:
        importlib.import_module(module)
    grader = load_grader(sys.argv[4]) if sys.argv[4:] not in ([], ["apart"]) else None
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
        if (pid := quick_fork() if grader else os.fork()) == 0:
            if grader and root:
                grade(grader, program, root, scratch)
            os._exit(run(program, root, scratch, len(sys.argv) > 4))
        if root:
            check(libc.setns(own_pids, NEW_PID))
        running[pid] = index
    while running:
        reap()
    print(json.dumps(passed))


if __name__ == "__main__":
    main()
