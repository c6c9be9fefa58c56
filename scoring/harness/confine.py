"""Keeps the completion's process away from that of the tests."""

import os
import struct
import sys
from typing import Any

_NOBODY = 65534
_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_CLOSE_RANGE = 436  # on every architecture

_prctl: Any = None
_capset: Any = None
_syscall: Any = None
try:
    import ctypes

    _libc = ctypes.CDLL(None)
    _prctl, _capset, _syscall = _libc.prctl, _libc.capset, _libc.syscall
    _prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
except (ImportError, OSError, AttributeError):
    pass  # another uid is then the only wall, and drop_privileges insists on it


def hide() -> None:
    """Closes this process's memory and descriptors to others of its uid."""
    if _prctl and _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:
        raise OSError("cannot make the tests' process non-dumpable")


def drop_privileges() -> None:
    """Becomes nobody or, where there is no other uid, a user without capabilities."""
    if _prctl and _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0:
        raise OSError("cannot set no_new_privs")
    try:
        os.setgroups([])
        os.setresgid(_NOBODY, _NOBODY, _NOBODY)
        os.setresuid(_NOBODY, _NOBODY, _NOBODY)
    except OSError:
        if not _prctl:
            raise OSError("there is no second user, and this Python has no ctypes to drop capabilities with") from None
        for capability in range(64):
            _prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
        if _capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)) != 0:
            raise OSError("cannot drop capabilities") from None
    for home in {sys.prefix, sys.base_prefix}:
        if not os.access(home, os.X_OK):
            raise OSError(f"only root can reach {home}, so imports would fail; open it with chmod in `setup`")


def keep_descriptors(last: int) -> None:
    """Closes every descriptor above last."""
    if _syscall and _syscall(_CLOSE_RANGE, last + 1, -1, 0) == 0:
        return
    try:
        descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        descriptors = list(range(4096))
    for descriptor in descriptors:
        if descriptor > last:
            os.closerange(descriptor, descriptor + 1)
