"""The tests' end of the channel, which trusts nothing that arrives."""

import codecs
import io
import os
import select
import sys
from typing import Any, Callable, Dict, Tuple

from . import solution
from .handles import Handle
from .peer import OPERATIONS, Peer, write_all

_KEPT_OUTPUT = 32 << 10
_TESTS_MODULES = ("__main__", "prelude")
# What a completion may do to any object of the tests'. More would let it walk
# from a callback to its globals, or from a generator to its frame.
_HARMLESS = ("next", "send", "iter", "bool", "len")

Finish = Callable[[str, str], Any]


class Transcript(io.TextIOBase):
    """Keeps the start of what both processes print, and lets the rest go by."""

    def __init__(self) -> None:
        self.text = ""

    def write(self, text: str) -> int:
        if len(self.text) < _KEPT_OUTPUT:
            self.text += text[: _KEPT_OUTPUT - len(self.text)]
        return len(text)


class Proxy(Peer):
    """Forks the completion's process, and stands in for it."""

    def __init__(self, finish: Finish, transcript: Transcript) -> None:
        super().__init__()
        self.finish, self.transcript = finish, transcript
        self.solution = solution.Solution()
        self.pid = self.outgoing = self.incoming = -1
        self.outputs: Dict[int, str] = {}
        self.decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self.poll = select.poll()
        self.buffer = bytearray()
        self.program: Tuple[str, str, int] = ("", "", 0)  # prelude, completion and seed
        # Until it has started, the completion can have no part in a failure.
        self.started = False

    def spawn(self, fork: Callable[[], int]) -> None:
        requests, replies, stdout, stderr = os.pipe(), os.pipe(), os.pipe(), os.pipe()
        self.pid = fork()
        if self.pid == 0:
            self.solution.run(requests[0], replies[1], stdout[1], stderr[1])
        for descriptor in (requests[0], replies[1], stdout[1], stderr[1]):
            os.close(descriptor)
        self.outgoing, self.incoming = requests[1], replies[0]
        self.outputs = {stdout[0]: "stdout", stderr[0]: "stderr"}
        for descriptor in (self.incoming, stdout[0], stderr[0]):
            self.poll.register(descriptor, select.POLLIN)

    def start(self) -> None:
        """Runs the completion's top level, when the tests first need it."""
        if self.started:
            return
        state, reason = self.receive()
        if state != "confined":
            self.finish("error", "cannot confine the completion: " + reason)
        self.started = True
        # What it prints while loading is no part of a test that captures output.
        streams = sys.stdout, sys.stderr
        sys.stdout = sys.stderr = self.transcript
        try:
            self.ask("load", *self.program, list(self.shared))
        except BaseException as error:
            self.finish("failed", f"the completion does not load: {type(error).__name__}: {error}")
        sys.stdout, sys.stderr = streams

    def lookup(self, name: str) -> Any:
        with self.lock:
            self.start()
        value = self.ask("lookup", name)
        if isinstance(value, Handle) and name[:1].isupper():
            value._rf_trusted_class = True
        return value

    def read(self, size: int) -> bytes:
        while len(self.buffer) < size:
            ready = [descriptor for descriptor, _ in self.poll.poll(200)]
            for descriptor in ready:
                if descriptor != self.incoming:
                    self._relay(descriptor)
            if self.incoming in ready:
                data = os.read(self.incoming, 1 << 16)
                if not data:
                    self._ended()
                self.buffer += data
            elif not ready and os.waitpid(self.pid, os.WNOHANG)[0]:
                self._ended()  # though a child of its own holds the channel open
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def _relay(self, descriptor: int) -> None:
        data = os.read(descriptor, 1 << 16)
        if data:
            name = self.outputs[descriptor]
            getattr(sys, name).write(self.decoders[name].decode(data))
        else:
            self.poll.unregister(descriptor)

    def _ended(self) -> None:
        if not self.started:
            self.finish("error", "the completion's process died before it was given any code")
        self.finish("failed", "the completion ended before the tests did")

    def write(self, data: bytes) -> None:
        write_all(self.outgoing, data)

    def abandon(self, reason: str) -> Any:
        # At once, and not by an exception, which the tests might swallow.
        self.finish("failed", "the completion broke off its exchange with the tests: " + reason)

    def screen(self, error: BaseException, operation: str, args: Tuple[Any, ...]) -> BaseException:
        if not isinstance(error, Exception) and operation != "load":
            self.finish("failed", "the completion raised " + type(error).__name__)
        action = args[0]._rf_attribute if operation == "call" else operation
        if isinstance(error, (StopIteration, StopAsyncIteration)) and action not in ("next", "send"):
            # It would quietly end the tests' own loop, as in all(map(candidate, cases)).
            return RuntimeError("the completion raised StopIteration")
        return error

    def perform(self, operation: str, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        target = args[0]
        if id(target) not in self.numbers:
            raise TypeError("the tests did not hand over that object")
        if operation in ("call", "construct"):
            return target(*args[1:], **kwargs)
        own = type(target).__module__ in _TESTS_MODULES or isinstance(target, io.IOBase)
        if operation in ("getattr", "setattr") and (not own or type(args[1]) is not str or args[1].startswith("_")):
            raise AttributeError(args[1])
        if operation == "setattr" and callable(getattr(type(target), args[1], None)):
            raise AttributeError(args[1])
        if operation not in OPERATIONS or not (own or operation in _HARMLESS):
            raise TypeError(f"{operation} cannot be used on the tests' {type(target).__name__}")
        return OPERATIONS[operation](*args)
