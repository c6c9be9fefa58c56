"""Runs a script as python would, under a limit on memory. Arguments: the limit in bytes, and the script."""

import os
import resource
import sys
import types
from typing import Any, Optional


def main() -> None:
    limit, path = int(sys.argv[1]), sys.argv[2]
    sys.argv = [path]
    sys.path[0] = os.path.dirname(path)
    sys.modules["_rollfarm_start"] = sys.modules["__main__"]  # keeps these globals alive
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(__file__=path, __builtins__=sys.modules["builtins"])

    def show(kind: Any, error: BaseException, trace: Optional[types.TracebackType]) -> None:
        while trace is not None and trace.tb_frame.f_globals is not vars(script):
            trace = trace.tb_next
        sys.__excepthook__(kind, error.with_traceback(trace), trace)

    sys.excepthook = show
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    for kind, most in (resource.RLIMIT_STACK, min(limit, 256 << 20)), (resource.RLIMIT_DATA, limit):
        hard = resource.getrlimit(kind)[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(kind, (most, most))
    exec(code, vars(script))


main()
