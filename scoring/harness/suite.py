"""Runs every test that the source holds, whether or not the source calls it."""

import functools
import importlib
import inspect
import re
import sys
import types
from typing import Any, Callable, Dict, Iterator, List, Optional, Set, Tuple

from .scope import GraderFault

Case = Tuple[str, Callable[[], Any]]


class Scope(Dict[str, Any]):
    """The tests' globals, which note each test that is defined and each that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.defined: List[Tuple[str, Any]] = []
        self.called: Set[int] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        if type(value) is types.FunctionType and (name == "check" or name.startswith("test")):
            if value.__module__ == "__main__":
                value = self._watched(value)
                self.defined.append((name, value))
        elif isinstance(value, type) and value.__module__ == "__main__":
            self.defined.append((name, value))
        super().__setitem__(name, value)

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.called.add(id(watched))
            return function(*args, **kwargs)

        return watched


def disarm_runners() -> None:
    """Leaves discovery to this module: unittest.main() and pytest.main() would find no tests here."""
    for name in ("unittest", "pytest"):
        if name in sys.modules:
            vars(sys.modules[name])["main"] = lambda *args, **kwargs: 0


def _complete(result: Any) -> None:
    """Runs the body of an async or generator test, and fails a check that returns False."""
    if isinstance(result, types.CoroutineType):
        result = importlib.import_module("asyncio").new_event_loop().run_until_complete(result)
    elif isinstance(result, types.GeneratorType):
        for step in result:
            if isinstance(step, tuple) and callable(step[0]):
                step[0](*step[1:])
    if result is False:
        raise AssertionError("the test returned False")


def _parameter_sets(function: Any) -> List[Dict[str, Any]]:
    sets: List[Dict[str, Any]] = [{}]
    for mark in getattr(function, "pytestmark", []):
        if mark.name == "parametrize":
            names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
            rows = [r.values if hasattr(r, "marks") else (r,) if len(names) == 1 else r for r in mark.args[1]]
            sets = [dict(chosen, **dict(zip(names, row))) for chosen in sets for row in rows]
    return sets


def _required(function: Any) -> List[str]:
    inner = inspect.unwrap(function)
    code = inner.__code__
    names: List[str] = list(code.co_varnames[: code.co_argcount - len(inner.__defaults__ or ())])
    return names


class Suite:
    """Finds the tests that the top level left uncalled."""

    def __init__(self, scope: Scope, source: str, entry_point: str) -> None:
        self.scope, self.source, self.entry_point = scope, source, entry_point

    def cases(self) -> Iterator[Case]:
        # check comes last of all, since a test_ function may be what calls it.
        for name, value in sorted(self.scope.defined, key=lambda item: item[0] == "check"):
            if isinstance(value, type):
                yield from self._class_cases(name, value)
            elif id(value) not in self.scope.called:
                yield from self._function_cases(name, value, _required(value))

    def _function_cases(self, name: str, function: Any, required: List[str]) -> Iterator[Case]:
        sets = _parameter_sets(function)
        missing = [p for p in required if sets and p not in sets[0]]
        takes_entry = len(missing) == 1 and (name == "check" or missing[0] in ("candidate", self.entry_point))
        if missing and not (takes_entry and self.entry_point):
            if len(re.findall(rf"\b{name}\b", self.source)) > 1:
                return  # a helper of other tests
            advice = "set entry_point" if takes_entry else "call it from the tests, since there are no fixtures"
            raise GraderFault(f"{name}({', '.join(missing)}) is never called; {advice}")
        for i, arguments in enumerate(sets):
            label = f"{name}[{i}]" if arguments else name
            yield label, functools.partial(self._call, function, missing, arguments)

    def _call(self, function: Any, missing: List[str], arguments: Dict[str, Any]) -> None:
        if missing and not arguments:
            _complete(function(eval(self.entry_point, self.scope)))
        else:
            _complete(function(**arguments, **{p: eval(self.entry_point, self.scope) for p in missing}))

    def _class_cases(self, name: str, cls: Any) -> Iterator[Case]:
        unittest = sys.modules.get("unittest")
        if unittest and issubclass(cls, unittest.TestCase):
            for test in unittest.defaultTestLoader.loadTestsFromTestCase(cls):
                yield f"{name}.{test._testMethodName}", functools.partial(_run_unittest, unittest, test)
        elif name.startswith("Test"):
            for method in [m for m in dir(cls) if m.startswith("test") and inspect.isfunction(getattr(cls, m))]:
                function = _on_new_instance(cls, method)
                yield from self._function_cases(f"{name}.{method}", function, _required(function)[1:])


def _on_new_instance(cls: Any, method: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, method))
    def run(*args: Any, **kwargs: Any) -> Any:
        instance = cls()
        setup = getattr(instance, "setup_method", None)
        if setup:
            setup(*[getattr(instance, method)][: len(_required(setup)) - 1])
        return getattr(instance, method)(*args, **kwargs)

    return run


def _run_unittest(unittest: Any, test: Any) -> None:
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    problems = result.errors + result.failures
    if not result.wasSuccessful():
        raise AssertionError(problems[0][1] if problems else "unexpected success")


def describe(error: BaseException, source: str) -> str:
    """Names an exception, and the line of the tests that it came from."""
    line: Optional[int] = None
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "<tests>":
            line = trace.tb_lineno
        trace = trace.tb_next
    try:
        text = f"{type(error).__name__}: {error}".rstrip(": ")[:2000]
    except Exception:
        text = type(error).__name__
    if line:
        text += "\n  line {} of the tests: {:.300}".format(line, "".join(source.split("\n")[line - 1 : line]).strip())
    return text
