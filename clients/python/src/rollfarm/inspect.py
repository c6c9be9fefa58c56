"""Inspect's sandbox type `rollfarm`. Inspect loads this module by its entry point."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import anyio
import yaml
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    sandboxenv,
)

from ._client import LONG_PATIENCE, AsyncClient
from ._errors import FarmError
from ._sandbox import LONGEST_COMMAND, MOST_OUTPUT, AsyncSandbox, as_process

__all__ = ["RollfarmSandbox"]


class RollfarmSandbox(SandboxEnvironment):
    """A sample's sandbox. Its configuration is a Dockerfile, or YAML with the keys of a job's `environment`."""

    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self._client = client
        self.sandbox = sandbox
        """For snapshots and forks."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["rollfarm.yaml", "Dockerfile"]

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        client = AsyncClient(patience=LONG_PATIENCE)
        try:
            sandbox = await client.sandbox(await _environment(client, config), labels={"inspect": task_name[:100]})
        except Exception:
            await client.close()
            raise
        return {"default": cls(client, sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            with anyio.move_on_after(30, shield=True):  # the idle timeout ends what this does not
                await own.sandbox.__aexit__()
            await own._client.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _blame():
            outcome = await self.sandbox.exec(
                cmd,
                stdin=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout=timeout or LONGEST_COMMAND,
                max_output=min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, MOST_OUTPUT),
            )
        # No retry: a timeout here is the command's own, and a second run would repeat its effects.
        if outcome.status == "timeout":
            raise TimeoutError(f"the command did not end within {timeout or LONGEST_COMMAND} seconds")
        if outcome.truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, outcome.stdout + outcome.stderr)
        if outcome.exit_code == 126 and cmd[0] in outcome.stderr and "permission denied" in outcome.stderr.lower():
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        returncode, stderr = as_process(outcome)
        return ExecResult(success=returncode == 0, returncode=returncode, stdout=outcome.stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes) -> None:
        with _blame():
            await self.sandbox.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False]) -> bytes: ...

    async def read_file(self, file: str, text: bool = True) -> str | bytes:
        try:
            with _blame():
                data = await self.sandbox.read(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except FarmError as error:
            if error.kind == "too_large":
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return data.decode() if text else data


sandboxenv(name="rollfarm")(RollfarmSandbox)


@contextmanager
def _blame() -> Iterator[None]:
    """Inspect goes on to score a sample after SandboxUnavailableError, so that is only for the agent's own doing."""
    try:
        yield
    except FarmError as error:
        if error.kind == "sandbox_broken":
            raise SandboxUnavailableError(str(error)) from error
        raise


async def _environment(client: AsyncClient, config: SandboxEnvironmentConfigType | None) -> dict[str, Any] | None:
    if config is None:
        return None
    advice = "give a Dockerfile, or a YAML file with the keys of a job's `environment`"
    if not isinstance(config, str):
        raise TypeError(f"the rollfarm sandbox takes no {type(config).__name__}; {advice}")
    path = Path(config)
    if path.suffix not in (".yaml", ".yml", ".json"):
        return {"image": await client.dockerfile(path)}
    environment = yaml.safe_load(await anyio.Path(path).read_bytes()) or {}
    if not isinstance(environment, dict) or "services" in environment:
        raise ValueError(f"{path} is not an environment, and rollfarm runs no Compose files; {advice}")
    image = environment.get("image")
    if isinstance(image, dict) and "dockerfile" in image:
        options = {key: value for key, value in image.items() if key != "dockerfile"}
        if "context" in options:
            options["context"] = path.parent / options["context"]
        environment["image"] = await client.dockerfile(path.parent / image["dockerfile"], **options)
    return environment
