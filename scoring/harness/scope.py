"""Decides what each name in the tests means.

In order: what the tests define, the prelude's trusted helpers, builtins, well-known
library names, and only then the completion. The entry point is always the completion's.
"""

import ast
import builtins
import importlib
import re
import sys
import types
from typing import Any, Dict, Iterator, List, Optional

from .proxy import Proxy

# Tests often use these on the strength of the solution's own imports.
_LIBRARY = {
    name: name for name in ["cmath", "collections", "copy", "functools", "heapq", "itertools", "json", "math", "numpy"]
}
_LIBRARY.update({name: name for name in ["operator", "os", "random", "re", "string", "sys", "time"]}, np="numpy")
_MEMBERS = dict.fromkeys(["Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"], "collections")
_MEMBERS.update(Decimal="decimal", Fraction="fractions", isclose="math", deepcopy="copy")
for _module in ["heapq", "itertools", "json", "math", "string", "time", "bisect", "typing"]:
    importlib.import_module(_module)

_TOP_LEVEL = re.compile(r"^(?=[A-Za-z_@])", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:async\s+def|def|class)\s+(\w+)", re.MULTILINE)
_NAME = re.compile(r"\w*")
_STUBS = {
    compile(f"def f():\n {body}", "", "exec").co_consts[0].co_code
    for body in ("pass", "'doc'", "'doc'\n pass", "'doc'\n ...")
}


class GraderFault(Exception):
    """The task cannot grade any completion."""


class Fallback(Dict[str, Any]):
    """The tests' builtins, which ask the completion for what nobody else defines."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(vars(builtins))
        self.proxy, self.entry, self.tests = proxy, "", ""
        self.prelude = types.ModuleType("prelude")

        class SolutionModule(types.ModuleType):
            def __getattr__(self, name: str) -> Any:
                if name == "__all__":
                    return []  # every name of the completion's is in scope already
                if name.startswith("__"):
                    raise AttributeError(name)
                return proxy.lookup(name)

        self.solution = SolutionModule("solution")

    def __missing__(self, name: str) -> Any:
        if name.startswith("__"):
            raise KeyError(name)
        if name != self.entry and name in _LIBRARY and name + "." in self.tests:
            return self.setdefault(name, importlib.import_module(_LIBRARY[name]))
        if name != self.entry and name in _MEMBERS and (self.entry or name[0].isupper()):
            return self.setdefault(name, getattr(importlib.import_module(_MEMBERS[name]), name))
        value = self.proxy.lookup(name)
        if callable(value):  # other names may be variables that change
            self[name] = value
        return value


def _compile_prelude(prelude: str) -> types.CodeType:
    """Compiles it, without a last statement that is left for the completion to finish."""
    failure: Optional[Exception] = None
    for end in [len(prelude)] + [match.start() for match in _TOP_LEVEL.finditer(prelude)][::-1]:
        try:
            code: types.CodeType = compile(prelude[:end], "<prelude>", "exec", dont_inherit=True)
            return code
        except (SyntaxError, ValueError) as error:
            failure = failure or error
    raise GraderFault(f"the prelude does not compile: {failure}")


def _is_stub(value: Any) -> bool:
    if isinstance(value, type):
        methods = [member for member in vars(value).values() if isinstance(member, types.FunctionType)]
        return value.__module__ == "prelude" and bool(methods) and _is_stub(methods[-1])
    if not isinstance(value, types.FunctionType) or value.__module__ != "prelude":
        return False
    code = value.__code__
    return code.co_code in _STUBS and all(c is None or c is ... or c == value.__doc__ for c in code.co_consts)


def prepare(scope: Dict[str, Any], fallback: Fallback, prelude: str, entry_point: str, tests: str) -> None:
    """Fills the tests' globals."""
    match = _NAME.match(entry_point)
    entry = match.group() if match else ""
    fallback.pop(entry, None)
    fallback.entry, fallback.tests = entry, tests
    scope.update(__builtins__=fallback, __name__="prelude", __file__="<tests>")
    sys.modules["prelude"] = fallback.prelude  # dataclasses look for it
    if prelude.strip():
        exec(_compile_prelude(prelude), scope)
        unfinished = [entry] if entry else _DEFINITION.findall(prelude)[-1:]
        for name, value in list(scope.items()):
            if name in unfinished or _is_stub(value):
                del scope[name]
            elif isinstance(value, type) and value.__module__ == "prelude":
                fallback.proxy.shared[value.__name__] = value
    scope["__name__"] = "__main__"
    sys.modules["solution"] = fallback.solution


def _imports(statements: List[Any], certain: bool) -> Iterator[Any]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from ((alias.name, certain) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module, certain
        inner = certain and not isinstance(statement, (ast.Try, ast.If))
        for field in ("body", "orelse", "finalbody", "handlers"):
            yield from _imports(getattr(statement, field, []), inner)


def import_early(tree: ast.Module) -> None:
    """Imports all that the tests will, before the completion can tamper with any file."""
    for name, certain in _imports(tree.body, True):
        try:
            importlib.import_module(name)
        except ImportError as error:
            if certain:
                raise GraderFault(f"the tests cannot import {name}: {error}; add it to the environment") from None
