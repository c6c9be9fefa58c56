"""The farm's answers. Each keeps the whole of its JSON in `raw`, so that a newer farm's fields need no newer client."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar


@dataclass(frozen=True, kw_only=True)
class Record:
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


R = TypeVar("R", bound=Record)


def parse(kind: type[R], raw: Mapping[str, Any]) -> R:
    known: dict[str, Any] = {f.name: raw[f.name] for f in fields(kind) if raw.get(f.name) is not None}
    if "reward" in known:
        known["reward"] = float(known["reward"])  # JSON spells 1.0 as 1
    return kind(**{**known, "raw": raw})


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """A row of results. A `reward` of 0 means that the agent failed; None, that the farm or the grader did."""

    status: Literal["scored", "error", "cancelled"]
    reward: float | None = None
    passed: bool | None = None
    verdict: str = ""
    error: str = ""
    task_id: str = ""
    rollout_id: str = ""
    sample: int = 0
    index: int | None = None
    """The item's position, in a call of `score`."""
    completion: str = field(default="", repr=False)
    grader_output: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class Page:
    """The next of a job's results. Save `cursor` with your own state, once you have dealt with them."""

    results: list[Result]
    cursor: str


@dataclass(frozen=True, kw_only=True)
class Taskset(Record):
    """Registered tasks. `ref` names this version of them for ever."""

    name: str
    ref: str
    tasks: int


@dataclass(frozen=True, kw_only=True)
class Job(Record):
    """How a job stood when the farm answered. `reason` says why it waits, and `summary` is set once it has ended."""

    id: str
    name: str
    state: Literal["waiting", "running", "cancelling", "finished", "cancelled"]
    reason: str = ""
    rollouts: int
    rows: int
    scored: int
    passed: int
    summary: Mapping[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Outcome(Record):
    """How a command ended: `status` is `exited`, `timeout`, `killed` or a limit. In the background, also `running`."""

    status: str
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of a running command's output."""

    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True, kw_only=True)
class Snapshot(Record):
    """A sandbox's saved state. It `carries` its files, or with `memory` its running processes too."""

    id: str
    carries: Literal["memory", "files"]
    size: int = 0
