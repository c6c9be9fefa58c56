"""Starts bare sandboxes: those that run one warm program, with no guest agent beside it.

The server is a fork of the warm interpreter, in a root that holds only what a sandbox
is made from. A knock on its door is a program's name, with descriptors: a channel, a
scratch mount, three streams, and the cgroups to join. It reports on the channel as
warm.py does, and closes it once every process of the sandbox is gone.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import errno
import mmap
import os
import select
import socket
import struct
import sys
from typing import Any, Callable, Dict, List, NoReturn, Tuple

CLONE_VM, CLONE_PIDFD = 0x100, 0x1000
NEWNS, NEWUTS, NEWIPC, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, MOVE = 1, 2, 4, 8, 0x20, 0x1000, 0x2000
INERT = NOSUID | NODEV | NOEXEC
SYS_PIDFD_SEND_SIGNAL, SYS_MOVE_MOUNT, SYS_CLOSE_RANGE = 424, 429, 436
AT_FDCWD, EMPTY_PATH, TRUNCATED = -100, 4, int(socket.MSG_CTRUNC)
SIOCSIFFLAGS, LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 0x49)
ALL_SIGNALS, NO_SIGNALS = b"\xff" * 128, bytes(128)
CHANNEL = 3
STACK, STACKS = 1024, 1024

LAYERS = b"lowerdir=/ready:/image,upperdir=/scratch/upper,workdir=/scratch/work,userxattr,volatile"
MOUNTS = [
    (b"overlay", b"/merged", b"overlay", NODEV, LAYERS),
    (b"/dev", b"/merged/dev", None, MOVE, None),
    (b"devpts", b"/merged/dev/pts", b"devpts", NOSUID | NOEXEC, b"newinstance,ptmxmode=0666,mode=0620"),
    (b"tmpfs", b"/merged/dev/shm", b"tmpfs", NOSUID | NODEV, b"mode=1777"),
    (b"proc", b"/merged/proc", b"proc", INERT, None),
    (b"/merged/proc/sys", b"/merged/proc/sys", None, BIND, None),
    (None, b"/merged/proc/sys", None, BIND | REMOUNT | RDONLY | INERT, None),
    (b"/sys", b"/merged/sys", None, MOVE, None),
]

libc = ctypes.CDLL(None, use_errno=True)
# Looked up here, or each fork would do it.
clone, ioctl, mount, pause, setns, unshare = libc.clone, libc.ioctl, libc.mount, libc.pause, libc.setns, libc.unshare
new_socket, sigprocmask, syscall = libc.socket, libc.sigprocmask, libc.syscall


def main(warm: Any, setting: Dict[str, Any], fork: Callable[[], int], fds: List[int]) -> int:
    """warm is the module of warm.py. fds are the door, the mount namespace to work in, and our pid namespace.

    Returns a status other than 0 if the server has died after it was used.
    """
    warm.check(setns(fds[1], NEWNS))
    # An init shares its maker's memory, so no signal may ever run a handler in it.
    sigprocmask(_signal.SIG_SETMASK, ALL_SIGNALS, None)
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if fork() == 0:
        ours.close()
        Server(warm, setting, fork, fds, theirs).serve()
    theirs.close()
    warm.close_all(fds)
    return make_inits(ours)


def make_inits(server: socket.socket) -> int:
    """Answers each byte with the pidfd of a new pid namespace's first process.

    That cannot be the program, as signals do not kill it. One with no memory of its own costs no copy.
    """
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # inits inherit this, and the kernel then reaps their orphans
    stacks, pidfd, made = mmap.mmap(-1, STACK * STACKS, mmap.MAP_PRIVATE), ctypes.c_int(), 0
    start = ctypes.c_char.from_buffer(stacks)
    with contextlib.suppress(OSError):
        while server.recv(1):
            made += 1
            top = ctypes.byref(start, STACK * (made % STACKS + 1))  # an init needs its stack only to reach pause
            if clone(pause, top, CLONE_VM | CLONE_PIDFD | NEWPID | _signal.SIGCHLD, None, ctypes.byref(pidfd)) < 0:
                server.send(b"!")
            else:
                server.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pidfd)])
                os.close(pidfd.value)
    return min(made, 1)


class Server:
    def __init__(
        self, warm: Any, setting: Dict[str, Any], fork: Callable[[], int], fds: List[int], inits: socket.socket
    ) -> None:
        self.warm, self.check, self.fork, self.inits = warm, warm.check, fork, inits
        self.door, self.own_pids = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fds[0]), fds[2]
        self.workdir = setting["dir"].encode()
        self.capabilities = warm.capability_sets(setting["capabilities"])
        self.asked = False
        # Sandboxes' channels and inits: by their programs' pids, and then by their inits until those are gone.
        self.running: Dict[int, Tuple[int, int]] = {}
        self.ending: Dict[int, int] = {}
        self.waiting = select.poll()

        self.check(unshare(NEWUTS))
        socket.sethostname("localhost")
        warm.bound_capabilities(setting["capabilities"])
        warm.set_environment(setting["env"])
        for program in warm.programs.values():
            getattr(program, "prepare", lambda: None)()
        self.endings = libc.signalfd(-1, struct.pack("Q120x", 1 << _signal.SIGCHLD - 1), os.O_CLOEXEC)
        self.check(min(self.endings, 0))

    def serve(self) -> NoReturn:
        self.door.send(os.fsencode(sys.executable))
        for fd in (self.door.fileno(), self.endings):
            self.waiting.register(fd, select.POLLIN)
        while True:
            for fd, _ in self.waiting.poll():
                if fd == self.endings:
                    os.read(fd, 4096)
                    self.reap()
                elif fd in self.ending:
                    self.waiting.unregister(fd)
                    self.warm.close_all([fd, self.ending.pop(fd)])
                else:
                    self.answer()

    def answer(self) -> None:
        name, extras, flags, _ = self.door.recvmsg(256, 256)
        if not name:
            os._exit(0)
        fds = memoryview(extras[0][2]).cast("i").tolist() if extras else []
        init = [] if flags & TRUNCATED else self.next_init()
        if init:
            self.start(name.decode(), fds, init[0])
            del fds[0]
        elif fds:
            self.warm.report(fds[0], b"failed %d\n" % errno.EAGAIN)
        self.warm.close_all(fds)

    def next_init(self) -> List[int]:
        """Returns one or none, and asks for another ahead."""
        for _ in range(1 if self.asked else 2):
            self.inits.send(b"?")
        self.asked = True
        init: List[int] = self.warm.receive_descriptors(self.inits, 1)[1]
        return init

    def start(self, name: str, fds: List[int], init: int) -> None:
        try:
            self.check(setns(init, NEWPID))
            pid = self.fork()
        except OSError as error:
            self.warm.report(fds[0], b"failed %d\n" % (error.errno or 0))
            self.end(fds[0], init)
        else:
            if pid == 0:
                self.run(name, fds)
            self.running[pid] = fds[0], init
        self.check(setns(self.own_pids, NEWPID))

    def reap(self) -> None:
        while self.running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            channel, init = self.running.pop(pid)
            # An init that is killed from outside gives up its namespaces before it takes their processes along.
            if status != _signal.SIGKILL or setns(init, NEWIPC) == 0:
                self.warm.report(channel, b"ended %d\n" % status)
            self.end(channel, init)

    def end(self, channel: int, init: int) -> None:
        syscall(SYS_PIDFD_SEND_SIGNAL, init, _signal.SIGKILL, None, 0)
        self.ending[init] = channel
        self.waiting.register(init, select.POLLIN)

    def run(self, name: str, fds: List[int]) -> NoReturn:
        channel = fds[0]
        try:
            self.build(fds[1])
            for cgroup in fds[5:]:
                os.write(cgroup, b"0")
            self.check(self.warm.capset(self.warm.CAPABILITY_HEADER, self.capabilities))
            os.setsid()
            for target, fd in enumerate(fds[2:5]):
                os.dup2(fd, target)
            os.dup2(channel, CHANNEL, False)
            channel = CHANNEL
            self.check(syscall(SYS_CLOSE_RANGE, CHANNEL + 1, -1, 0))
        except OSError as error:
            self.warm.report(channel, b"failed %d\n" % (error.errno or 0))
            os._exit(126)
        sigprocmask(_signal.SIG_SETMASK, NO_SIGNALS, None)
        self.warm.run_program(name, [], channel, self.fork)
        os._exit(1)

    def build(self, scratch: int) -> None:
        check = self.check
        check(unshare(NEWNS | NEWNET | NEWIPC | NEWUTS))
        check(syscall(SYS_MOVE_MOUNT, scratch, b"", AT_FDCWD, b"/scratch", EMPTY_PATH))
        for arguments in MOUNTS:
            check(mount(*arguments))
        # Under chroot the kernel refuses new user namespaces. There is nothing outside it but the layers.
        os.chroot(b"/merged")
        os.chdir(self.workdir)
        check(ioctl(new_socket(2, 2, 0), SIOCSIFFLAGS, LOOPBACK_UP))  # any socket will do
