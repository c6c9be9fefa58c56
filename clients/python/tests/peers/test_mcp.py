from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support import HOME, PROGRAM, TOKEN

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def connect(way, farm, mode):
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=300) as http:
        if way == "http":
            server = streamable_http_client(f"{farm.url}/mcp", http_client=http)
        else:
            flags = ["--runtime", "namespace"] if way == "stdio" else ["--server", farm.url]
            env = {"ROLLFARM_HOME": HOME, "ROLLFARM_TOKEN": TOKEN}
            server = StdioServerParameters(command=str(PROGRAM), args=["mcp", *flags], env=env)
        async with Client(server, mode=mode) as client:
            yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("way", ["stdio", "stdio to a farm", "http"])
async def test_an_episode(farm, way, mode):
    async with connect(way, farm, mode) as client:

        async def call(tool, id=None, **arguments):
            result = await client.call_tool(f"environment_{tool}", arguments | ({"environment_id": id} if id else {}))
            assert not result.is_error, result.content
            return result.structured_content

        tools = {tool.name.removeprefix("environment_") for tool in (await client.list_tools()).tools}
        assert tools >= {"create", "execute", "snapshot", "restore", "fork", "destroy", "read_file", "write_file"}
        id = (await call("create"))["environment_id"]
        await call("write_file", id, path="n", content="41")
        saved = (await call("snapshot", id))["snapshot_id"]
        ran = await call("execute", id, command="echo $(($(cat n) + 1)) > m; tee n < m; exit 3")
        assert (ran["stdout"], ran["exit_code"]) == ("42\n", 3)
        [fork] = (await call("fork", id, count=1))["environment_ids"]
        await call("restore", id, snapshot_id=saved)
        assert [(await call("read_file", one, path="n"))["content"] for one in (id, fork)] == ["41", "42\n"]
        assert [entry["name"] for entry in (await call("list_files", id))["entries"]] == ["n"]
        assert len((await call("list"))["environments"]) == 2
        for one in (id, fork):
            await call("destroy", one)
        assert (await client.call_tool("environment_execute", {"environment_id": id, "command": "true"})).is_error
