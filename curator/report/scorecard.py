"""Results of the active model and its ancestors on each evaluation set, identical to those of `evaluate`."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.labelled_sets import compute_held_out_scores, evaluate_sets, list_evaluation_sets
from curator.evaluation.measures import Evaluation, GroupMetrics, compute_eer_change_interval
from curator.evaluation.operating_points import LabelledScores
from curator.inference import stored_models
from curator.learners.baselines import read_compared_model
from curator.metrics.intervals import Interval
from curator.store import catalog, lineage
from curator.store.lineage import ModelRecord

_MAX_MODELS = 6  # Resource limit on the evaluated ancestors, which are evenly spaced.
_STANDARD_COLUMNS = ("attack", "channel", "codec", "compression", "source", "language")
_IDENTITY_COLUMNS = ("set", "recording")
_MAX_STANDARD_VALUES = 200  # Display limit on the distinct values of a standard breakdown column.
_MAX_OTHER_VALUES = 12  # Display limit on the distinct values of any other breakdown column.
_MAX_COLUMNS = 6  # Display limit on the breakdowns of one set.
_MIN_MEDIAN_GROUP_SIZE = 2  # A column is not broken down if most of its groups are single trials.


@dataclass(frozen=True)
class ModelResult:
    """One model's result on one set."""

    name: str
    label_count: int
    """The number of pool labels that the model trained on."""
    evaluation: Evaluation
    scores: LabelledScores


@dataclass(frozen=True)
class GroupResult:
    name: str
    metrics: GroupMetrics
    first_eer: float | None
    """The EER of the earliest ancestor, if there is one."""


@dataclass(frozen=True)
class SetResults:
    name: str
    is_pool: bool
    """Whether the labels are the pool's own, and the scores cross-fitted."""
    models: list[ModelResult]
    """Oldest first; the last is the active model. An ancestor that cannot score the set is omitted."""
    change: Interval | None
    """The EER change from the first model to the last."""
    breakdowns: dict[str, list[GroupResult]]
    """The groups of each column, by descending EER."""
    sparse_columns: list[str]
    """The standard columns that have too few trials for a breakdown."""

    @property
    def current(self) -> Evaluation:
        return self.models[-1].evaluation

    @property
    def unit(self) -> str:
        """What one row of the set's scores stands for."""
        scores = self.models[-1].scores
        return "call" if scores.by_recording or len(scores.trials) > len(scores.rows) else "trial"


@dataclass(frozen=True)
class Scorecard:
    sets: list[SetResults]
    """The first is the default set of `evaluate`, unless that is in `failures`."""
    failures: dict[str, str]
    """The error message of each set that could not be evaluated."""


def build_scorecard(context: Context) -> Scorecard:
    scorecard = Scorecard([], {})
    with context.db.read() as tx:
        if not (active_name := lineage.get_active_name(tx)):
            return scorecard
        ancestry = [record for record in lineage.get_ancestry(tx, active_name)[::-1] if not record.is_removed]
        pool_names = {info.name for info in catalog.list_sets(tx) if info.role == "pool"}
    records = [
        ancestry[index] for index in np.unique(np.linspace(0, len(ancestry) - 1, _MAX_MODELS).round().astype(int))
    ]
    for set_name in list_evaluation_sets(context):
        try:
            scorecard.sets.append(_evaluate_set(context, set_name, records, pool_names))
        except CuratorError as error:
            scorecard.failures[set_name] = str(error)
    return scorecard


def _evaluate_set(context: Context, set_name: str, records: list[ModelRecord], pool_names: set[str]) -> SetResults:
    """The last of `records` is the active model: it determines the columns, and must not fail."""
    active = read_compared_model(context, records[-1].name, stored_models.load_stored_model(context)[1])
    scores = compute_held_out_scores(context, [set_name], active)
    columns, sparse_columns = _choose_breakdown_columns(scores)

    def evaluate_record(record: ModelRecord) -> ModelResult:
        result = evaluate_sets(context, [set_name], record.name, by=columns)
        return ModelResult(record.name, record.details.get("labels", 0), *result)

    last, models = evaluate_record(records[-1]), []
    for record in records[:-1]:
        with suppress(CuratorError):
            models.append(evaluate_record(record))
    breakdowns = {}
    for column in columns:
        first_groups = models[0].evaluation.breakdown[column] if models else {}
        groups = [
            GroupResult(name, metrics, first_groups[name].eer if name in first_groups else None)
            for name, metrics in last.evaluation.breakdown[column].items()
        ]
        if groups:
            breakdowns[column] = sorted(groups, key=lambda group: -group.metrics.eer)
    change = compute_eer_change_interval(models[0].scores.rows, last.scores.rows) if models else None
    return SetResults(set_name, scores.trials[0].set in pool_names, [*models, last], change, breakdowns, sparse_columns)


def _choose_breakdown_columns(scores: LabelledScores) -> tuple[list[str], list[str]]:
    """Return the columns that have few distinct values, the standard ones first, and those with too few trials."""
    sizes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for row in scores.rows:
        for column, value in row.attributes.items():
            sizes[column][value] += 1
    standard = [name for name in _STANDARD_COLUMNS if 1 < len(sizes.get(name, ())) <= _MAX_STANDARD_VALUES]
    others = [name for name, groups in sizes.items() if 1 < len(groups) <= _MAX_OTHER_VALUES]
    columns = [
        name
        for name in dict.fromkeys(standard + others)
        if name not in _IDENTITY_COLUMNS and np.median(list(sizes[name].values())) >= _MIN_MEDIAN_GROUP_SIZE
    ]
    return columns[:_MAX_COLUMNS], [name for name in standard if name not in columns]
