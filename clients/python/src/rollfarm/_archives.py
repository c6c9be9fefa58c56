"""Folders to and from tar files."""

import io
import logging
import posixpath
import re
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ._errors import FarmError

log = logging.getLogger("rollfarm")


def pack(folder: Path) -> bytes:
    return _pack(folder, lambda member: member)


def pack_context(folder: Path, dockerfile: Path) -> bytes:
    """Leaves out dates, so that equal folders have one digest, and what `.dockerignore` names."""
    lists = [path for path in (Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore") if path.is_file()]
    lines = [line.strip() for line in lists[0].read_text("utf-8-sig").splitlines()] if lists else []
    rules = [(line[0] == "!", _pattern(line.removeprefix("!"))) for line in lines if line and line[0] != "#"]

    def kept(name: str) -> bool:
        return next((keep for keep, pattern in reversed(rules) if pattern.fullmatch(name)), True)

    def choose(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.mtime = 0
        if kept(member.name):
            return member
        if member.isdir() and any(keep for keep, _ in rules):  # an exception may lie beneath it
            inside = (path.relative_to(folder).as_posix() for path in (folder / member.name).rglob("*"))
            return member if any(map(kept, inside)) else None
        return None

    return _pack(folder, choose)


def _pattern(glob: str) -> re.Pattern[str]:
    """Matches what a line of `.dockerignore` names, and all beneath it."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    tokens = re.findall(r"\*\*/?|\[[^]]+]|\\?.", posixpath.normpath(glob.strip()).lstrip("/"))
    parts = [wildcards.get(t) or (t if t[0] == "[" and len(t) > 1 else re.escape(t[-1])) for t in tokens]
    return re.compile("".join(parts) + "(/.*)?", re.DOTALL)


def _pack(folder: Path, choose: Callable[[tarfile.TarInfo], tarfile.TarInfo | None]) -> bytes:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = int(member.mtime)
        return choose(member)

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=anonymous)
    return data.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    """Unpacks what came from a sandbox, and so writes nothing outside the folder and no link that leads out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                if not _unpack_member(archive, member, folder):
                    log.warning("left out %r: it is a special file, or may lead out of %s", member.name, folder)
    except tarfile.TarError as error:
        raise FarmError(f"the sandbox's archive is damaged: {error}") from error


def _unpack_member(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> bool:
    target = _beneath(folder, member.name)
    if target is None or (target == folder and not member.isdir()):
        return False
    if member.isdir():
        if target != folder and target.is_symlink():
            target.unlink()
        target.mkdir(parents=True, exist_ok=True)
    elif member.issym() and _descends(member.linkname):
        _make_room(target).symlink_to(member.linkname)
    elif member.islnk():
        source = _beneath(folder, member.linkname)
        if source is None or source == target or source.is_symlink() or not source.is_file():
            return False
        _make_room(target).hardlink_to(source)
    elif member.isreg() and not member.issparse() and (content := archive.extractfile(member)):
        with _make_room(target).open("xb") as file:
            shutil.copyfileobj(content, file)
        target.chmod(member.mode & 0o755 | 0o600)
    else:
        return False
    return True


def _descends(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(name) and not path.is_absolute() and ".." not in path.parts


def _beneath(folder: Path, name: str) -> Path | None:
    target = folder / name
    if _descends(name) and (target == folder or target.parent.resolve().is_relative_to(folder.resolve())):
        return target
    return None


def _make_room(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    return target
