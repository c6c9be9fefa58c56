"""Counts each assert as a test of its own, for partial credit."""

import ast
import json
import sys
import types
from typing import Any, Dict, Iterator, List, Optional

from .peer import write_all
from .proxy import Proxy
from .suite import describe

GUARD = "__rollfarm_test__"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _label(lines: List[str], number: int) -> str:
    return f"line {number}: {lines[number - 1].strip():.100}"


def _is_test(node: ast.AST) -> bool:
    """Whether it holds an assert that is about anything, outside any definition."""
    if isinstance(node, ast.Assert):
        return any(isinstance(part, ast.Name) for part in ast.walk(node.test))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(getattr(node.value.func, "id", "").startswith("test"))
    return not isinstance(node, _SCOPES) and any(map(_is_test, ast.iter_child_nodes(node)))


def _test_functions(body: List[ast.stmt], prefix: str = "") -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _test_functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, _SCOPES) and node.name.startswith("test"):
            yield prefix + node.name


class Tally:
    """Reports each outcome at once, since a limit may end this process at any moment.

    Every test is announced before the completion runs, so that ending early cannot shrink their number.
    """

    def __init__(self, report: int, proxy: Proxy, source: str) -> None:
        self.report, self.proxy, self.source = report, proxy, source
        self.lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self.statuses: Dict[str, str] = {}
        self.expected: List[str] = []
        self.splits_check = False
        self.failure = ""

    def note(self, name: str, status: str, message: str = "") -> None:
        """A status of "" says that there is no such test after all. A failure is final."""
        if self.statuses.get(name) not in (status, "failed"):
            self.statuses[name] = status
            line = json.dumps({"name": name, "status": status, "message": message[:500]})
            write_all(self.report, line.encode() + b"\n")

    def split(self, tree: ast.Module) -> None:
        self._guard(tree.body)
        self.expected = list(_test_functions(tree.body))
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == "check":
                self.splits_check = self._guard(node.body)
                self.expected += [] if self.splits_check else ["check"]
        for name in self.expected:
            self.note(name, "skipped")

    def _guard(self, body: List[ast.stmt]) -> bool:
        found = False
        for i, node in enumerate(body):
            if isinstance(node, ast.If) and "__name__" in self.lines[node.lineno - 1]:
                self._guard(node.body)
            elif _is_test(node):
                name = _label(self.lines, node.lineno)
                while name in self.statuses:
                    name += "'"
                guarded: Any = ast.parse(f"with {GUARD}({name!r}): pass").body[0]
                for part in ast.walk(guarded):
                    ast.copy_location(part, node)
                guarded.body, body[i], found = [node], guarded, True
                self.note(name, "skipped")
        return found

    def plan(self, names: List[str]) -> None:
        """Replaces the test functions that the source showed with those that are left to run."""
        for name in names:
            if name != "check" or not self.splits_check:
                self.note(name, "skipped")
        for name in set(self.expected) - set(names):
            self.note(name, "")

    def __call__(self, name: str) -> "Guard":
        return Guard(self, name)


class Guard:
    """Runs one test, and lets the next one run whatever it raises."""

    def __init__(self, tally: Tally, name: str) -> None:
        self.tally, self.name = tally, name

    def __enter__(self) -> None:
        self.tally.note(self.name, "skipped")  # it may be running a second time

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> bool:
        started = self.tally.proxy.started
        if error is None:
            self.tally.note(self.name, "passed" if started else "")
        elif started and isinstance(error, Exception):
            message = describe(error, self.tally.source)
            self.tally.note(self.name, "failed", message)
            self.tally.failure = self.tally.failure or message
            return True
        return False


def running_line() -> Optional[int]:
    """Where the tests' top level is now."""
    frame: Optional[types.FrameType] = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != ("<tests>", "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else None


def plain_asserts(source: str, stopped_at: Optional[int]) -> List[Dict[str, str]]:
    """Gives top-level asserts their outcomes from where the top level stopped, which needs no parsing."""
    lines = source.split("\n")
    stop = len(lines) + 1 if stopped_at is None else stopped_at
    while 1 < stop <= len(lines) and not lines[stop - 1][:1].isidentifier():
        stop -= 1  # to the statement's first line
    return [
        {"name": _label(lines, n), "status": "passed" if n < stop else "failed" if n == stop else "skipped"}
        for n, line in enumerate(lines, 1)
        if line.startswith(("assert ", "assert("))
    ]
