"""Each release's names remain. Run as a program, this prints the names to record for a new one."""

import dataclasses
import inspect
import json
from pathlib import Path

import rollfarm
import rollfarm.trl

RELEASES = Path(__file__).parents[4] / "e2e/testdata/releases"


def parameters(function):
    """A mark after the name says that it is optional, and one before that it is keyword-only."""
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "=",
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [
        marks.get(p.kind, "") + p.name + ("" if p.default is p.empty and "*" not in marks.get(p.kind, "") else "?")
        for p in inspect.signature(function).parameters.values()
    ]


def surface():
    names = {}
    for module in (rollfarm, rollfarm.trl):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            members = {path: value}
            if inspect.isclass(value):  # less what it inherits from this version of Python
                members |= {
                    f"{path}.{n}": m
                    for n, m in inspect.getmembers(value)
                    if n == "__init__" or not (n.startswith("_") or hasattr(Exception, n))
                }
            if dataclasses.is_dataclass(value):
                members |= {f"{path}.{field.name}": None for field in dataclasses.fields(value)}
            names |= {n: parameters(m) if inspect.isfunction(m) else [] for n, m in members.items()}
    return names


def still_fits(was, now):
    def positional(names):
        return [name.rstrip("?") for name in names if name[0] not in "=*"]

    remain = all({name, name + "?", name.lstrip("="), name.lstrip("=") + "?"} & set(now) for name in was)
    required = all(name.endswith("?") or name in was or "=" + name in was for name in now)
    return remain and required and positional(now)[: len(positional(was))] == positional(was)


def test_released_names_and_parameters_remain():
    now, recorded = surface(), list(RELEASES.glob("*/python.json"))
    assert recorded
    for path in recorded:
        released = json.loads(path.read_text())
        assert [name for name, was in released.items() if name not in now or not still_fits(was, now[name])] == []


def test_breaks_are_told_from_additions():
    was = ["a", "b?", "=c?"]
    assert all(still_fits(was, now) for now in (was, ["a?", "b?", "c?"], ["a", "b?", "d?", "=c?", "=e?"]))
    assert not any(
        still_fits(was, now) for now in (["a", "b?"], ["a", "b", "=c?"], ["a", "d?", "b?", "=c?"], [*was, "=d"])
    )


if __name__ == "__main__":
    print("{\n" + ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in sorted(surface().items())) + "\n}")
