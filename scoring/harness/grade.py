"""The tests' process: reads an order from stdin, and alone writes the report to stdout."""

import _signal  # type: ignore[import-not-found]
import ast
import json
import os
import sys
from typing import Any, Callable, Dict, List, Optional

from . import confine, rehearsal, scope, solution, suite, tally
from .peer import write_all
from .proxy import Proxy, Transcript

_MAX_TESTS = 1000  # listed in a report; all of them run


class Grading:
    """One completion's way to a verdict: passed, failed, or error if the tests are at fault."""

    def __init__(self) -> None:
        self.prepared = False
        self.leave: Callable[[int], Any] = os._exit
        self.transcript = Transcript()
        self.tests: List[Dict[str, str]] = []
        self.tally: Optional[tally.Tally] = None  # for partial credit
        self.source = ""  # set while its asserts' outcomes go by where the top level stopped
        self.stopped_at: Optional[int] = None
        self.running = ""  # the case that fails if the completion ends the grading
        self.proxy = Proxy(self.finish, self.transcript)
        self.report = -1
        self.names = suite.Scope()
        self.fallback = scope.Fallback(self.proxy)

    def finish(self, verdict: str, reason: str) -> None:
        output = self.transcript.text
        if output and not output.endswith("\n"):
            output += "\n"
        if self.running and verdict == "failed" and not self.tally:
            self.record(self.running, "failed", reason)
        if self.source:
            self.tests[:0] = tally.plain_asserts(self.source, self.stopped_at or tally.running_line())
        report = {"verdict": verdict, "reason": reason[:4000], "output": output, "tests": self.tests[:_MAX_TESTS]}
        write_all(self.report, json.dumps(report).encode("ascii"))
        # A sandbox names the limit that was met only for a command that fails.
        self.leave(0 if verdict == "passed" else 1)

    def run(self, leave: Callable[[int], Any]) -> None:
        self.leave, self.report = leave, os.dup(1)
        os.dup2(2, 1)
        _signal.signal(_signal.SIGWINCH, rehearsal.limber_up)
        order = json.loads(b"".join(iter(lambda: os.read(0, 1 << 16), b"")).decode("utf-8"))
        _signal.signal(_signal.SIGWINCH, _signal.SIG_DFL)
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
        names = self.names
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
        solution.seed(order["seed"])  # as the completion's copy of the prelude has it
        scope.prepare(names, self.fallback, order["prelude"], entry_point, source)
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
            self.running = name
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
        self.running = ""
        return failure


# Each page that a fork touches costs it a copy, so all that can be is made here, once for all forks.
_grading = Grading()
rehearsal.converse()


def prepare() -> None:
    """Sets up the process. One that forks only to grade may call it ahead."""
    confine.hide()
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # no exception that a test might expect
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    sys.dont_write_bytecode = True
    _grading.prepared = True


def main(leave: Callable[[int], Any] = os._exit, fork: Callable[[], int] = os.fork) -> None:
    """Never returns."""
    if not _grading.prepared:
        prepare()
    # How deep a completion may recurse must not hang on who called us.
    frame, depth = sys._getframe().f_back, 0
    while frame:
        frame, depth = frame.f_back, depth + 1
    sys.setrecursionlimit(sys.getrecursionlimit() + depth)
    # The fork comes before the order is read, so its memory holds nothing of the tests.
    _grading.proxy.spawn(fork)
    _grading.run(leave)
