"""The tests' process: reads an order from stdin, and alone writes the report to stdout."""

import ast
import json
import os
import random
import signal
import sys
from typing import Any, Callable, Dict, List, Optional

from . import confine, scope, solution, suite, tally
from .proxy import Proxy, Transcript

_MAX_TESTS = 1000  # listed in a report; all of them run

_EXERCISE = """
def exercise(items, limit=2):
    "Ordinary code."
    kept = sorted(x * 1.5 - 1 for x, _ in zip(items, items[1:]) if x < limit)
    for item in [str(x) for x in kept]:
        if not item or len(item) > 9:
            return None
    return max(kept)
assert exercise([1, -2, 3]) == 0.5
"""


def _limber_up(*_: Any) -> None:
    """Runs when a fork is restored, so that the interpreter's code is at hand before the order comes."""
    exec(compile(json.loads(json.dumps({"code": _EXERCISE, "data": [1, 0.5]}))["code"], "", "exec"), {})
    random.Random(0)


class Grading:
    """One completion's way to a verdict: passed, failed, or error if the tests are at fault."""

    def __init__(self, leave: Callable[[int], Any]) -> None:
        self.leave = leave
        self.transcript = Transcript()
        self.tests: List[Dict[str, str]] = []
        self.tally: Optional[tally.Tally] = None  # for partial credit
        self.source = ""  # set while its asserts' outcomes go by where the top level stopped
        self.stopped_at: Optional[int] = None
        # The fork comes before the order is read, so its memory holds nothing of the tests.
        self.proxy = Proxy(self.finish, self.transcript)
        self.report = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def finish(self, verdict: str, reason: str) -> None:
        output = self.transcript.text
        if output and not output.endswith("\n"):
            output += "\n"
        if self.source:
            self.tests[:0] = tally.plain_asserts(self.source, self.stopped_at or tally.running_line())
        report = {"verdict": verdict, "reason": reason[:4000], "output": output, "tests": self.tests[:_MAX_TESTS]}
        self.report.write(json.dumps(report).encode("ascii"))
        self.report.flush()
        # A sandbox names the limit that was met only for a command that fails.
        self.leave(0 if verdict == "passed" else 1)

    def run(self) -> None:
        signal.signal(signal.SIGWINCH, _limber_up)
        order = json.loads(b"".join(iter(lambda: os.read(0, 1 << 16), b"")).decode("utf-8"))
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        try:
            os.chmod(".", 0o1777)  # so that the completion can make files, but not replace any
        except OSError:
            pass  # a read-only workdir
        sys.stdout = sys.stderr = self.transcript
        self.proxy.program = (order["prelude"], order["completion"], order["seed"])
        try:
            failure = self.test(order)
        except scope.GraderFault as fault:
            return self.finish("error", str(fault))
        except BaseException as error:
            failure = suite.describe(error, order["tests"])
        if self.proxy.started:
            self.finish("failed" if failure else "passed", failure)
        elif failure:
            self.finish("error", "the tests fail before they use the completion: " + failure)
        else:
            self.finish("error", "the tests never use the completion, so they would pass any")

    def test(self, order: Dict[str, Any]) -> str:
        """Returns the first failure, if there is one."""
        source, entry_point = order["tests"], order["entry_point"]
        names = suite.Scope()
        try:
            tree = ast.parse(source, "<tests>") if "import" in source or order["partial"] else None
            if tree is not None and order["partial"]:
                self.tally = names[tally.GUARD] = tally.Tally(self.report, self.proxy, source)
                self.tally.split(tree)
            code = compile(source if tree is None else tree, "<tests>", "exec", dont_inherit=True, optimize=0)
        except (SyntaxError, ValueError) as error:
            raise scope.GraderFault(f"the tests do not compile: {error}") from None
        # The task's own modules may be imported now, but not once the completion can write there.
        workdir = os.getcwd()
        sys.path.append(workdir)
        scope.prepare(names, self.proxy, order["prelude"], entry_point, source)
        if tree is not None:
            scope.import_early(tree)
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != workdir]
        suite.disarm_runners()

        solution.seed(order["grader_seed"])
        if not self.tally and "\nassert" in "\n" + source:
            self.source = source
        try:
            exec(code, names)
        except BaseException as error:
            below = error.__traceback__ and error.__traceback__.tb_next
            self.stopped_at = below.tb_lineno if below else 1
            if not isinstance(error, SystemExit) or error.code:  # a completion's SystemExit never gets here
                raise
        failure = self.run_cases(suite.Suite(names, source, entry_point))
        return self.tally.failure or failure if self.tally else failure

    def record(self, name: str, status: str, message: str = "") -> None:
        if not self.tally:
            self.tests.append({"name": name, "status": status, "message": message[:500]})
        elif name != "check" or not self.tally.splits_check:
            self.tally.note(name, status if self.proxy.started else "", message)

    def run_cases(self, found: suite.Suite) -> str:
        if self.tally:
            self.tally.plan([name for name, _ in found.cases()])
        failure = ""
        for name, case in found.cases():
            try:
                case()
                self.record(name, "passed")
            except BaseException as error:
                if isinstance(error, SystemExit) and not error.code:
                    continue
                message = suite.describe(error, found.source)
                if not self.proxy.started:
                    raise scope.GraderFault(f"{name} fails before it uses the completion: {message}") from None
                self.record(name, "failed", message)
                failure = failure or message
        return failure


def main(leave: Callable[[int], Any] = os._exit) -> None:
    """Never returns."""
    confine.hide()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no exception that a test might expect
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    sys.dont_write_bytecode = True
    Grading(leave).run()
