"""The first few trials of a large round, which annotators start on while the pool is encoded for the others."""

from dataclasses import replace

import numpy as np

from curator.context import Context
from curator.inference.pool import PoolIndex
from curator.labels.state import read_label_state
from curator.models.base import Countermeasure
from curator.rounds.filters import PoolFilters
from curator.rounds.initial_design import is_design_budget
from curator.rounds.picks import select_trials
from curator.rounds.scope import build_scope
from curator.rounds.waves import enqueue_trials, get_taken_classes
from curator.store import rounds
from curator.types import Round

_BUDGET_FRACTION = 0.05  # heuristic: enough tasks to last the encoding, and too few to change the round's value
_CANDIDATES_PER_PICK = 20  # time limit: pool trials scored for each early pick


def open_round_with_early_wave(context: Context, planned: Round, model: Countermeasure) -> Round | None:
    """Store `planned` with picks from a uniform sample, by the CM alone. Return None if the round needs none."""
    size = int(_BUDGET_FRACTION * planned.budget)
    is_designed = is_design_budget(planned.settings["strategy"], planned.budget - size)
    if not (size and is_designed and model.takes_audio) or model.has_frozen_features:
        return None
    scope = build_scope(context, PoolIndex.read(context), PoolFilters.from_settings(planned.settings), model=model)
    taken = get_taken_classes(read_label_state(context))
    if scope.allowed.sum() - len(taken) <= _CANDIDATES_PER_PICK * size:
        return None
    sample = replace(scope, allowed=scope.allowed & (np.cumsum(scope.allowed) <= _CANDIDATES_PER_PICK * size))
    plan = select_trials(context, planned.model, model, sample, taken, size, planned.seed)
    with context.db.write() as tx:
        labels = read_label_state(context, tx)  # labels may have arrived during selection
        if not (trials := [pick for pick in plan.selected_trials if pick.trial.content_key not in labels.consensus]):
            return None
        round_ = rounds.open_round(tx, planned, {})
        enqueue_trials(tx, labels, round_, planned.model, trials)
    return round_
