"""Measuring several models on the same labelled trials, none of which any of them trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.operating_points import RANDOM_SAMPLE
from curator.inference.stored_models import load_stored_model
from curator.labels import splits
from curator.learners import validation_sets
from curator.learners.baselines import read_compared_model
from curator.learners.validation_sets import ValidationSet
from curator.metrics.detection import compute_eer
from curator.metrics.intervals import Interval, compute_eer_interval, estimate_eer_change
from curator.progress import log_info, suppress_duplicate_logs
from curator.store import catalog
from curator.types import BONAFIDE, Bools, Floats, Ints

_MIN_POOL_UNITS_PER_CLASS = 5  # an EER on fewer pool labels says nothing; a heuristic


@dataclass(frozen=True)
class ModelMeasurement:
    eer: float
    eer_interval: Interval
    set: str
    trials: int
    better_than_active: bool
    """The paired 95 % interval of the EER difference excludes 0."""


def measure_models(context: Context, names: Sequence[str], active_name: str | None) -> dict[str, ModelMeasurement]:
    """Use the first set on which all the models can be measured, or else the set that covers the most."""
    best: dict[str, ModelMeasurement] = {}
    with suppress_duplicate_logs():
        for labelled in _iter_labelled_sets(context):
            best = max(best, _measure_on_set(context, labelled, names, active_name), key=len)
            if len(best) == len(names) or (best and labelled.role == "dev"):
                break
    return best


def _iter_labelled_sets(context: Context) -> Iterator[ValidationSet]:
    with context.db.read() as tx:
        dev_sets = [info for info in catalog.list_sets(tx) if info.role == "dev"]
        dev = [trial for trial in context.catalog.list_in_sets(tx, dev_sets) if trial.label]
    yield ValidationSet(", ".join(info.name for info in dev_sets), splits.group_into_label_units(dev), "dev")
    data = splits.load_training_data(context)
    yield ValidationSet(RANDOM_SAMPLE, [[trial] for trial in data.annotated if trial.content_key in data.random_sample])
    yield from validation_sets.build_pool_label_sets(validation_sets.limit_validation_labels(data), [])


def _measure_on_set(
    context: Context, labelled: ValidationSet, names: Sequence[str], active_name: str | None
) -> dict[str, ModelMeasurement]:
    first_trials = [unit[0] for unit in labelled.units]
    classes, min_count = (
        splits.get_class_indices(first_trials),
        1 if labelled.role == "dev" else _MIN_POOL_UNITS_PER_CLASS,
    )

    def is_large_enough(mask: Bools) -> bool:
        return bool(np.bincount(classes[mask], minlength=2).min() >= min_count)

    scores_by_model: dict[str, Floats] = {}
    is_common = np.ones(len(classes), bool)
    for name in names if is_large_enough(is_common) else ():
        try:
            compared = read_compared_model(context, name, load_stored_model(context, name)[1])
            held_out = compared.compute_held_out_scores(context, labelled.trials)
        except CuratorError as error:
            log_info(f"Cannot evaluate '{name}'. {error}")
            continue
        scores = splits.compute_unit_scores(labelled.units, held_out)
        if is_large_enough(is_common & ~np.isnan(scores)):
            scores_by_model[name], is_common = scores, is_common & ~np.isnan(scores)
    if not scores_by_model:
        return {}
    common = {name: scores[is_common] for name, scores in scores_by_model.items()}
    groups = splits.compute_recording_groups(first_trials)[is_common]
    return {
        name: _measure_model(labelled.name, scores, common.get(active_name or ""), classes[is_common], groups)
        for name, scores in common.items()
    }


def _measure_model(
    set_name: str, scores: Floats, active_scores: Floats | None, classes: Ints, groups: Ints
) -> ModelMeasurement:
    eer = compute_eer(scores[classes == BONAFIDE], scores[classes != BONAFIDE])
    is_better = (
        active_scores is not None and estimate_eer_change(active_scores, scores, classes, groups).interval.high < 0
    )
    return ModelMeasurement(eer, compute_eer_interval(scores, classes, groups), set_name, len(scores), is_better)
