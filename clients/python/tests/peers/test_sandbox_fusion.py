import asyncio
import base64

import pytest
from sandbox_fusion import CommandRunStatus, RunCodeRequest, RunStatus, run_code, run_code_async, run_concurrent
from support import TOKEN

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def call(farm):
    def call(code, language="python", endpoint=f"{farm.url}/t/{TOKEN}", through=run_code, **more):
        return through(RunCodeRequest(code=code, language=language, **more), endpoint=endpoint, max_attempts=1)

    return call


def test_success(call):
    reply = call("import sys; print(input()[::-1]); print('e', file=sys.stderr)", stdin="abc\n")
    ran = reply.run_result
    assert (reply.status, reply.compile_result) == (RunStatus.Success, None)
    assert (ran.status, ran.return_code, ran.stdout, ran.stderr) == (CommandRunStatus.Finished, 0, "cba\n", "e\n")


def test_failure(call):
    reply = call("exit 3", "bash")
    assert (reply.status, reply.run_result.return_code) == (RunStatus.Failed, 3)
    assert "SyntaxError" in call("def").run_result.stderr


def test_timeout(call):
    reply = call("print('so far', flush=True)\nwhile True: pass", run_timeout=0.5)
    ran = reply.run_result
    assert (reply.status, ran.status) == (RunStatus.Failed, CommandRunStatus.TimeLimitExceeded)
    assert (ran.return_code, ran.stdout) == (None, "so far\n")


def test_files(call):
    files = {"data/in": base64.b64encode(b"\xff\x00").decode()}
    reply = call("cat data/in data/in > out", "bash", files=files, fetch_files=["out", "absent"])
    assert {name: base64.b64decode(data) for name, data in reply.files.items()} == {"out": b"\xff\x00" * 2}


def test_async_and_concurrent_calls(call):
    assert asyncio.run(call("print(1)", through=run_code_async)).run_result.stdout == "1\n"
    replies = run_concurrent(call, args=[[f"print({n})"] for n in range(8)], concurrency=4)
    assert [int(reply.run_result.stdout) for reply in replies] == list(range(8))


def test_the_token_is_needed(call, farm):
    with pytest.raises(Exception, match="code 401"):
        call("print(1)", endpoint=farm.url)
