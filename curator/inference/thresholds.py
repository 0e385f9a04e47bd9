"""A model's operating threshold: given by the user, set by bona fide rejection, or fitted to the best labels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.held_out import read_held_out_bonafide_scores
from curator.inference.outputs import score_by_content_key, score_trials
from curator.labels import splits
from curator.labels.splits import LabelUnit
from curator.labels.state import read_label_state
from curator.metrics.detection import compute_balanced_threshold
from curator.metrics.intervals import compute_wilson_interval
from curator.metrics.rejection import MAX_REJECTION_RATE, find_rejection_threshold
from curator.models.base import Countermeasure
from curator.progress import log_info
from curator.store import annotations, catalog, lineage
from curator.store.database import Database
from curator.store.label_digest import compute_label_digest
from curator.store.lineage import ModelRecord, ThresholdDetails
from curator.types import BONAFIDE, CLASS_NAMES, Floats, Role

GIVEN_SOURCE, _POOL_SOURCE, _HELD_OUT_SOURCE = "given", "pool labels", "held-out bona fide"
_MAX_DEV_TRIALS_PER_CLASS = 500  # in whole recordings, scored to fit a threshold; limits loading time
_MAX_OTHER_TRIALS_PER_CLASS = 100  # the same for train trials and pool labels
_RANGE_SAMPLE_SIZE = 200  # pool trials scored to find the score range, without labels; limits loading time
_ANNOTATOR_BIAS_TOLERANCE = 0.2  # a gap between the two error rates that annotator bias can cause; a heuristic


def build_given_threshold(threshold: float) -> ThresholdDetails:
    if not math.isfinite(threshold):
        raise CuratorError(f"threshold={threshold} is invalid. Give a finite number on the model's score scale.")
    return {"value": threshold, "source": GIVEN_SOURCE}


def fit_threshold(context: Context, model: Countermeasure, *, is_pool_trained: bool) -> ThresholdDetails:
    """Set `model.threshold`, and return the entry for the model's record.

    If `is_pool_trained`, training on pool labels has already placed the threshold, and only dev data may move it.
    """
    basis = _read_data_version(context.db)
    if len(bonafide := read_held_out_bonafide_scores(context, model)):
        return _fit_to_rejection_rate(context, model, bonafide) | {"basis": basis}
    source = _fit_to_labels(context, model, is_pool_trained) or _fit_to_score_range(context, model) or "its own"
    return {"value": model.threshold, "source": source, "basis": basis}


def apply_threshold(context: Context, record: ModelRecord, model: Countermeasure) -> ModelRecord:
    """Set `model.threshold` from `record`. A fitted threshold is refitted if the labelled data has changed."""
    stored = record.details.get("threshold")
    if stored and (stored["source"] == GIVEN_SOURCE or stored.get("basis") == _read_data_version(context.db)):
        model.threshold = stored["value"]
        return record
    threshold = fit_threshold(context, model, is_pool_trained=bool(record.details.get("labels")))
    return store_threshold(context.db, record, threshold)


def store_threshold(db: Database, record: ModelRecord, threshold: ThresholdDetails) -> ModelRecord:
    updated = replace(record, details=record.details | {"threshold": threshold})
    with db.write() as tx:
        lineage.set_details(tx, record.name, updated.details)
    return updated


def _fit_to_rejection_rate(context: Context, model: Countermeasure, held_out: Floats) -> ThresholdDetails:
    """Keep a probe's threshold of 0, unless it rejects significantly more of dev's bona fide speech than the limit."""
    source, bonafide, model.threshold = _HELD_OUT_SOURCE, held_out, 0.0
    dev = _score_units_by_class(context, model, _sample_units(context, "dev", _MAX_DEV_TRIALS_PER_CLASS))[0]
    if len(dev) and compute_wilson_interval(int((dev <= 0).sum()), len(dev)).low > MAX_REJECTION_RATE:
        source, bonafide, model.threshold = "dev", dev, find_rejection_threshold(dev, MAX_REJECTION_RATE)
    count = int((bonafide <= model.threshold).sum())
    low, high = compute_wilson_interval(count, len(bonafide))
    return {
        "value": model.threshold,
        "source": source,
        "rejected": count / len(bonafide),
        "low": low,
        "high": high,
        "recordings": len(bonafide),
    }


def _fit_to_labels(context: Context, model: Countermeasure, is_pool_trained: bool) -> str | None:
    """Fit to the first source that has both classes, and return its name."""
    for source, units in _iter_label_sources(context, is_pool_trained):
        bonafide, spoof = _score_units_by_class(context, model, units)
        if len(bonafide) and len(spoof):
            tolerance = _ANNOTATOR_BIAS_TOLERANCE if source == _POOL_SOURCE else 0.0
            model.threshold = compute_balanced_threshold(bonafide, spoof, model.threshold, tolerance=tolerance)
            return source
    return None


def _score_units_by_class(context: Context, model: Countermeasure, units: list[LabelUnit]) -> tuple[Floats, Floats]:
    """Return the scores of the bona fide and of the spoofed `units` that can be scored."""
    values = splits.compute_unit_scores(units, score_by_content_key(context, model, list(chain(*units))))
    is_bonafide, is_scored = splits.get_class_indices([unit[0] for unit in units]) == BONAFIDE, ~np.isnan(values)
    return values[is_bonafide & is_scored], values[~is_bonafide & is_scored]


def _iter_label_sources(context: Context, is_pool_trained: bool) -> Iterator[tuple[str, list[LabelUnit]]]:
    """Yield each source's name and labels lazily, in order of preference."""
    yield "dev", _sample_units(context, "dev", _MAX_DEV_TRIALS_PER_CLASS)
    if is_pool_trained:
        return
    yield "train", _sample_units(context, "train", _MAX_OTHER_TRIALS_PER_CLASS)
    with context.db.read() as tx:
        annotated = splits.load_annotated_trials(context, tx, read_label_state(context, tx))
    yield _POOL_SOURCE, [[trial] for trial in splits.sample_per_class(annotated, _MAX_OTHER_TRIALS_PER_CLASS)]


def _sample_units(context: Context, role: Role, trial_count: int) -> list[LabelUnit]:
    """Sample whole manifest rows of each class. A sample of segments could lose a call's only spoofed one."""
    with context.db.read() as tx:
        units = splits.group_into_label_units(context.catalog.list_with_role(tx, role))
    units.sort(key=lambda unit: unit[0].content_key)
    by_class = ([unit for unit in units if unit[0].label == label] for label in CLASS_NAMES)
    return [unit for members in by_class for unit in splits.take_whole_units(members, trial_count)]


def _fit_to_score_range(context: Context, model: Countermeasure) -> str | None:
    """Move a threshold outside the range of a single-output model's scores, such as 0 to 100, to its midpoint."""
    if model.output != "score":
        return None
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, catalog.sample_pool_ids(tx, _RANGE_SAMPLE_SIZE))
    values = score_trials(context, model, trials)[0].values
    if not len(values) or values.min() < model.threshold < values.max():
        return None
    model.threshold = float(values.min() + values.max()) / 2
    log_info(
        f"This model's scores range from {values.min():.4g} to {values.max():.4g}, so its threshold is "
        f"{model.threshold:.4g} until there are labels. `curator model import --threshold` sets another."
    )
    return "score range"


def _read_data_version(db: Database) -> list[list[int]]:
    """Return numbers that change whenever the data that a threshold is fitted to may have changed."""
    with db.read() as tx:
        sets = catalog.list_sets(tx)
        counts = [[info.id, info.bonafide, info.spoof] for info in sets if info.role in ("dev", "train")]
        if not any(bonafide and spoof for _, bonafide, spoof in counts):
            counts.append([sum(info.trials for info in sets), annotations.count_annotations(tx)])
        return [*counts, [compute_label_digest(tx, ["dev", "train"])]]
