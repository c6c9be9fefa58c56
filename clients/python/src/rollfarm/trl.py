"""Rewards and environments for TRL's GRPOTrainer. This module does not import TRL."""

import ast
import functools
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _background, _trl_faults
from ._client import LONG_PATIENCE, AsyncClient
from ._errors import FarmError, FarmUnavailable
from ._records import Result, Taskset
from ._sandbox import Completion
from ._sync import Client, Sandbox

__all__ = ["Environment", "async_reward", "reward"]

_log = logging.getLogger("rollfarm")
_Result = TypeVar("_Result")

# What the trainer passes beside a dataset's columns, and the columns that hold no text.
_NOT_TASK = {"completion_ids", "trainer_state", "log_extra", "log_metric", "environments", "image", "images"}


def reward(
    taskset: Taskset | str | None = None,
    *,
    id_column: str = "task_id",
    defaults: Mapping[str, Any] | None = None,
    run: str | None = None,
    deadline: float | None = None,
    client: Client | AsyncClient | None = None,
) -> Callable[..., list[float | None]]:
    """Returns a function for `reward_funcs`. It gives None where the farm or the grader failed.

    Such a completion gets no advantage, even beside other reward functions, where TRL by itself would count a 0.

    With a `taskset`, a row names its task in `id_column`. Without one, its `task` column is the task, or else the row
    itself is. With a `run`, the farm keeps every completion and verdict under that name and the trainer's step.
    """
    return _bound(_rewards, _Scorer(_asynchronous(client), taskset, id_column, defaults, run, deadline))


def async_reward(
    taskset: Taskset | str | None = None,
    *,
    id_column: str = "task_id",
    defaults: Mapping[str, Any] | None = None,
    run: str | None = None,
    deadline: float | None = None,
    client: Client | AsyncClient | None = None,
) -> Callable[..., Coroutine[Any, Any, list[float | None]]]:
    """As `reward`, but a coroutine function, which the trainer runs beside its other ones."""
    return _bound(_async_rewards, _Scorer(_asynchronous(client), taskset, id_column, defaults, run, deadline))


@dataclass(frozen=True)
class _Scorer:
    client: AsyncClient
    taskset: Taskset | str | None
    id_column: str
    defaults: Mapping[str, Any] | None
    run: str | None
    deadline: float | None


def _bound(function: Callable[..., _Result], scorer: _Scorer) -> Callable[..., _Result]:
    if scorer.taskset is not None and scorer.defaults:
        raise ValueError("a set's tasks are fixed, so defaults would do nothing; give them to put_taskset instead")
    _trl_faults.watch_trainers()
    bound = functools.partial(function, scorer)
    vars(bound)["__name__"] = function.__name__
    return bound


async def _async_rewards(
    scorer: _Scorer, /, prompts: Sequence[Any] = (), completions: Sequence[Completion] = (), **more: Any
) -> list[float | None]:
    columns = {name: cells for name, cells in more.items() if isinstance(cells, list) and name not in _NOT_TASK}
    if prompts:
        columns["prompt"] = list(prompts)
    rows = [{name: cells[i] for name, cells in columns.items()} for i in range(len(completions))]
    sources = [_source(row, scorer.taskset, scorer.id_column) for row in rows]
    items: list[dict[str, Any]] = [source | {"completion": completions[i]} for i, source in enumerate(sources)]
    if "columns" not in (scorer.defaults or {}):
        for item in items:
            _check_prelude(item.get("task", {}))
    results = await scorer.client.score(
        items,
        taskset=scorer.taskset,
        defaults=scorer.defaults,
        run=scorer.run,
        step=getattr(more.get("trainer_state"), "global_step", None),
        deadline=scorer.deadline,
        finish_started=True,  # or an endless loop would earn None, not 0
    )
    _report(results, more)
    rewards = [result.reward for result in results]
    if "completion_ids" not in more:  # the caller is no trainer
        return rewards
    _trl_faults.watch_trainers()  # for the next batch, if TRL was imported after this function was made
    groups = [(source, row.get("prompt")) for source, row in zip(sources, rows, strict=True)]
    return _trl_faults.for_trainer(rewards, groups)


def _rewards(scorer: _Scorer, /, *args: Any, **kwargs: Any) -> list[float | None]:
    return _background.run(_async_rewards(scorer, *args, **kwargs))


# The trainer logs under this name. Partials, unlike closures, can be pickled for its worker processes.
_rewards.__name__ = _async_rewards.__name__ = "rollfarm"


def _report(results: list[Result], trainer: Mapping[str, Any]) -> None:
    unscored = [result for result in results if result.reward is None]
    if unscored:
        _log.warning("%d of %d completions have no reward: %s", len(unscored), len(results), unscored[0].error)
    if results and (log_metric := trainer.get("log_metric")):
        log_metric("rollfarm/unscored", len(unscored) / len(results))
    if log_extra := trainer.get("log_extra"):
        log_extra("verdict", [result.verdict or result.status for result in results])


class Environment:
    """A class for `environment_factory`: each rollout works in a fresh sandbox, which its task's grader then scores.

    Rows name their tasks as for `reward`. The trainer offers every public method to the model as a tool, so a subclass
    adds tools by adding methods, and reaches the episode's sandbox with `with self._episode() as sandbox`.
    """

    def __init__(
        self,
        taskset: Taskset | str | None = None,
        *,
        id_column: str = "task_id",
        environment: Mapping[str, Any] | None = None,
        timeout: float = 60,
        max_output: int = 8192,
        client: Client | None = None,
    ) -> None:
        self._client = client or Client(patience=LONG_PATIENCE)
        self._taskset = taskset
        self._id_column = id_column
        self._environment = environment
        self._timeout = timeout
        self._max_output = max_output
        self._sandbox: Sandbox | None = None
        self._fault: str | None = None
        _trl_faults.watch_trainers()

    def reset(self, /, **row: Any) -> str | None:
        """Starts an episode. A row without a prompt gets its task's."""
        self._end()
        self._fault = None
        source = _source({k: v for k, v in row.items() if k not in _NOT_TASK}, self._taskset, self._id_column)
        self._sandbox = self._client.sandbox(self._environment, taskset=self._taskset, **source)
        return None if _text(row.get("prompt")) else self._sandbox.prompt

    def get_reward(self) -> float | None:
        """Grades the episode and ends it. If the farm failed at any point in it, there is no reward."""
        try:
            if not self._fault:
                with self._episode() as sandbox:
                    result = sandbox.score()
                if result.reward is not None:
                    return result.reward
                self._fault = result.error
        except FarmError:
            if not self._fault:
                raise
        finally:
            self._end()
        _log.warning("an episode has no reward: %s", self._fault)
        _trl_faults.drop_episode(self)
        return None

    def shell(self, command: str) -> str:
        """Runs a shell command. Files last between commands, but variables and the current directory do not.

        Args:
            command: The command.

        Returns:
            What it printed, and how it ended if it failed.
        """
        with self._episode() as sandbox:
            outcome = sandbox.exec(command, timeout=self._timeout, max_output=self._max_output)
        notes = ["output cut"] if outcome.truncated else []
        if not outcome.ok:
            notes.append(f"exit code {outcome.exit_code}" if outcome.status == "exited" else outcome.status)
        return outcome.stdout + outcome.stderr + "".join(f"\n[{note}]" for note in notes)

    def read_file(self, path: str) -> str:
        """Reads a short text file.

        Args:
            path: The file's path.

        Returns:
            Its text.
        """
        with self._episode() as sandbox:
            return sandbox.read(path, limit=self._max_output).decode(errors="replace")

    def write_file(self, path: str, text: str) -> str:
        """Writes a text file, and makes its missing directories.

        Args:
            path: The file's path.
            text: Its whole new text.

        Returns:
            A confirmation.
        """
        with self._episode() as sandbox:
            sandbox.write(path, text)
        return f"wrote {path}"

    @contextmanager
    def _episode(self) -> Iterator[Sandbox]:
        """Notes the farm's faults, since the trainer only shows a tool's exception to the model."""
        if self._sandbox is None:
            raise RuntimeError("no episode is under way; call reset first")
        try:
            yield self._sandbox
        except FarmError as error:
            if isinstance(error, FarmUnavailable) or error.kind in ("sandbox_ended", "sandbox_not_found"):
                self._fault = str(error)
            raise

    def _end(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.__exit__()


def _asynchronous(client: Client | AsyncClient | None) -> AsyncClient:
    if isinstance(client, str):
        raise TypeError(f"client is no URL; pass rollfarm.Client({client!r}), or set ROLLFARM_URL")
    return client._twin if isinstance(client, Client) else client or AsyncClient(patience=LONG_PATIENCE)


def _source(row: Mapping[str, Any], taskset: Taskset | str | None, id_column: str) -> dict[str, Any]:
    """Says where the farm finds a row's task."""
    if taskset is not None:
        if row.get(id_column) is None:
            raise ValueError(
                f"a row has no {id_column!r} to find its task by; add that column (a set's rows that had no id count "
                f"from 0), or set id_column to one of {sorted(row)}, and leave remove_unused_columns false"
            )
        return {"task_id": row[id_column]}
    if isinstance(row.get("task"), Mapping):
        return {"task": row["task"]}
    task = {name: cell for name, cell in row.items() if name != "prompt" and cell is not None}
    if prompt := _text(row.get("prompt")):
        task["prompt"] = prompt
    return {"task": task}


def _check_prelude(task: Mapping[str, Any]) -> None:
    """HumanEval's prompt runs before the completion. One that was reworded for the model would make every reward 0."""
    if {"prompt", "entry_point", "test"} <= task.keys():
        try:
            ast.parse(task["prompt"])
        except SyntaxError as error:
            if (error.lineno or 0) < len(task["prompt"].rstrip().splitlines()):  # its last line may be unfinished
                raise ValueError(
                    "a row has HumanEval's columns, but its prompt is not Python; register the original rows with "
                    "put_taskset, and give that as the taskset"
                ) from error


def _text(prompt: Any) -> str:
    """Returns a prompt's text, or that of its user's last message."""
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    content = next((message["content"] for message in reversed(prompt) if message["role"] == "user"), None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
