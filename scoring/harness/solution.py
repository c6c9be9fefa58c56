"""The completion's process. Nothing in it is trusted, and it never holds a secret."""

import collections.abc
import copy
import importlib
import os
import random
import sys
import types
from os import read
from typing import Any, Callable, Dict, List, Tuple

from . import confine
from .assemble import assemble
from .peer import OPERATIONS, Peer, write_all
from .values import state_of

_BASES: Tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque, str, bytes, int, float)
_INCOMING, _OUTGOING = 3, 4


def seed(value: int) -> None:
    random.seed(value)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(value % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(value % 2**63)


def _state(value: Any) -> Tuple[type, Any, Any]:
    """What equality goes by: the class, the attributes, and any builtin value that it extends."""
    base = next((base(value) for base in _BASES if isinstance(value, base)), None)
    if base is None and isinstance(value, (collections.abc.Mapping, collections.UserList)):
        base = dict(value) if isinstance(value, collections.abc.Mapping) else list(value)
    state = state_of(value)
    for field in getattr(value, "__dataclass_fields__", {}).values():
        if not field.compare:
            state.pop(field.name, None)
    opaque = base is None and not state and type(value).__module__ != "solution"
    return type(value), repr(value) if opaque else state, base


def _await(coroutine: Any) -> Any:
    asyncio = importlib.import_module("asyncio")
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop.run_until_complete(coroutine)


class Solution(Peer):
    """Loads the completion, and does to its objects whatever the tests ask."""

    def __init__(self) -> None:
        super().__init__()
        self.buffer = bytearray()
        self.streams = [os.fdopen(n, "w", encoding="utf-8", errors="backslashreplace", closefd=False) for n in (1, 2)]
        self.module = types.ModuleType("solution")
        self.operations: Dict[str, Callable[..., Any]] = dict(
            OPERATIONS,
            load=self.load,
            lookup=self.lookup,
            state=_state,
            isinstance=isinstance,
            issubclass=issubclass,
            copy=copy.copy,
            deepcopy=copy.deepcopy,
            enter=lambda value: value.__enter__(),
            exit=lambda value, error: bool(value.__exit__(error and type(error), error, None)),
        )
        self.operations["await"] = _await

    def load(self, prelude: str, completion: str, seed_value: int, shared: List[str]) -> None:
        sys.modules["solution"] = self.module
        seed(seed_value)
        names = vars(self.module)
        exec(assemble(prelude, completion), names)
        self.shared = {name: names[name] for name in shared if isinstance(names.get(name), type)}

    def lookup(self, name: str) -> Any:
        if name not in vars(self.module):
            raise NameError(f"name {name!r} is not defined")
        return vars(self.module)[name]

    def perform(self, operation: str, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        if operation not in ("call", "construct"):
            return self.operations[operation](*args)
        result = args[0](*args[1:], **kwargs)
        own = type(result).__module__ == "solution" and type(result).__name__ not in self.shared
        if operation == "construct" and own and not isinstance(result, (tuple, int, float, str)):
            self.number(result)  # as a plain value it would lose its methods
        return result

    def read(self, size: int) -> bytes:
        while len(self.buffer) < size:
            self.buffer += read(_INCOMING, 1 << 14) or os._exit(0)
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def write(self, data: bytes) -> None:
        for stream in self.streams:
            try:
                stream.flush()
            except (OSError, ValueError):
                pass  # the completion closed it
        write_all(_OUTGOING, data)

    def abandon(self, reason: str) -> Any:
        os.write(2, reason.encode("utf-8", "replace") + b"\n")
        os._exit(1)

    def run(self, incoming: int, outgoing: int, stdout: int, stderr: int) -> None:
        """Is the whole life of the freshly forked process. The descriptors come in rising order."""
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for descriptor, place in ((incoming, _INCOMING), (outgoing, _OUTGOING)):
                if descriptor != place:
                    os.dup2(descriptor, place, False)
            confine.keep_descriptors(_OUTGOING)
            sys.stdout, sys.stderr = self.streams
            os.environ["HOME"] = "/tmp"
            sys.path.append(os.getcwd())
            try:
                confine.drop_privileges()
            except OSError as error:
                self.send(["unconfined", str(error)])
                return
            self.send(["confined", ""])
            while True:
                self.serve(*self.receive()[1:])
        except BaseException as error:
            os.write(2, ascii(error).encode() + b"\n")
        finally:
            os._exit(1)
