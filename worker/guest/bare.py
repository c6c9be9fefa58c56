"""Starts bare sandboxes: those that run one warm program, with no guest agent beside it.

This is a fork of the warm interpreter, in a root that holds only what a sandbox is
made from. A knock on its door is a program's name, with descriptors: a channel, a
scratch mount, three streams, and the cgroups to join. It reports on the channel as
warm.py does, and closes it once every process of the sandbox is gone.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import select
import socket
import struct
import sys
from typing import Any, Callable, Dict, List, NoReturn, Tuple

CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_PIDFD = 0x100, 0x200, 0x400, 0x1000
NEWNS, NEWUTS, NEWIPC, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, MOVE = 1, 2, 4, 8, 0x20, 0x1000, 0x2000
INERT = NOSUID | NODEV | NOEXEC
SYS_MOVE_MOUNT, SYS_CLOSE_RANGE, AT_FDCWD, EMPTY_PATH = 429, 436, -100, 4
SIOCSIFFLAGS, LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 0x49)
ALL_SIGNALS, NO_SIGNALS = b"\xff" * 128, bytes(128)
CHANNEL = 3
STACK = 4096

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


class Server:
    def __init__(self, warm: Any, setting: Dict[str, Any], fork: Callable[[], int], fds: List[int]) -> None:
        """warm is the module of warm.py. fds are the door, the mount namespace to work in, and our pid namespace."""
        self.warm, self.check, self.fork = warm, warm.check, fork
        self.door, self.own_pids = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fds[0]), fds[2]
        self.workdir = setting["dir"].encode()
        self.capabilities = warm.capability_sets(setting["capabilities"])
        # By the program's pid: its channel, and its init's pid and pidfd. By an init's: the channel and its stack.
        self.programs: Dict[int, Tuple[int, int, int]] = {}
        self.inits: Dict[int, Tuple[int, Any]] = {}

        self.check(setns(fds[1], NEWNS))
        self.check(unshare(NEWUTS))
        socket.sethostname("localhost")
        warm.bound_capabilities(setting["capabilities"])
        warm.set_environment(setting["env"])
        warm.seed_generators(0)
        for program in warm.programs.values():
            getattr(program, "prepare", lambda: None)()
        # An init shares our memory, so no signal may ever run a handler in it.
        sigprocmask(_signal.SIG_SETMASK, ALL_SIGNALS, None)
        self.endings = libc.signalfd(-1, struct.pack("Q120x", 1 << _signal.SIGCHLD - 1), os.O_CLOEXEC)
        self.check(min(self.endings, 0))

    def serve(self) -> NoReturn:
        self.door.send(os.fsencode(sys.executable))
        waiting = select.poll()
        for fd in (self.door.fileno(), self.endings):
            waiting.register(fd, select.POLLIN)
        while True:
            for fd, _ in waiting.poll():
                if fd == self.endings:
                    os.read(fd, 4096)
                    self.reap()
                    continue
                name, extras, _, _ = self.door.recvmsg(256, 256)
                if not name:
                    os._exit(0)
                if extras:
                    fds = memoryview(extras[0][2]).cast("i").tolist()
                    self.start(name.decode(), fds)
                    self.warm.close_all(fds[1:])

    def start(self, name: str, fds: List[int]) -> None:
        # The program cannot be PID 1, which signals do not kill. One that has no memory of its own costs no copy.
        stack, pidfd = (ctypes.c_char * STACK)(), ctypes.c_int()
        flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_PIDFD | NEWPID | _signal.SIGCHLD
        init = clone(pause, ctypes.byref(stack, STACK), flags, None, ctypes.byref(pidfd))
        if init < 0:
            self.warm.report(fds[0], b"failed %d\n" % ctypes.get_errno())
            return os.close(fds[0])
        self.inits[init] = fds[0], stack
        try:
            self.check(setns(pidfd, NEWPID))
            pid = self.fork()
        except OSError as error:
            self.warm.report(fds[0], b"failed %d\n" % (error.errno or 0))
            os.kill(init, _signal.SIGKILL)
            os.close(pidfd.value)
        else:
            if pid == 0:
                self.run(name, fds)
            self.programs[pid] = fds[0], init, pidfd.value
        self.check(setns(self.own_pids, NEWPID))

    def reap(self) -> None:
        while self.inits:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid in self.programs:  # its init cannot end before this
                channel, init, pidfd = self.programs.pop(pid)
                if status != _signal.SIGKILL or self.lives(pidfd):  # or else it was killed from outside
                    self.warm.report(channel, b"ended %d\n" % status)
                os.kill(init, _signal.SIGKILL)
                os.close(pidfd)
            else:
                os.close(self.inits.pop(pid)[0])

    def lives(self, pidfd: int) -> bool:
        """An init gives up its namespaces before it takes their processes along. Joining our own changes nothing."""
        return bool(setns(pidfd, NEWUTS) == 0)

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
