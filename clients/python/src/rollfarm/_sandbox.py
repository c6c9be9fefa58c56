"""Live sandboxes."""

import asyncio
import base64
import os
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _archives, _background
from ._errors import FarmError, FarmUnavailable, as_os_error, from_problem
from ._http import Connection, Interrupted, Retries, decode, encode, log
from ._records import Outcome, Output, Result, Snapshot, parse

if TYPE_CHECKING:
    from typing_extensions import Self

Command = str | Sequence[str]
Completion = str | Sequence[Mapping[str, Any]]

# The farm's bounds on a command, for the adapters, whose callers expect none.
LONGEST_COMMAND = 86400
MOST_OUTPUT = 64 << 20
# How far each keep-alive moves the end of a sandbox that was given no lifetime.
_LEASE = 3600


class AsyncSandbox:
    """A sandbox that stays alive until it is destroyed, or until nothing refers to this object."""

    def __init__(self, connection: Connection, raw: Mapping[str, Any], *, renew: bool) -> None:
        self.raw = raw
        self.id: str = raw["id"]
        self._connection = connection
        self._path = f"/v1/sandboxes/{self.id}"
        self._renew = renew
        # In the background thread, since a trainer's own loop may stand still for a whole step.
        beat = _background.start(_keep_alive(connection, self._path, raw["idle_timeout"], renew))
        self._let_go = weakref.finalize(self, beat.cancel)

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.destroy()
        except FarmUnavailable as error:
            log.warning("sandbox %s is left to its idle timeout: %s", self.id, error)

    @property
    def prompt(self) -> str:
        """Its task's prompt, if it has a task."""
        return str(self.raw.get("prompt", ""))

    @property
    def workdir(self) -> str:
        return str(self.raw["workdir"])

    @property
    def carries(self) -> Literal["memory", "files"]:
        """What its snapshots and forks hold. Running processes go on only with `memory`."""
        return "memory" if self.raw["carries"] == "memory" else "files"

    async def exec(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        max_output: int | None = None,
    ) -> Outcome:
        """Runs a shell string, or a list that no shell reads. A command that fails or times out raises nothing."""
        body = _command(command, stdin, cwd, env, user, timeout) | {"max_output": max_output}
        return parse(Outcome, await self._post("exec", body))

    async def stream(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[Output | Outcome, None]:
        """Yields a command's `Output` as it comes, and last its `Outcome`. Closing the iterator kills the command."""
        body = encode(_command(command, stdin, cwd, env, user, timeout))
        retries = Retries(self._connection, repeatable=False)
        while True:
            try:
                async with aclosing(self._connection.lines("POST", f"{self._path}/exec/stream", body)) as lines:
                    async for line in lines:
                        if "stdout" in line:
                            yield Output(stream="stdout", text=line["stdout"])
                        elif "stderr" in line:
                            yield Output(stream="stderr", text=line["stderr"])
                        elif "error" in line:
                            raise from_problem(line["error"]["status"], line["error"])
                        elif "exit" in line:
                            yield parse(Outcome, line["exit"])
                            return
                raise FarmUnavailable(f"the output of sandbox {self.id} broke off before its command ended")
            except Interrupted as failure:
                await retries.pause(failure)

    async def start(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> "AsyncProcess":
        """Starts a command in the background."""
        started = await self._post("processes", _command(command, stdin, cwd, env, user, timeout))
        return AsyncProcess(self, started["id"])

    async def read(self, path: str, *, user: str | None = None, limit: int | None = None) -> bytes:
        """Returns a file. One of more than `limit` bytes raises `FarmError` of kind `too_large`."""
        return await self._file("GET", "file", path, None, user=user, limit=limit)

    async def write(self, path: str, data: str | bytes, *, user: str | None = None, mode: int | None = None) -> None:
        """Writes a file, and makes its missing parents."""
        content = data.encode() if isinstance(data, str) else bytes(data)
        await self._file("PUT", "file", path, content, user=user, mode=None if mode is None else f"{mode:o}")

    async def listdir(self, path: str = ".", *, user: str | None = None) -> dict[str, str]:
        """Returns the type of each name in a directory: `file`, `directory`, `link` or `other`."""
        listing = decode(await self._file("GET", "directory", path, None, user=user))
        if listing.get("truncated"):
            raise FarmError(f"{path} has too many entries to list; run `find` in the sandbox", kind="too_large")
        return {entry["name"]: entry["type"] for entry in listing["entries"]}

    async def upload(self, local: str | os.PathLike[str], path: str, *, user: str | None = None) -> None:
        """Copies what a local folder holds into a directory."""
        await self._file("PUT", "archive", path, await asyncio.to_thread(_archives.pack, Path(local)), user=user)

    async def download(self, path: str, local: str | os.PathLike[str], *, user: str | None = None) -> None:
        """Copies what a directory holds into a local folder, without links that are absolute or contain `..`."""
        data = await self._file("GET", "archive", path, None, user=user)
        await asyncio.to_thread(_archives.unpack, data, Path(local))

    async def snapshot(self, *, lifetime: float | None = None) -> Snapshot:
        """Saves its state, by default for an hour."""
        return parse(Snapshot, await self._post("snapshot", {"lifetime": lifetime}))

    async def restore(self, snapshot: Snapshot | str) -> None:
        """Takes it back to a saved state."""
        self.raw = await self._post("restore", {"snapshot": snapshot_id(snapshot)})

    async def fork(self, count: int) -> list["AsyncSandbox"]:
        """Makes copies of it as it is now. Each lives, and must be destroyed, on its own."""
        forked = await self._post("fork", {"count": count})
        return [AsyncSandbox(self._connection, raw, renew=self._renew) for raw in forked["sandboxes"]]

    async def score(self, completion: Completion | None = None) -> Result:
        """Grades it with its task's hidden grader. If the farm has lost it, the reward is None."""
        try:
            return parse(Result, await self._post("score", {"completion": completion}, repeatable=True))
        except FarmUnavailable as error:
            if error.kind != "sandbox_lost":
                raise
            return parse(Result, {"status": "error", "error": str(error), "task_id": self.raw.get("task_id")})

    async def destroy(self) -> None:
        """Ends it. Doing so twice is no error."""
        self._let_go()
        try:
            await self._connection.call("DELETE", self._path, repeatable=True)
        except FarmError as error:
            if error.status not in (404, 410):
                raise

    async def _post(self, action: str, body: Mapping[str, Any], *, repeatable: bool = False) -> Any:
        return await self._connection.call("POST", f"{self._path}/{action}", body, repeatable=repeatable)

    async def _file(self, method: str, route: str, path: str, content: bytes | None, **query: Any) -> bytes:
        try:
            return await self._connection.transfer(
                method,
                f"{self._path}/{route}",
                content,
                "application/octet-stream",
                repeatable=True,
                query={"path": path, **query},
            )
        except FarmError as error:
            if local := as_os_error(error, path):
                raise local from error
            raise


class AsyncProcess:
    """A command in the background. Each of its methods returns the output that no earlier call has."""

    def __init__(self, sandbox: AsyncSandbox, id: str) -> None:
        self.id = id
        self._sandbox = sandbox
        self._offsets = {"stdout_offset": 0, "stderr_offset": 0}

    async def poll(self, *, wait: float = 0) -> Outcome:
        """Returns how it stands, after waiting up to `wait` seconds (60 at most) for its end."""
        raw = await self._call("GET", wait=wait, **self._offsets)
        self._offsets = {key: raw[key] for key in self._offsets}
        return parse(Outcome, raw)

    async def wait(self) -> Outcome:
        """Waits for its end."""
        polls = [await self.poll(wait=30)]
        while polls[-1].status == "running":
            polls.append(await self.poll(wait=30))
        output = {"stdout": "".join(p.stdout for p in polls), "stderr": "".join(p.stderr for p in polls)}
        return parse(Outcome, {**polls[-1].raw, **output})

    async def kill(self) -> Outcome:
        """Kills it and its children."""
        await self._call("DELETE")
        return await self.wait()

    async def _call(self, method: str, **query: Any) -> Any:
        path = f"{self._sandbox._path}/processes/{self.id}"
        return await self._sandbox._connection.call(method, path, repeatable=True, query=query)


def snapshot_id(snapshot: Snapshot | str) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def _command(
    command: Command,
    stdin: str | bytes | None,
    cwd: str | None,
    env: Mapping[str, str] | None,
    user: str | None,
    timeout: float | None,
) -> dict[str, Any]:
    body: dict[str, Any] = {"command": command} if isinstance(command, str) else {"argv": list(command)}
    if stdin is not None:
        body["stdin_base64"] = base64.b64encode(stdin.encode() if isinstance(stdin, str) else stdin).decode()
    return body | {"cwd": cwd, "env": env, "user": user, "timeout": timeout}


async def _keep_alive(connection: Connection, path: str, idle_timeout: float, renew: bool) -> None:
    while True:
        await asyncio.sleep(min(idle_timeout, _LEASE) / 4)
        try:
            await connection.call("POST", f"{path}/keepalive", {"lifetime": _LEASE if renew else None}, repeatable=True)
        except FarmError as error:
            if error.status in (404, 410):
                return
            log.warning("cannot keep %s alive: %s", path, error)


def as_process(outcome: Outcome) -> tuple[int, str]:
    """Returns an exit code and standard error that tell of any limit, for callers that know only those two."""
    if outcome.status == "exited" and outcome.exit_code is not None:
        return outcome.exit_code, outcome.stderr
    return outcome.exit_code or 137, f"{outcome.stderr}\nrollfarm: the command met its {outcome.status}\n"
