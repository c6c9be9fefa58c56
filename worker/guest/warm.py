"""The warm interpreter: imports once, then forks for each command.

It talks to the guest agent on descriptor 3. A request is a length, with
descriptors attached, and JSON. Reports are lines of a word and numbers.
It runs on the image's own Python, from 3.6.
"""

import sys

# A file in the workdir must not stand in for a module that is imported here.
_SCRIPT_PATH = sys.path[:1] if sys.path[:1] == [""] else []
del sys.path[: len(_SCRIPT_PATH)]

import _signal  # type: ignore[import-not-found]
import array
import atexit
import ctypes
import gc
import importlib
import json
import os
import random
import runpy
import select
import socket
import types
from typing import Any, Dict, List, NoReturn, Optional, Tuple

Request = Dict[str, Any]

PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
CAPABILITY_VERSION = 0x20080522
CLONE_NEWPID = 0x20000000

libc = ctypes.CDLL(None, use_errno=True)
prctl, setns, capset = libc.prctl, libc.setns, libc.capset
programs: Dict[str, types.ModuleType] = {}


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def receive(agent: socket.socket) -> Tuple[Request, List[int]]:
    header, extras, _, _ = agent.recvmsg(4, 256)
    if len(header) < 4:
        os._exit(0)
    fds = array.array("i")
    for _, _, data in extras:
        fds.frombytes(data)
    body, size = b"", int.from_bytes(header, "little")
    while len(body) < size:
        body += agent.recv(size - len(body)) or os._exit(0)
    return json.loads(body.decode()), list(fds)


def load(request: Request) -> None:
    for name, source in (request["programs"] or {}).items():
        module = types.ModuleType("rollfarm_" + name)
        sys.modules[module.__name__] = programs[name] = module
        exec(compile(source, "<" + name + ">", "exec"), module.__dict__)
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


def serve(agent: socket.socket) -> Tuple[Request, List[int]]:
    """Forks for each request. Returns only in the forks."""
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(wake_write)
    agent.sendall(b"serving %d\n" % os.getpid())
    while True:
        readable = select.select([agent.fileno(), wake_read], [], [])[0]
        if wake_read in readable:
            os.read(wake_read, 4096)
            report_endings(agent)
        if agent.fileno() not in readable:
            continue
        request, fds = receive(agent)
        if "enter" in request:
            if enter_sandbox(request, fds):
                _signal.set_wakeup_fd(-1)
                agent.close()
                os.close(wake_read)
                os.close(wake_write)
                return serve(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fds[0]))
        else:
            # The fork waits until the agent knows of it, in case its first act is to kill us.
            known, tell = os.pipe()
            pid = try_fork(agent)
            os.close(tell if pid == 0 else known)
            if pid == 0:
                _signal.set_wakeup_fd(-1)
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                agent.close()
                join_cgroups(fds[4:])
                os.read(known, 1)
                for fd in (known, wake_read, wake_write):
                    os.close(fd)
                return request, fds[:4]
            if pid is not None:
                agent.sendall(b"started %d\n" % pid)
            os.close(tell)
        for fd in fds:
            os.close(fd)


def try_fork(agent: socket.socket) -> Optional[int]:
    try:
        return os.fork()
    except OSError as error:
        agent.sendall(b"failed %d\n" % (error.errno or 0))
        return None


def report_endings(agent: socket.socket) -> None:
    while True:
        try:
            pid, status, used = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        micros = int((used.ru_utime + used.ru_stime) * 1e6)
        agent.sendall(b"ended %d %d %d %d\n" % (pid, status, micros, used.ru_maxrss))


def enter_sandbox(request: Request, fds: List[int]) -> bool:
    """Forks into the namespaces of the process fds[1]. True in the fork."""
    try:
        check(setns(fds[1], CLONE_NEWPID))
        if os.fork() != 0:
            return False
    except OSError:
        return False  # the sandbox is already gone
    try:
        if not os.read(fds[0], 1):  # sent once its root is in place
            os._exit(0)
        check(setns(fds[1], request["enter"]))
        os.close(fds[1])
        os.setsid()
        keep: int = request["capabilities"]
        for capability in range(64):
            if not keep >> capability & 1:
                prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)
        check(capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)(keep, keep)))
        check(prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))
    except BaseException:
        os._exit(1)
    return True


def join_cgroups(fds: List[int]) -> None:
    for fd in fds:
        os.write(fd, b"0")
        os.close(fd)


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
    for name in set(os.environ) - set(request["env"]) - {"LC_CTYPE"}:
        del os.environ[name]
    os.environ.update(request["env"])
    seed = request["seed"]
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def run_program(name: str, args: List[str], status_pipe: int) -> NoReturn:
    def leave(status: int) -> NoReturn:
        os.write(status_pipe, bytes([status]))
        while True:
            _signal.pause()  # until the agent or the sandbox's end kills us

    sys.argv = [name] + args
    programs[name].main(leave)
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

    def report(kind: Any, error: BaseException, trace: Optional[types.TracebackType]) -> None:
        while trace is not None and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.__excepthook__(kind, error.with_traceback(trace), trace)

    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = report


def main() -> None:
    agent = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, 3)
    os.set_inheritable(3, False)
    hide_own_frames()
    load(receive(agent)[0])
    check(prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))  # a command must not reach into later ones
    agent.sendall(b"!")
    request, streams = serve(agent)
    status_pipe = streams.pop()
    become(request, streams)
    if request["program"]:
        os.set_inheritable(status_pipe, False)
        run_program(request["program"], request["args"] or [], status_pipe)
    os.close(status_pipe)
    atexit.register(lambda module: None, sys.modules["__main__"])  # keeps our globals alive
    run_as_python(request["args"])


main()
