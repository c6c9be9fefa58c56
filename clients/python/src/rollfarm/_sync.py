"""The blocking classes. Each method is its asynchronous twin, with the same signature, run in the background thread."""

import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from . import _background
from ._client import PATIENCE, AsyncClient
from ._sandbox import AsyncProcess, AsyncSandbox

if TYPE_CHECKING:
    from typing_extensions import Self

A = TypeVar("A")
T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")


class Twin(Generic[A]):
    def __init__(self, twin: A) -> None:
        self._twin = twin

    def __repr__(self) -> str:
        return repr(self._twin)


def _wrapping(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Twin[A], P], U]:
    def call(self: Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(_background.run(method(self._twin, *args, **kwargs)))

    functools.update_wrapper(call, method)
    return call


def _blocking(method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Twin[A], P], T]:
    return _wrapping(method, lambda value: value)


def _iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Twin[A], P], Generator[T, None, None]]:
    async def step(values: AsyncGenerator[T, None]) -> list[T]:
        async for value in values:
            return [value]
        return []

    # An iterator that is dropped early is closed by its loop.
    def call(self: Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        values = method(self._twin, *args, **kwargs)
        while value := _background.run(step(values)):
            yield from value

    functools.update_wrapper(call, method)
    return call


class Process(Twin[AsyncProcess]):
    """A command in the background. Each of its methods returns the output that no earlier call has."""

    @property
    def id(self) -> str:
        return self._twin.id

    poll = _blocking(AsyncProcess.poll)
    wait = _blocking(AsyncProcess.wait)
    kill = _blocking(AsyncProcess.kill)


def _sandboxes(twins: list[AsyncSandbox]) -> "list[Sandbox]":
    return [Sandbox(twin) for twin in twins]


class Sandbox(Twin[AsyncSandbox]):
    """A sandbox that stays alive until it is destroyed, or until nothing refers to this object."""

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        _background.run(self._twin.__aexit__())

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def raw(self) -> Mapping[str, Any]:
        return self._twin.raw

    @property
    def prompt(self) -> str:
        return self._twin.prompt

    @property
    def workdir(self) -> str:
        return self._twin.workdir

    @property
    def carries(self) -> Literal["memory", "files"]:
        return self._twin.carries

    exec = _blocking(AsyncSandbox.exec)
    stream = _iterating(AsyncSandbox.stream)
    start = _wrapping(AsyncSandbox.start, Process)
    read = _blocking(AsyncSandbox.read)
    write = _blocking(AsyncSandbox.write)
    listdir = _blocking(AsyncSandbox.listdir)
    upload = _blocking(AsyncSandbox.upload)
    download = _blocking(AsyncSandbox.download)
    snapshot = _blocking(AsyncSandbox.snapshot)
    restore = _blocking(AsyncSandbox.restore)
    fork = _wrapping(AsyncSandbox.fork, _sandboxes)
    score = _blocking(AsyncSandbox.score)
    destroy = _blocking(AsyncSandbox.destroy)


class Client(Twin[AsyncClient]):
    """A farm, for code that blocks. It takes the arguments of `AsyncClient`, and threads may share it."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        patience: float = PATIENCE,
    ) -> None:
        super().__init__(AsyncClient(url, token=token, ca=ca, patience=patience))

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    score = _blocking(AsyncClient.score)
    score_as_completed = _iterating(AsyncClient.score_as_completed)
    put_taskset = _blocking(AsyncClient.put_taskset)
    taskset = _blocking(AsyncClient.taskset)
    tasksets = _blocking(AsyncClient.tasksets)
    submit = _blocking(AsyncClient.submit)
    job = _blocking(AsyncClient.job)
    jobs = _iterating(AsyncClient.jobs)
    wait = _blocking(AsyncClient.wait)
    cancel = _blocking(AsyncClient.cancel)
    retry = _blocking(AsyncClient.retry)
    results = _iterating(AsyncClient.results)
    groups = _iterating(AsyncClient.groups)
    sandbox = _wrapping(AsyncClient.sandbox, Sandbox)
    dockerfile = _blocking(AsyncClient.dockerfile)
