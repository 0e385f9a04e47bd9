"""Checking a model's declared class order against labelled data."""

import math
from collections.abc import Iterable

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import score_trials
from curator.labels.splits import get_class_indices, has_both_classes, load_annotated_trials, sample_per_class
from curator.labels.state import read_label_state
from curator.metrics.detection import compute_auroc
from curator.models.base import Countermeasure
from curator.store.lineage import ModelRecord, PolarityDetails, format_reversed_roles
from curator.types import BONAFIDE, Role, Trial

_TRIALS_PER_CLASS = 100  # scored from each role; limits loading time
_MIN_AUROC_DISTANCE = 0.15  # from 0.5, for a set to count as evidence, if also two standard errors; a heuristic
_ALL_ROLES: tuple[Role, ...] = ("train", "dev", "pool", "test")


def check_polarity(context: Context, model: Countermeasure, *, trust: bool) -> PolarityDetails | None:
    """Raise if some labelled data contradicts the class order and none confirms it, unless `trust`.

    A model can fail on one domain, so one role that confirms the order outweighs the others. Returns None if no
    labels are evidence either way.
    """
    if not model.is_user_declared:
        return None
    aurocs = _measure_aurocs(context, model, _ALL_ROLES)
    if not trust:
        _reject_reversed(aurocs)
    if not aurocs and not trust:
        return None
    return {"aurocs": aurocs, "trusted": trust}


def check_stored_polarity(context: Context, record: ModelRecord, model: Countermeasure) -> None:
    """Check a model that was imported before any labels. Only train and dev can reject it: pool labels may be wrong."""
    if not model.is_user_declared or "source" not in record.details or "polarity" in record.details:
        return
    aurocs = _measure_aurocs(context, model, ("train", "dev"))
    if aurocs and max(aurocs.values()) < 0.5:
        _reject_reversed(aurocs | _measure_aurocs(context, model, ("pool", "test")))


def _reject_reversed(aurocs: dict[str, float]) -> None:
    if aurocs and max(aurocs.values()) < 0.5:
        raise CuratorError(
            f"The model looks reversed: {format_reversed_roles(aurocs)}. Import it with the other --bonafide-is, "
            "or with --trust-polarity if its class order is right."
        )


def _measure_aurocs(context: Context, model: Countermeasure, roles: Iterable[Role]) -> dict[str, float]:
    """Return the AUROC on each of `roles` where it differs clearly from chance."""
    aurocs = {}
    for role in roles:
        if not has_both_classes(trials := sample_per_class(_load_labelled_trials(context, role), _TRIALS_PER_CLASS)):
            continue
        scores, scored = score_trials(context, model, trials)
        is_bonafide = get_class_indices(scored) == BONAFIDE
        bonafide, spoof = scores.values[is_bonafide], scores.values[~is_bonafide]
        if len(bonafide) and len(spoof):
            standard_error = math.sqrt((len(scored) + 1) / (12 * len(bonafide) * len(spoof)))
            if abs((auroc := compute_auroc(bonafide, spoof)) - 0.5) > max(_MIN_AUROC_DISTANCE, 2 * standard_error):
                aurocs[str(role)] = float(auroc)
    return aurocs


def _load_labelled_trials(context: Context, role: Role) -> list[Trial]:
    with context.db.read() as tx:
        if role == "pool":
            return load_annotated_trials(context, tx, read_label_state(context, tx))
        return context.catalog.list_with_role(tx, role)
