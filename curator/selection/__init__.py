"""Selection strategies: functions from a scored pool and the labelled trials to the trials to annotate next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from curator.errors import CuratorError
from curator.registry import Registry
from curator.types import Floats, Ints, Scores

PENDING, UNUSABLE = -1, -2


@dataclass(frozen=True)
class Pool:
    """The selectable trials, sorted by content key so that the result is independent of manifest order."""

    scores: Scores
    confidence: Floats
    speech: Floats
    """The fraction of each trial that is detected as speech."""
    sides: Ints | None = None
    """Equal for the segments of one channel of one recording. None if every trial is a recording."""
    held_out_scores: Floats | None = None
    """`scores.values`, but from a fit without its recording for a trial that the model trained on."""

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class Labelled:
    """Previously selected pool trials, scored by the same model."""

    scores: Scores
    classes: Ints
    """A class index, `PENDING` (no usable label yet) or `UNUSABLE`."""
    sides: Ints | None = None
    held_out_scores: Floats | None = None
    """Both as in `Pool`."""


class Pick(NamedTuple):
    id: bytes
    """One of `pool.scores.ids`."""
    reason: str


class Selection(NamedTuple):
    picks: list[Pick]
    """In descending order of utility."""
    considered: int
    """The number of pool trials that the strategy evaluated. Large pools are subsampled."""


Strategy = Callable[[Pool, Labelled, int, np.random.Generator], Selection]
"""The budget is at least 1 and at most the pool's size."""

STRATEGIES: Registry[Strategy] = Registry(
    "strategy",
    "curator.strategies",
    {
        "frontier": "curator.selection.frontier:select_frontier",
        "random": "curator.selection.ranking:select_random",
        "lowest-confidence": "curator.selection.ranking:select_lowest_confidence",
        "lowest-score": "curator.selection.ranking:select_lowest_score",
        "remove-confident": "curator.selection.ranking:select_without_most_confident",
        "badge": "curator.selection.badge:select_badge",
        "herding": "curator.selection.herding:select_herding",
    },
)


def run_strategy(name: str, pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    """Run the strategy `name`, and check that it returns `min(budget, len(pool))` distinct trials of `pool`."""
    strategy, budget = STRATEGIES[name], min(budget, len(pool))
    if not budget:
        return Selection([], 0)
    selection = strategy(pool, labelled, budget, rng)
    ids = np.array([pick.id for pick in selection.picks], pool.scores.ids.dtype)
    rows = np.searchsorted(pool.scores.ids, ids).clip(max=len(pool) - 1)
    if len(ids) != budget or len(np.unique(ids)) != budget or (pool.scores.ids[rows] != ids).any():
        raise CuratorError(f"The strategy '{name}' did not return {budget} distinct trials of the pool.")
    return selection
