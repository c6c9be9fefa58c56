import os

import pytest
from support import TOKEN, Farm, Proxy, serving

from rollfarm import Client

# No peer may report on these tests, or look for anything on the network as it loads.
os.environ.update(
    DO_NOT_TRACK="1",
    HARBOR_TELEMETRY="off",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OTEL_SDK_DISABLED="true",
)
os.environ.pop("ROLLFARM_CA", None)


@pytest.fixture(scope="session")
def shared_farm(tmp_path_factory):
    # The peers' tests pull from a registry on loopback.
    with Farm(tmp_path_factory.mktemp("farm"), "--allow-private", "127.0.0.1") as farm:
        yield farm


@pytest.fixture
def farm(shared_farm, monkeypatch):
    """The farm that the tests share, named in the environment."""
    for name, value in shared_farm.env.items():
        monkeypatch.setenv(name, value)
    return shared_farm


@pytest.fixture
def client(farm):
    with Client() as client:
        yield client


@pytest.fixture
def proxy(farm):
    proxy = Proxy(farm)
    with serving(proxy.handler) as address, Client(address, token=TOKEN) as proxy.client:
        proxy.address = address
        yield proxy
