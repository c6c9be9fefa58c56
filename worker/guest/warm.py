"""The warm interpreter: imports once, then forks for each command.

Descriptor 3 is its door. A knock is one byte, with a channel attached and, if
the command belongs in other namespaces, a pidfd. Only the fork reads the request
from the channel, so no command's secrets stay in this process for later forks.
A request is a length, with descriptors attached, and JSON. Reports are lines of
a word and numbers. It runs on the image's own Python, from 3.6.
"""

import sys

# A file in the workdir must not stand in for a module that is imported here.
_SCRIPT_PATH = sys.path[:1] if sys.path[:1] == [""] else []
del sys.path[: len(_SCRIPT_PATH)]

import _signal  # type: ignore[import-not-found]
import atexit
import binascii
import ctypes
import gc
import importlib
import json
import marshal
import os
import random
import runpy
import select
import socket
import struct
import types
from typing import Any, Callable, Dict, List, NoReturn, Optional, Tuple

Request = Dict[str, Any]

PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
CLONE_NEWPID = 0x20000000

libc = ctypes.CDLL(None, use_errno=True)
prctl, setns, capset = libc.prctl, libc.setns, libc.capset
libc_fork = ctypes.PyDLL(None, use_errno=True).fork
programs: Dict[str, types.ModuleType] = {}


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def receive_descriptors(sender: socket.socket, size: int) -> Tuple[bytes, List[int]]:
    data, extras, _, _ = sender.recvmsg(size, 256)
    if len(data) < size:
        os._exit(0)
    return data, [fd for _, _, rights in extras for fd in memoryview(rights).cast("i")]


def receive(sender: socket.socket) -> Tuple[Request, List[int]]:
    header, fds = receive_descriptors(sender, 4)
    body, size = b"", int.from_bytes(header, "little")
    while len(body) < size:
        body += sender.recv(size - len(body)) or os._exit(0)
    return json.loads(body.decode()), fds


def load_programs(request: Request) -> bytes:
    """Returns their bytecode if the request asks for it. Compiling takes a third of our start."""
    given = request.pop("bytecode")
    known = marshal.loads(binascii.a2b_base64(given)) if given else {}

    def compile_once(source: str, name: str, mode: str) -> Any:
        if name not in known:
            known[name] = compile(source, name, mode)
        return known[name]

    for name, source in (request.pop("programs") or {}).items():
        module = types.ModuleType("rollfarm_" + name)
        sys.modules[module.__name__] = programs[name] = module
        module.__dict__["compile"] = compile_once  # for the modules that it bundles
        exec(compile(source, "<" + name + ">", "exec"), module.__dict__)
        del module.__dict__["compile"]
    if request["bare"]:
        request["bare"]["code"] = compile_once(request["bare"].pop("source"), "<bare>", "exec")
    return marshal.dumps(known) if given == "" else b""


def preload(request: Request) -> None:
    sys.path[:0] = _SCRIPT_PATH
    for name in request["preload"] or []:
        importlib.import_module(name)
    if "numpy" in sys.modules:
        importlib.import_module("numpy.random")  # lazy since 2.0, and it must be here to be seeded
    del sys.path[: len(_SCRIPT_PATH)]
    sys.stdout.flush()
    sys.stderr.flush()
    gc.collect()
    if hasattr(gc, "freeze"):
        gc.freeze()  # or a fork's first collection would copy every page


def find_shared_state(own_fds: List[int]) -> str:
    """Names something that imports have left which forks would have in common and could change, if there is any."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        # Even one that is open for reading has an offset and locks. The listing's own is closed by now.
        link = f"/proc/self/fd/{fd}"
        if fd not in own_fds and os.path.lexists(link):
            return f"an open file, {os.readlink(link)!r}"
    with open("/proc/self/smaps", "rb") as mappings:
        for fields in map(bytes.split, mappings):
            if not fields[0].endswith(b":"):
                name = b" ".join(fields[5:])
            elif fields[0] == b"VmFlags:" and b"sh" in fields:  # absent if it can never be made writable
                return f"shared memory, {os.fsdecode(name)!r}"
    if len(sys._current_frames()) > 1:
        return "a running thread"  # which may make either at any time
    return ""


def quick_fork() -> int:
    """Skips Python's after-fork hooks, which touch more pages than many commands do."""
    pid: int = libc_fork()
    check(min(pid, 0))
    return pid


def serve(door: socket.socket, fork: Callable[[], int], bare: int) -> List[int]:
    """Forks for each knock. Returns, with the knock's descriptors, only in the forks."""
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(wake_write)
    channels: Dict[int, int] = {}
    while True:
        readable = select.select([door.fileno(), wake_read], [], [])[0]
        if wake_read in readable:
            os.read(wake_read, 4096)
            report_endings(channels, bare)
        if door.fileno() not in readable:
            continue
        fds = receive_descriptors(door, 1)[1]
        try:
            if len(fds) > 1:
                check(setns(fds[1], CLONE_NEWPID))
            pid = fork()
        except OSError as error:
            report(fds[0], b"failed %d\n" % (error.errno or 0))
        else:
            if pid == 0:
                _signal.set_wakeup_fd(-1)
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                close_all([door.detach(), wake_read, wake_write, *channels.values()])
                return fds
            channels[pid] = fds.pop(0)
        close_all(fds)


def report(channel: int, line: bytes) -> None:
    try:
        os.write(channel, line)
    except OSError:
        pass  # its sandbox is gone


def report_endings(channels: Dict[int, int], bare: int) -> None:
    while True:
        try:
            pid, status, used = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        if pid == bare and status != 0:
            os._exit(1)  # which ends the template, and the host starts a new one
        if pid in channels:
            micros = int((used.ru_utime + used.ru_stime) * 1e6)
            report(channels[pid], b"ended %d %d %d\n" % (status, micros, used.ru_maxrss))
            os.close(channels.pop(pid))


def close_all(fds: List[int]) -> None:
    for fd in fds:
        os.close(fd)


def bound_capabilities(capabilities: int) -> None:
    for capability in range(64):
        if not capabilities >> capability & 1 and prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) != 0:
            break  # past the kernel's last


def capability_sets(capabilities: int) -> bytes:
    return struct.pack("6I", capabilities, capabilities, 0, 0, 0, 0)


def enter_sandbox(pidfd: int, namespaces: int, capabilities: int) -> None:
    check(setns(pidfd, namespaces))
    bound_capabilities(capabilities)
    check(capset(CAPABILITY_HEADER, capability_sets(capabilities)))


def arrive(knock: List[int]) -> Request:
    """Takes a fresh fork to where its command is to run."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, knock[0])
    request, fds = receive(channel)
    channel.detach()
    for cgroup in fds[3:]:
        os.write(cgroup, b"0")
    if len(knock) > 1:
        enter_sandbox(knock[1], request["namespaces"], request["capabilities"])
    close_all(fds[3:] + knock[1:])
    become(request, fds[:3])
    return request


def become(request: Request, streams: List[int]) -> None:
    os.setsid()
    for target, fd in enumerate(streams):
        os.dup2(fd, target)
        os.close(fd)
    if request["uid"] or request["gid"]:
        os.setgroups(request["groups"] or [])
        os.setgid(request["gid"])
        os.setuid(request["uid"])
    prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    os.chdir(request["dir"])
    if request["env"] is not None:  # or else it is the one that we started with
        set_environment(request["env"])


def set_environment(env: Dict[str, str]) -> None:
    for name in set(os.environ) - set(env) - {"LC_CTYPE"}:
        del os.environ[name]
    os.environ.update(env)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def run_program(name: str, args: List[str], channel: int, fork: Callable[[], int]) -> NoReturn:
    def leave(status: int) -> NoReturn:
        report(channel, b"left %d\n" % status)
        while True:
            _signal.pause()  # until the agent or the sandbox's end kills us

    sys.argv = [name] + args
    programs[name].main(leave, fork)
    leave(0)


def run_as_python(args: List[str]) -> None:
    """Does what the python command does with args."""
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__["__builtins__"] = sys.modules["builtins"]
    if args[0] == "-c":
        sys.argv = ["-c"] + args[2:]
        sys.path[:0] = _SCRIPT_PATH
        exec(compile(args[1], "<string>", "exec", dont_inherit=True), main.__dict__)
    elif args[0] == "-m":
        sys.argv = ["-m"] + args[2:]
        sys.path[:0] = [os.getcwd() for _ in _SCRIPT_PATH]
        runpy._run_module_as_main(args[1])  # type: ignore[attr-defined]
    elif os.path.isfile(args[0]) and args[0].endswith(".py"):
        sys.argv = args
        sys.path[:0] = [os.path.dirname(os.path.realpath(args[0])) for _ in _SCRIPT_PATH]
        main.__file__ = os.path.abspath(args[0])
        with open(args[0], "rb") as script:
            code = compile(script.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, main.__dict__)
    else:
        os.execv(sys.executable, [sys.executable] + args)


def hide_own_frames() -> None:
    """Makes a traceback start in the command's code, as it would without us."""

    def show(kind: Any, error: BaseException, trace: Optional[types.TracebackType]) -> None:
        while trace is not None and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.__excepthook__(kind, error.with_traceback(trace), trace)

    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = show


def start_bare(setting: Dict[str, Any], fork: Callable[[], int], door: socket.socket, fds: List[int]) -> int:
    """Forks the process that runs bare.py. If that cannot serve, the host finds its door closed."""
    pid, status = fork(), 0
    if pid == 0:
        try:
            door.close()
            names: Dict[str, Any] = {}
            exec(setting["code"], names)
            status = names["main"](sys.modules["__main__"], setting, fork, fds)
        finally:
            os._exit(status)
    close_all(fds)
    return pid


def main() -> None:
    door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, 3)
    os.set_inheritable(3, False)
    hide_own_frames()
    setting, fds = receive(door)
    for fd in fds:
        os.set_inheritable(fd, False)
    bytecode = load_programs(setting)
    door.sendall(len(bytecode).to_bytes(4, "little") + bytecode)
    del bytecode
    preload(setting)
    shared = find_shared_state([0, 1, 2, door.fileno(), *fds]) if setting["template"] else ""
    if shared:
        door.sendall(b"?" + shared.encode())
        os._exit(0)
    check(prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))  # a command must not reach into later ones
    fork = os.fork if setting["preload"] else quick_fork  # only others' modules need the hooks
    bare = start_bare(setting["bare"], fork, door, fds) if setting["bare"] else 0
    door.sendall(b"!")
    knock = serve(door, fork, bare)
    channel = knock[0]
    try:
        request = arrive(knock)
    except OSError as error:
        report(channel, b"failed %d\n" % (error.errno or 0))
        os._exit(126)
    report(channel, b"started %d\n" % os.getpid())
    seed_generators(request["seed"])
    if request["traced"]:
        os.read(channel, 1)  # until the tracer has us
    if request["program"]:
        os.set_inheritable(channel, False)
        run_program(request["program"], request["args"] or [], channel, fork)
    os.close(channel)
    atexit.register(lambda module: None, sys.modules["__main__"])  # keeps our globals alive
    run_as_python(request["args"])


main()
