"""Starts a completion on one case: as __main__, or by calling a function of its own.

It shares the completion's process, so it holds no secret and decides nothing.
Arguments: the program, the input, the entry point or "", and "lenient" or "".
"""

import os
import sys
import types
from typing import Any, Dict

# Call-style problems come from sites that import these for the solution. The builtin pow must stay.
_GIVEN = """
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from typing import *
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache, reduce
from heapq import heapify, heappop, heappush
from itertools import accumulate, combinations, permutations, product
from math import ceil, cos, exp, fabs, floor, gcd, inf, log, log2, sin, sqrt, tan
"""
_STACK = 256 << 20


def open_streams(input_path: str) -> None:
    """Makes stdin a regular file, as judges do: some programs read it by its size."""
    descriptor = os.open(input_path, os.O_RDONLY)
    os.dup2(descriptor, 0)
    os.close(descriptor)
    for number, name in enumerate(["stdin", "stdout"]):
        stream = os.fdopen(
            number, "rw"[number], encoding="utf-8", errors="surrogateescape", newline="\n", closefd=False
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def lift_limits() -> None:
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_STACK, (_STACK, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    except (ImportError, OSError, ValueError):
        pass  # the stack stays as it is


def load(path: str, name: str, given: str) -> Dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    names = vars(module)
    names.update(__file__=path, __builtins__=sys.modules["builtins"])
    exec(given, names)
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, names)
    return names


def call(path: str, entry_point: str, lenient: bool) -> None:
    import json

    arguments = json.load(sys.stdin)
    # JSON has made text of integer keys; APPS turns those of the first argument back.
    first = arguments[0] if arguments else None
    if lenient and isinstance(first, dict) and all(key.lstrip("-").isdecimal() for key in first):
        arguments[0] = {int(key): value for key, value in first.items()}
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.setrecursionlimit(100000)
    names = load(path, "solution", _GIVEN)
    owner = names.get("Solution")
    if isinstance(owner, type) and hasattr(owner, entry_point):
        function = getattr(owner(), entry_point)
    else:
        function = eval(entry_point, names)
    with result:
        result.write(json.dumps(function(*arguments), default=plain))


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the result holds a {type(value).__name__}, which JSON cannot")


def main() -> None:
    path, input_path, entry_point, lenient = sys.argv[1:]
    sys.argv = [path]
    sys.modules["_rollfarm_stdio"] = sys.modules["__main__"]  # keeps these globals alive
    open_streams(input_path)
    lift_limits()
    if entry_point:
        call(path, entry_point, bool(lenient))
    else:
        load(path, "__main__", "")


if __name__ == "__main__":
    main()
