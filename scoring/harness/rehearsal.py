"""Runs made-up work ahead of the real, which then finds the interpreter ready."""

import json
import random
from typing import Any

from .proxy import Proxy, Transcript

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


def limber_up(*_: Any) -> None:
    """Runs when a fork is restored, so that the interpreter's code is at hand before the order comes."""
    exec(compile(json.loads(json.dumps({"code": _EXERCISE, "data": [1, 0.5]}))["code"], "", "exec"), {})
    random.Random(0)


def converse() -> None:
    """Passes calls between two ends in this process. Python tunes code as it runs, and each fork would do that anew."""
    limber_up()
    proxy: Any = Proxy(lambda verdict, reason: None, Transcript())
    other = proxy.solution

    def deliver(data: bytes) -> None:
        other.buffer += data
        other.serve(*other.receive()[1:])

    proxy.write, other.write, proxy.started = deliver, proxy.buffer.extend, True
    other.module.echo = lambda *values: list(values)
    for n in range(32):
        proxy.lookup("echo")([n, 0.5], "text", (None, True), n)
