import json
import shutil
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from harbor.environments.base import SandboxBuildFailedError
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from support import EXAMPLES, TOKEN, Farm, run, serving

from rollfarm.harbor import RollfarmEnvironment


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_runs_the_example(farm, image, tmp_path, agent, reward):
    task = shutil.copytree(EXAMPLES / "harbor/tasks/greeter", tmp_path / "examples/harbor/tasks/greeter")
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("python:3.12-slim", image))
    by_flags = ["--path", task, "--env", "rollfarm.harbor:RollfarmEnvironment", "--agent", agent, "-o", "out/harbor"]
    how = ["--config", EXAMPLES / "harbor-provider/harbor.yaml"] if agent == "oracle" else by_flags
    said = run(Path(sys.executable).with_name("harbor"), "run", "--yes", *how, cwd=tmp_path)
    [trial] = [json.loads(path.read_text()) for path in tmp_path.glob("out/harbor/*/greeter*/result.json")]
    assert trial["exception_info"] is None, said
    assert (trial["agent_info"]["name"], trial["verifier_result"]["rewards"]) == (agent, {"reward": reward})


def environment(folder, config, **more):
    return RollfarmEnvironment(folder, "task", "task__1", TrialPaths(folder / "trial"), config, **more)


@pytest.mark.anyio
async def test_a_prebuilt_image(farm, image, tmp_path):
    (tmp_path / "given.sh").write_text("#!/bin/sh\necho $PWD $GREETING $(id -un)")
    (tmp_path / "given.sh").chmod(0o755)
    config = EnvironmentConfig(docker_image=image, workdir="/srv/task", env={"GREETING": "hi"}, memory_mb=128, cpus=0.5)
    box = environment(tmp_path, config)
    await box.start(force_build=False)
    with box.with_default_user(65534):
        assert (await box.exec("./given.sh")).stdout == "/srv/task hi nobody\n"
    await box.upload_file(tmp_path / "given.sh", "/new/copy.sh")
    assert (await box.exec("/new/copy.sh > /new/said", cwd="/")).return_code == 0
    await box.download_file("/new/said", tmp_path / "down/said")
    assert (tmp_path / "down/said").read_text() == "/ hi root\n"
    greedy = await box.exec("python3 -c 'b\"x\" * (256 << 20)'")
    assert greedy.return_code != 0 and "memory_limit" in greedy.stderr
    with pytest.raises(RuntimeError, match="timed out"):
        await box.exec("sleep 600", timeout_sec=1)
    await box.stop(delete=True)


@pytest.mark.anyio
async def test_network_policies_are_enforced(image, tmp_path, monkeypatch):
    class Greeter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    (tmp_path / "task").mkdir()
    policies = [("allowlist", ["127.0.0.1"], True), ("allowlist", ["localhost"], False), ("no-network", [], False)]
    registry = image.partition("/")[0]
    with serving(Greeter) as address, Farm(tmp_path, "--allow-private", address, "--allow-private", registry) as farm:
        monkeypatch.setenv("ROLLFARM_URL", farm.url)
        monkeypatch.setenv("ROLLFARM_TOKEN", TOKEN)
        for mode, hosts, reached in policies:
            policy = NetworkPolicy(network_mode=mode, allowed_hosts=hosts)
            box = environment(tmp_path / "task", EnvironmentConfig(docker_image=image), network_policy=policy)
            await box.start(force_build=False)
            got = await box.exec(f"python3 -c 'import urllib.request as r; r.urlopen(\"http://{address}\")'")
            await box.stop(delete=True)
            assert (got.return_code == 0) == reached, (policy, got)


@pytest.mark.anyio
async def test_what_it_cannot_do_is_refused(farm, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY missing /\n")
    with pytest.raises(SandboxBuildFailedError, match="missing"):
        await environment(tmp_path, EnvironmentConfig()).start(force_build=False)
    with pytest.raises(RuntimeError, match="GPU"):
        environment(tmp_path, EnvironmentConfig(gpus=1))
    with pytest.raises(ValueError, match="mounts"):
        environment(tmp_path, EnvironmentConfig(), mounts=[{"type": "bind", "source": str(tmp_path), "target": "/in"}])
    (tmp_path / "docker-compose.yaml").touch()
    with pytest.raises(ValueError, match="Compose"):
        environment(tmp_path, EnvironmentConfig())
