"""Harbor's environments on a farm: `harbor run --env rollfarm.harbor:RollfarmEnvironment`."""

import asyncio
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.models.task.config import NetworkMode

from ._client import LONG_PATIENCE, AsyncClient
from ._errors import FarmError
from ._sandbox import LONGEST_COMMAND, MOST_OUTPUT, AsyncSandbox, as_process

__all__ = ["RollfarmEnvironment"]


class RollfarmEnvironment(BaseEnvironment):
    """A trial's sandbox. `--ek isolation=microvm` sets the weakest isolation that it accepts."""

    def __init__(self, *args: Any, isolation: str | None = None, **kwargs: Any) -> None:
        self._isolation = isolation
        self._client = AsyncClient(patience=LONG_PATIENCE)
        self._started: AsyncSandbox | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "rollfarm"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(
                f"{self.environment_dir}: rollfarm runs no Compose files; give a Dockerfile or docker_image"
            )
        if self._host_mounts:
            raise ValueError("rollfarm mounts nothing from the host; leave the mounts out")
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)

    async def start(self, force_build: bool) -> None:
        image: Any = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build):
            image = await self._client.dockerfile(self.environment_dir / "Dockerfile")
        environment = {
            "image": image,
            "workdir": self.task_env_config.workdir,
            "isolation": self._isolation,
            "limits": self._limits(),
            "network": self._network(),
        }
        try:
            self._started = await self._client.sandbox(_given(environment), labels={"harbor": self.session_id[:100]})
        except FarmError as error:
            if error.kind == "build_failed":
                raise SandboxBuildFailedError(str(error)) from error
            raise
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Destroys the sandbox whatever `delete` says, since a farm keeps no stopped ones."""
        sandbox, self._started = self._started, None
        if sandbox:
            await sandbox.__aexit__()
        await self._client.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        outcome = await self._sandbox.exec(
            command,
            cwd=cwd,
            env=self._merge_env(env),
            user=None if user is None else str(user),
            timeout=timeout_sec or LONGEST_COMMAND,
            max_output=MOST_OUTPUT,
        )
        if outcome.status == "timeout":  # of the type that Harbor's Docker provider raises
            raise RuntimeError(f"the command timed out after {timeout_sec or LONGEST_COMMAND} seconds")
        return_code, stderr = as_process(outcome)
        return ExecResult(stdout=outcome.stdout, stderr=stderr, return_code=return_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        data = await asyncio.to_thread(source.read_bytes)
        await self._sandbox.write(target_path, data, user="0", mode=source.stat().st_mode & 0o777)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._sandbox.upload(source_dir, target_dir, user="0")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data, target = await self._sandbox.read(source_path, user="0"), Path(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(target.write_bytes, data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._sandbox.download(source_dir, target_dir, user="0")

    @property
    def _sandbox(self) -> AsyncSandbox:
        if self._started is None:
            raise RuntimeError("the environment has not been started")
        return self._started

    def _limits(self) -> dict[str, Any]:
        memory, disk = self._effective_memory_mb, self._effective_storage_mb
        return _given({"cpus": self._effective_cpus, "memory": memory and memory << 20, "disk": disk and disk << 20})

    def _network(self) -> dict[str, list[str]] | None:
        policy = self.network_policy
        hosts = ["*"] if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts
        return {"allow": hosts} if hosts else None


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
