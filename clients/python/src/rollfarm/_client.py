"""A farm's calls. `_sync` derives the blocking client from these."""

import asyncio
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from . import _archives
from ._http import Connection, Interrupted, Retries, encode
from ._records import Job, Page, Result, Snapshot, Taskset, parse
from ._sandbox import AsyncSandbox, snapshot_id

if TYPE_CHECKING:
    from typing_extensions import Self

Object = Mapping[str, Any]

PATIENCE = 120.0
# For the adapters, since a run that has taken hours is worth a longer wait.
LONG_PATIENCE = 600.0


class AsyncClient:
    """A farm, for asyncio.

    `url`, `token` and `ca` default to ROLLFARM_URL, ROLLFARM_TOKEN and ROLLFARM_CA. While the farm is down or full, a
    call keeps trying for `patience` seconds, and then raises `FarmUnavailable`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        patience: float = PATIENCE,
    ) -> None:
        self._connection = Connection(url, token, ca, patience)

    def __repr__(self) -> str:
        return f"<farm {','.join(self._connection.urls)}>"

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes its connections. Sandboxes and jobs go on."""
        await self._connection.close()

    async def score(
        self,
        items: Iterable[Object],
        *,
        taskset: Taskset | str | None = None,
        defaults: Object | None = None,
        run: str | None = None,
        step: int | None = None,
        deadline: float | None = None,
        finish_started: bool = False,
        key: str | None = None,
    ) -> list[Result]:
        """Returns a result for each item, in order. An item has a `completion`, and a `task_id` or a `task`."""
        results = self.score_as_completed(
            items,
            taskset=taskset,
            defaults=defaults,
            run=run,
            step=step,
            deadline=deadline,
            finish_started=finish_started,
            key=key,
        )
        return sorted([result async for result in results], key=lambda result: result.index or 0)

    async def score_as_completed(
        self,
        items: Iterable[Object],
        *,
        taskset: Taskset | str | None = None,
        defaults: Object | None = None,
        run: str | None = None,
        step: int | None = None,
        deadline: float | None = None,
        finish_started: bool = False,
        key: str | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Yields each item's result once, as it ends. Its `index` is the item's position."""
        listed = _listed("items", items)
        call: dict[str, Any] = {"items": listed, "taskset": _ref(taskset), "defaults": defaults, "run": run}
        call |= {"step": step, "deadline": deadline, "finish_started": finish_started or None}
        body = encode(call | {"idempotency_key": key or uuid.uuid4().hex, "stream": True})
        missing = set(range(len(listed)))
        retries = Retries(self._connection, repeatable=True)
        while missing:
            try:
                async with aclosing(self._connection.lines("POST", "/v1/score", body)) as rows:
                    async for row in rows:
                        if row["index"] in missing:
                            missing.remove(row["index"])
                            retries.progress()
                            yield parse(Result, row)
                if missing:
                    raise Interrupted(f"the farm's answer broke off with {len(missing)} results to come")
            except Interrupted as failure:
                if missing:
                    await retries.pause(failure)

    async def put_taskset(self, name: str, tasks: Iterable[Object], *, defaults: Object | None = None) -> Taskset:
        """Registers tasks, or a dataset's rows, so that items can name them by id."""
        body = {**(defaults or {}), "tasks": _listed("tasks", tasks, "; `rollfarm taskset NAME FILE` registers a file")}
        return parse(Taskset, await self._call("PUT", f"/v1/tasksets/{_segment(name)}", body))

    async def taskset(self, name: str) -> Taskset:
        return parse(Taskset, await self._call("GET", f"/v1/tasksets/{_segment(name)}"))

    async def tasksets(self) -> list[Taskset]:
        return [parse(Taskset, raw) for raw in (await self._call("GET", "/v1/tasksets"))["tasksets"]]

    async def submit(
        self, job: Object | str, *, key: str | None = None, priority: int = 0, concurrency: int = 0
    ) -> Job:
        """Submits a job file's text, or the same as a mapping. It may name no file: `rollfarm submit` uploads those."""
        text = job if isinstance(job, str) else encode(job, ascii_only=False).decode()
        options = {"priority": priority, "concurrency": concurrency, "idempotency_key": key or uuid.uuid4().hex}
        return parse(Job, await self._call("POST", "/v1/jobs", {"job": text, **options}))

    async def job(self, job: Job | str) -> Job:
        """Returns how a job stands now."""
        return parse(Job, await self._call("GET", _job_path(job)))

    async def jobs(self, *, state: str | None = None, name: str | None = None) -> AsyncGenerator[Job, None]:
        """Yields jobs, the newest first."""
        query = {"state": state, "name": name}
        while True:
            page = await self._call("GET", "/v1/jobs", query=query)
            for raw in page["jobs"]:
                yield parse(Job, raw)
            if not page.get("next"):
                return
            query["after"] = page["next"]

    async def wait(self, job: Job | str, *, timeout: float | None = None) -> Job:
        """Returns a job once it has ended, or raises `TimeoutError`. The job then goes on."""
        clock, pause = asyncio.get_running_loop().time, 0.05
        end = clock() + (float("inf") if timeout is None else timeout)
        while (job := await self.job(job)).state not in ("finished", "cancelled"):
            if clock() >= end:
                raise TimeoutError(f"job {job.id} is still {job.state}, with {job.rows} of {job.rollouts} rows")
            await asyncio.sleep(min(pause, end - clock()))
            pause = min(pause * 1.5, 2)
        return job

    async def cancel(self, job: Job | str) -> Job:
        """Keeps the rows that a job has, and gives its other rollouts `cancelled` rows."""
        return parse(Job, await self._call("POST", f"{_job_path(job)}/cancel"))

    async def retry(self, job: Job | str) -> Job:
        """Runs the unscored rollouts of a job that has ended."""
        return parse(Job, await self._connection.call("POST", f"{_job_path(job)}/retry", repeatable=False))

    async def results(
        self, job: Job | str, *, cursor: str | None = None, columns: Sequence[str] = (), limit: int | None = None
    ) -> AsyncGenerator[Page, None]:
        """Yields a job's rows as they come, each once, in pages. A page's `cursor` resumes after it."""
        async for page in self._pages(job, cursor, columns, {"limit": limit}):
            yield Page(results=[parse(Result, row) for row in page["results"]], cursor=page["cursor"])

    async def groups(
        self, job: Job | str, *, cursor: str | None = None, columns: Sequence[str] = ()
    ) -> AsyncGenerator[Page, None]:
        """As `results`, but each page has all the rows of one task."""
        # The farm gives a cursor for a whole page, and never splits a group.
        async for page in self._pages(job, cursor, columns, {"groups": "true", "limit": 1}):
            [group] = page["groups"]
            yield Page(results=[parse(Result, row) for row in group["results"]], cursor=page["cursor"])

    async def sandbox(
        self,
        environment: Object | None = None,
        *,
        task: Object | None = None,
        taskset: Taskset | str | None = None,
        task_id: str | int | None = None,
        snapshot: Snapshot | str | None = None,
        lifetime: float | None = None,
        idle_timeout: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> AsyncSandbox:
        """Creates a sandbox. `idle_timeout` is how long it outlasts this process, and `lifetime` a fixed end."""
        body = {
            "environment": environment,
            "task": task,
            "taskset": _ref(taskset),
            "task_id": None if task_id is None else str(task_id),
            "snapshot": snapshot and snapshot_id(snapshot),
            "lifetime": lifetime,
            "idle_timeout": idle_timeout,
            "labels": labels,
        }
        raw = await self._connection.call("POST", "/v1/sandboxes", body, repeatable=False)
        return AsyncSandbox(self._connection, raw, renew=lifetime is None)

    async def dockerfile(
        self,
        path: str | os.PathLike[str],
        *,
        context: str | os.PathLike[str] | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
    ) -> dict[str, Any]:
        """Uploads a Dockerfile's folder, unless the farm has it, and returns an `image` for a sandbox's environment."""
        text = await asyncio.to_thread(Path(path).read_text, "utf-8-sig")
        tar = await asyncio.to_thread(_archives.pack_context, Path(context or Path(path).parent), Path(path))
        digest = "sha256:" + hashlib.sha256(tar).hexdigest()
        if (await self._call("POST", "/v1/blobs/missing", {"digests": [digest]}))["digests"]:
            await self._connection.transfer("PUT", f"/v1/blobs/{digest}", tar, "application/x-tar", repeatable=True)
        image = {"dockerfile": text, "context": digest, "args": args, "target": target}
        return {key: value for key, value in image.items() if value}

    async def _pages(
        self, job: Job | str, cursor: str | None, columns: Sequence[str], options: Object
    ) -> AsyncGenerator[Any, None]:
        wanted = _listed("columns", columns) if columns else []
        # Without its status and reward, a row would pass for one that the farm failed on.
        names = ",".join(sorted({*wanted, "status", "reward", "task_id", "rollout_id"})) if wanted else None
        while True:
            query = {"cursor": cursor, "columns": names, "wait": 30, **options}
            page = await self._call("GET", f"{_job_path(job)}/results", query=query)
            if page["results"] or page["groups"]:
                yield page
            if page["done"]:
                return
            cursor = page["cursor"]

    async def _call(self, method: str, path: str, body: Object | None = None, query: Object | None = None) -> Any:
        return await self._connection.call(method, path, body, repeatable=True, query=query)


def _listed(name: str, values: Iterable[Any], advice: str = "") -> list[Any]:
    """Refuses what `list` would take apart into letters or keys."""
    if isinstance(values, (str, bytes, os.PathLike, Mapping)):
        raise TypeError(f"{name} must be a list, not a {type(values).__name__}{advice}")
    return list(values)


def _ref(taskset: Taskset | str | None) -> str | None:
    return taskset.ref if isinstance(taskset, Taskset) else taskset


def _job_path(job: Job | str) -> str:
    return "/v1/jobs/" + _segment(job.id if isinstance(job, Job) else job)


def _segment(name: str) -> str:
    if not name.strip("."):
        raise ValueError(f"{name!r} is not a name or an id")
    return quote(name, safe="@:")
