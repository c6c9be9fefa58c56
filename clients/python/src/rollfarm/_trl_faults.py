"""Keeps a fault of the farm out of TRL's advantages.

TRL leaves a completion out of its group only if every reward function gives None. Otherwise it adds a None as 0, which
looks like a failure. No return value can say "leave this one out", so the trainer's table of rewards is amended.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}


@dataclass
class _Batch:
    """The completions that this process is finding rewards for."""

    size: int
    environments: Sequence[object]
    unscored: set[int] = field(default_factory=set)


_batch: ContextVar[_Batch | None] = ContextVar("rollfarm_batch", default=None)


def watch_trainers() -> None:
    """Has the trainers that are imported drop the completions that we report as unscored."""
    for module, name in _TRAINERS.items():
        trainer: Any = getattr(sys.modules.get(module), name, None)
        calculate = getattr(trainer, "_calculate_rewards", None)
        if calculate and not hasattr(calculate, "drops_unscored"):
            trainer._calculate_rewards = _dropping_unscored(calculate)


def _dropping_unscored(calculate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(calculate)
    def calculate_rewards(trainer: Any, inputs: Any, prompts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        batch = _Batch(len(prompts), getattr(trainer, "environments", None) or ())
        token = _batch.set(batch)
        try:
            rewards = calculate(trainer, inputs, prompts, *args, **kwargs)
        finally:
            _batch.reset(token)
        # The table has a row for each completion of every process, and a column for each function.
        unscored = rewards.new_tensor([i in batch.unscored for i in range(batch.size)])
        rewards[trainer.accelerator.gather(unscored) > 0] = math.nan
        return rewards

    vars(calculate_rewards)["drops_unscored"] = True
    return calculate_rewards


def drop_episode(environment: object) -> None:
    """Reports that an environment's episode has no reward."""
    if batch := _batch.get():
        batch.unscored.update(i for i, other in enumerate(batch.environments) if other is environment)


def for_trainer(rewards: list[float | None], groups: Sequence[object]) -> list[float | None]:
    """Reports the completions without a reward, and returns the rewards as the trainer is to get them.

    Where a completion cannot be dropped it gets the mean of its group, which gives it no advantage either way.
    """
    batch = _batch.get()
    if batch and batch.size == len(rewards):
        batch.unscored.update(i for i, reward in enumerate(rewards) if reward is None)
        return rewards

    def group_mean(group: object) -> float | None:
        scored = [
            reward for reward, other in zip(rewards, groups, strict=True) if reward is not None and other == group
        ]
        return fmean(scored) if scored else None

    return [group_mean(group) if reward is None else reward for reward, group in zip(rewards, groups, strict=True)]
