"""Every check of Inspect's own suite for sandbox providers, on each runtime. None is expected to fail."""

import json
import os

import pytest
from inspect_ai.util._sandbox.self_check import *
from support import Farm

from rollfarm.inspect import RollfarmSandbox

pytestmark = pytest.mark.anyio

RUNTIMES = [os.environ["ROLLFARM_TEST_RUNTIME"]] if os.environ.get("ROLLFARM_TEST_RUNTIME") else ["namespace", "qemu"]
# Root may read and write any file, so the checks of permissions need another user.
ENVIRONMENT = {
    "image": {"debian": "bookworm", "packages": ["adduser", "procps"]},
    "setup": ["adduser --disabled-password --comment '' agent", "chown agent /workspace"],
    "user": "agent",
}


@pytest.fixture(scope="module", params=RUNTIMES)
async def sandbox_env(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = folder / "rollfarm.yaml"
    config.write_text(json.dumps(ENVIRONMENT))
    with Farm(folder, runtime=request.param) as farm, pytest.MonkeyPatch.context() as patch:
        for name, value in farm.env.items():
            patch.setenv(name, value)
        environments = await RollfarmSandbox.sample_init("self-check", str(config), {})
        assert environments["default"].sandbox.raw["runtime"] == request.param
        assert (await environments["default"].exec(["ps", "aux"])).success  # or the checks that use it cannot fail
        yield environments["default"]
        await RollfarmSandbox.sample_cleanup("self-check", str(config), environments, False)
