"""Applies a round's filters to the pool: which trials are selectable, and how many from each group."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import TrialKeys, score_by_content_key
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_stored_model
from curator.models.base import Countermeasure
from curator.rounds.filters import PoolFilters
from curator.store.arrays import find_keys, to_key_array
from curator.trials.columns import read_column_table
from curator.types import Bools, Ints, Trial


@dataclass(frozen=True)
class GroupQuota:
    """The state of one `--max-per` option."""

    groups: Ints
    """Each pool row's group index. Group 0 is the rows with an empty cell, and is unlimited."""
    remaining_counts: Ints


@dataclass(frozen=True)
class SelectionScope:
    """The rows of a pool index that a wave may select."""

    index: PoolIndex
    allowed: Bools
    quotas: list[GroupQuota]

    def consume_quota(self, row: int) -> None:
        for quota in self.quotas:
            quota.remaining_counts[quota.groups[row]] -= 1

    def is_eligible(self, rows: int | slice = slice(None)) -> Any:
        within_quotas = (quota.remaining_counts[quota.groups[rows]] > 0 for quota in self.quotas)
        return np.logical_and.reduce([self.allowed[rows], *within_quotas])


def build_scope(
    context: Context,
    index: PoolIndex,
    filters: PoolFilters,
    queued: Collection[str] = (),
    *,
    model: Countermeasure | None = None,
) -> SelectionScope:
    """`queued` is the content keys already in the round, which count against its quotas. `model` gives `score`."""
    allowed = np.full(len(index.trial_keys), not filters)
    if not filters:
        return SelectionScope(index, allowed, [])
    score_trials = partial(score_with_model, context, model)
    table = read_column_table(context, filters.sets, filters.where, score_trials, list(filters.max_per))
    keys, cells = TrialKeys(np.array(table.ids, int), to_key_array(table.content_keys)), table.cells
    rows = find_keys(index.trial_keys.keys, keys.keys)
    # Reversed, so that the first duplicate is assigned last.
    matches = np.flatnonzero(table.passes_conditions & (rows >= 0))[::-1]
    if not len(matches):
        raise CuratorError(f"No pool trial passes {' '.join(filters.to_settings()['filters'])}.")
    rows, ids, quotas = rows[matches], index.trial_keys.ids.copy(), []
    ids[rows], allowed[rows] = keys.ids[matches], True
    for column, limit in filters.max_per.items():
        if limit < 1:
            raise CuratorError(f"--max-per {column}={limit} would pick nothing. Give a limit of at least 1.")
        group_indices, groups = {"": 0}, np.zeros(len(allowed), int)
        groups[rows] = [group_indices.setdefault(cells[column][match], len(group_indices)) for match in matches]
        quotas.append(GroupQuota(groups, np.append(len(allowed) + 1, np.full(len(group_indices) - 1, limit))))
    scope = SelectionScope(replace(index, trial_keys=TrialKeys(ids, index.trial_keys.keys)), allowed, quotas)
    for row in index.find_rows(queued):
        if row >= 0:
            scope.consume_quota(int(row))
    return scope


def score_with_model(context: Context, model: Countermeasure | None, trials: Sequence[Trial]) -> dict[str, float]:
    """Return the values of the `score` column by content key. `model` defaults to the active one."""
    return score_by_content_key(context, model or load_stored_model(context)[1], trials)
