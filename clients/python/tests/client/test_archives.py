import io
import os
import tarfile

import pytest

from rollfarm import FarmError
from rollfarm._archives import pack_context, unpack


def tar(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4777
            archive.addfile(member)
    return data.getvalue()


def test_nothing_is_written_or_linked_outside_the_folder(tmp_path):
    folder, outside = tmp_path / "folder", tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("mine")
    folder.mkdir()
    (folder / "old").symlink_to(outside)
    (folder / "replaced").symlink_to(outside / "file")
    file, link, hard = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
    members = [("../up", file, ""), (f"{outside}/absolute", file, ""), ("old/through", file, "")]
    members += [("here", link, "."), ("parent", link, "here/.."), ("far", link, str(outside)), (".", link, "x")]
    members += [("hard", hard, "../outside/file"), ("hard2", hard, "old/file"), ("pipe", tarfile.FIFOTYPE, "")]
    unpack(tar(*members, ("replaced", file, ""), ("twin", hard, "replaced")), folder)
    assert sorted(os.listdir(tmp_path)) == ["folder", "outside"] and os.listdir(outside) == ["file"]
    assert sorted(os.listdir(folder)) == ["here", "old", "replaced", "twin"]
    assert (outside / "file").read_text() == "mine" and (folder / "replaced").stat().st_mode & 0o7777 == 0o755
    with pytest.raises(FarmError, match="damaged"):
        unpack(b"not a tar", folder)


@pytest.mark.parametrize(
    ("ignored", "kept"),
    [
        ("# a.py\n\n*.py", "b.txt d/a.py d/e/c.md"),
        ("**/*.py", "b.txt d/e/c.md"),
        ("/d/\n./[ab].t?t", "a.py"),
        ("d\n!d/e/*.md", "a.py b.txt d/e/c.md"),
        ("!a.py\n*", ""),
    ],
)
def test_a_context_heeds_dockerignore_and_not_dates(tmp_path, ignored, kept):
    folder = tmp_path / "context"
    (folder / "d/e").mkdir(parents=True)
    for name in ["a.py", "b.txt", "d/a.py", "d/e/c.md"]:
        (folder / name).touch()
    (tmp_path / "Dockerfile.dockerignore").write_text(ignored)
    packed = pack_context(folder, tmp_path / "Dockerfile")
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert [member.name for member in archive if member.isfile()] == kept.split()
    os.utime(folder / "b.txt", (1, 1))
    assert pack_context(folder, tmp_path / "Dockerfile") == packed
