"""Loading, naming and registering the workspace's models."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from curator.context import Context
from curator.errors import CuratorError
from curator.inference import thresholds
from curator.inference.outputs import score_trials
from curator.inference.polarity import check_stored_polarity
from curator.labels.splits import get_class_indices
from curator.models.base import Countermeasure
from curator.models.hardware import select_device
from curator.models.serialization import load_model, save_model
from curator.store import lineage
from curator.store.lineage import ModelDetails, ModelRecord
from curator.types import Floats, Ints, Trial

_NAME_PATTERN = re.compile(r"\w[\w.-]{0,79}")


def move_to_inference_device(context: Context, model: Countermeasure) -> Countermeasure:
    compute = context.config.compute
    return model.to(select_device("cpu" if compute.engine == "ray" else compute.device)).eval().requires_grad_(False)


def load_root_ancestor(context: Context, name: str) -> Countermeasure:
    """Load the nearest imported ancestor of the model `name`, or else its oldest. Removed models are skipped."""
    with context.db.read() as tx:
        ancestry = [record for record in lineage.get_ancestry(tx, name) if not record.is_removed]
    root = next((record for record in ancestry if "source" in record.details), ancestry[-1])
    return load_model(context.get_model_path(root.name), trust_code=True)


def load_stored_model(context: Context, name: str | None = None) -> tuple[ModelRecord, Countermeasure]:
    """Load the model `name`, by default the active one, with its current threshold."""
    with context.db.read() as tx:
        record = lineage.find_model(tx, name)
    model = move_to_inference_device(context, load_model(context.get_model_path(record.name), trust_code=True))
    check_stored_polarity(context, record, model)
    return thresholds.apply_threshold(context, record, model), model


def set_threshold(context: Context, name: str, threshold: float) -> ModelRecord:
    with context.db.read() as tx:
        record = lineage.find_model(tx, name)
    return thresholds.store_threshold(context.db, record, thresholds.build_given_threshold(threshold))


def score_labelled_trials(context: Context, model: Countermeasure, trials: list[Trial]) -> tuple[Floats, Ints]:
    """Return the scores and the class indices of those `trials` that have a label."""
    scores, scored = score_trials(context, model, [trial for trial in trials if trial.label])
    return scores.values, get_class_indices(scored)


def resolve_model_name(context: Context, name: str | None, default: str) -> str:
    """Return `name` if it is valid and unused. For None, derive an unused name from `default`."""
    with context.db.read() as tx:
        used_names = {record.name.lower() for record in lineage.list_models(tx)}
    if name is not None:
        if not _NAME_PATTERN.fullmatch(name):
            raise CuratorError(
                f"The model name '{name}' is invalid. Use up to 80 letters, digits, '.', '_' and '-', "
                "and start with a letter or digit."
            )
        if name.lower() in used_names:
            raise CuratorError(f"There is already a model '{name}'. Choose another name.")
        return name
    stem = re.sub(r"[^\w.-]+", "-", default).strip(".-")[:70] or "model"
    candidates = [stem, *(f"{stem}-{number}" for number in range(2, len(used_names) + 3))]
    return next(candidate for candidate in candidates if candidate.lower() not in used_names)


def register_model(
    context: Context,
    model: Countermeasure,
    name: str,
    details: ModelDetails,
    *,
    activate: bool,
    parent: str | None = None,
    recipe: str | None = None,
    labels: Iterable[tuple[str, str | None, float]] = (),
    threshold: float | None = None,
) -> ModelRecord:
    """Save the model's file, then its row. A file without a row is harmless, and a retry overwrites it."""
    if threshold is None:
        stored = thresholds.fit_threshold(context, model, is_pool_trained=bool(details.get("labels")))
    else:
        stored = thresholds.build_given_threshold(threshold)
    model.threshold, details = stored["value"], details | {"threshold": stored}
    save_model(model, context.get_model_path(name))
    record = ModelRecord(name, model.kind, model.fingerprint, parent, datetime.now(UTC), recipe, details)
    with context.db.write() as tx:
        lineage.add_model(tx, record, labels)
        if activate:
            lineage.set_active_model(tx, name)
    return record
