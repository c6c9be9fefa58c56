import asyncio
import time

import httpx
import pytest
from support import ANSWER, TOKEN, until

from rollfarm import AsyncClient, FarmError, Outcome, Output


@pytest.fixture
def box(client):
    with client.sandbox() as box:
        yield box


def alive(farm, id):
    """Asks in a way that does not count as use."""
    return httpx.get(f"{farm.url}/v1/sandboxes/{id}", headers={"Authorization": f"Bearer {TOKEN}"}).is_success


def test_commands(box):
    done = box.exec("cat; echo $A $PWD $(id -un) >&2; exit 3", stdin="in", cwd="/tmp", env={"A": "a"}, user="nobody")
    assert (done.exit_code, done.stdout, done.stderr, done.ok) == (3, "in", "a /tmp nobody\n", False)
    assert box.exec(["echo", "$HOME"]).stdout == "$HOME\n"
    assert box.exec(["od", "-An", "-tx1"], stdin=b"\xff\x00").stdout.split() == ["ff", "00"]
    assert box.exec("sleep 600", timeout=0.2).status == "timeout"
    assert box.exec("seq 10000", max_output=100).truncated


def test_a_stream_comes_while_its_command_runs(box):
    events = box.stream("echo one; until [ -e go ]; do sleep 0.01; done; echo two >&2; exit 4")
    assert next(events) == Output(stream="stdout", text="one\n")
    box.write("go", "")
    second, last = events
    assert second == Output(stream="stderr", text="two\n") and isinstance(last, Outcome) and last.exit_code == 4


def test_closing_a_stream_kills_its_command(box):
    events = box.stream("echo $$; exec sleep 600")
    pid = int(next(events).text)
    events.close()
    until(lambda: not box.exec(f"kill -0 {pid}").ok)


def test_background(box):
    process = box.start("echo one; until [ -e go ]; do sleep 0.01; done; head -c 2500000 /dev/zero | tr '\\0' x")
    assert until(lambda: process.poll().stdout) == "one\n"
    box.write("go", "")
    done = process.wait()
    assert done.ok and done.stdout == "x" * 2500000
    assert box.start("sleep 600").kill().status == "killed"


def test_files(box):
    box.write("a b/ü?#.sh", "#!/bin/sh\necho ran", mode=0o700)
    assert box.exec(["./a b/ü?#.sh"]).stdout == "ran\n"
    assert box.listdir() == {"a b": "directory"}
    box.write("bytes", bytes(range(256)))
    assert box.read(f"{box.workdir}/bytes") == bytes(range(256))
    with pytest.raises(FileNotFoundError, match="missing"):
        box.read("missing")
    with pytest.raises(IsADirectoryError):
        box.write("a b", "")
    with pytest.raises(NotADirectoryError):
        box.listdir("bytes")
    with pytest.raises(PermissionError):
        box.read("a b/ü?#.sh", user="nobody")
    with pytest.raises(FarmError) as caught:
        box.read("bytes", limit=255)
    assert caught.value.kind == "too_large"


def test_folders(box, tmp_path):
    (tmp_path / "in/sub/empty").mkdir(parents=True)
    (tmp_path / "in/sub/run").write_text("#!/bin/sh\nln -s /etc/passwd out; ln -s sub/run near")
    (tmp_path / "in/sub/run").chmod(0o755)
    box.upload(tmp_path / "in", "there")
    assert box.exec("sub/run", cwd="there").ok
    for _ in range(2):
        box.download("there", tmp_path / "back")
    back = tmp_path / "back"
    assert sorted(str(path.relative_to(back)) for path in back.rglob("*")) == ["near", "sub", "sub/empty", "sub/run"]
    assert (back / "near").read_text().startswith("#!") and (back / "sub/run").stat().st_mode & 0o100


def test_snapshot_restore_fork_and_score(client):
    with client.sandbox(task=ANSWER) as box:
        assert (box.prompt, box.carries) == (ANSWER["prompt"], "files")
        box.write("answer.txt", "4")
        saved = box.snapshot()
        right, wrong = box.fork(2)
        with right, wrong:
            right.exec("echo 2 >> answer.txt")
            wrong.exec("echo 3 >> answer.txt")
            assert (right.score().reward, wrong.score().reward) == (1, 0)
        box.exec("rm answer.txt")
        box.restore(saved)
        assert box.read("answer.txt") == b"4"
    with client.sandbox(snapshot=saved) as later:
        assert later.read("answer.txt") == b"4"
    box.destroy()
    with pytest.raises(FarmError) as caught:
        box.exec("true")
    assert caught.value.kind == "sandbox_ended"


def test_a_context_is_uploaded_once(proxy, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM scratch\nARG WHAT\nCOPY $WHAT /\n")
    (tmp_path / ".dockerignore").write_text("secret")
    for name in ["kept", "secret"]:
        (tmp_path / name).write_text(name)
    kept, secret = (proxy.client.dockerfile(tmp_path / "Dockerfile", args={"WHAT": n}) for n in ["kept", "secret"])
    assert len([path for _, path, _ in proxy.requests if "sha256" in path]) == 1
    proxy.client.sandbox({"image": kept}).destroy()
    with pytest.raises(FarmError, match="secret is not found") as caught:
        proxy.client.sandbox({"image": secret})
    assert caught.value.kind == "build_failed"


def test_a_sandbox_lives_as_long_as_its_object(farm):
    async def episode():
        async with AsyncClient() as client:
            box = await client.sandbox(idle_timeout=2)
            dropped = (await client.sandbox(idle_timeout=3)).id
            until(lambda: not alive(farm, dropped))  # this blocks the loop, as a training step does
            async with box:
                assert (await box.exec("true")).ok
            assert not alive(farm, box.id)

    asyncio.run(episode())


def test_a_lifetime_that_was_given_is_kept(farm, client):
    began = time.monotonic()
    with client.sandbox(lifetime=1.5, idle_timeout=1) as box:
        until(lambda: not alive(farm, box.id))
    assert time.monotonic() - began >= 1.5
