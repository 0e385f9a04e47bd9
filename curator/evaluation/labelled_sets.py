"""`evaluate`: a model's error on labelled sets, with caveats. The report uses the same functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.measures import (
    Evaluation,
    EvaluationOptions,
    evaluate_rows,
    get_recording_key,
    get_speaker,
    to_score_arrays,
)
from curator.evaluation.operating_points import (
    RANDOM_SAMPLE,
    LabelledScores,
    score_labelled_pool,
    score_labelled_sets,
    score_reference_set,
)
from curator.evaluation.pool_labels import score_pool_labels
from curator.evaluation.scoring import score_recordings
from curator.evaluation.summary import describe_evaluation_inputs, store_evaluation
from curator.evaluation.window_scores import load_window_head
from curator.inference import stored_models
from curator.labels.splits import resolve_evaluation_sets
from curator.labels.state import LabelState, read_label_state
from curator.learners.baselines import ComparedModel, read_compared_model
from curator.manifests.scores import ScoreRow
from curator.metrics.calibration import fit_calibration
from curator.models.base import Countermeasure
from curator.progress import format_count
from curator.store import catalog, lineage
from curator.store.catalog import SetInfo
from curator.store.database import Transaction
from curator.trials.leakage import compute_leakage_mask
from curator.types import BONAFIDE, CLASS_NAMES, Floats, Trial

_CALIBRATION_FOLDS = 10  # The conventional fold count for cross-validation.
_MIN_SAMPLE_PER_CLASS = 5  # Heuristic: a smaller random sample is not preferred to all of the pool's labels.


def list_evaluation_sets(context: Context) -> list[str]:
    """Return the names that can be evaluated. The first is the default of `evaluate`."""
    with context.db.read() as tx:
        sets, label_state = catalog.list_sets(tx), read_label_state(context, tx)
        pools = _list_labelled_pools(context, tx, sets, label_state)
    names = []
    for role in ("test", "dev"):
        members = [info for info in sets if info.role == role and info.bonafide + info.spoof]
        names += [", ".join(info.name for info in members)] * (len(members) > 1)
        names += [info.name for info in members if len(members) == 1 or (info.bonafide and info.spoof)]
    sample_labels = list(map(label_state.get_label, label_state.random_sample_keys))
    sample_size = min(map(sample_labels.count, CLASS_NAMES))
    position = 0 if sample_size >= _MIN_SAMPLE_PER_CLASS else len(pools)
    return names + pools[:position] + [RANDOM_SAMPLE] * bool(sample_size) + pools[position:]


def _list_labelled_pools(context: Context, tx: Transaction, sets: Sequence[SetInfo], state: LabelState) -> list[str]:
    """Return the joint name of the pool sets that have labels, if those include both classes."""
    labels = {consensus.label for consensus in state.consensus.values()} | {"spoof" for _ in state.bags}
    if not labels >= set(CLASS_NAMES):
        return []
    labelled_sets = {trial.set for trial in context.catalog.find_by_column(tx, "content", state.labelled_keys)}
    names = [info.name for info in sets if info.role == "pool" and info.name in labelled_sets]
    return [", ".join(names)] if names else []


def evaluate_sets(
    context: Context,
    set_names: Sequence[str],
    model_name: str | None,
    *,
    windows: bool = False,
    **options: Unpack[EvaluationOptions],
) -> tuple[Evaluation, LabelledScores]:
    """Return the result that `evaluate` and the report show, and its scores. The default one is kept for `status`."""
    record, model = stored_models.load_stored_model(context, model_name)
    with context.db.read() as tx:
        inputs, is_active = describe_evaluation_inputs(context, tx), record.name == lineage.get_active_name(tx)
    compared, by_recording = read_compared_model(context, record.name, model), options.get("by_recording", False)
    scored = compute_held_out_scores(context, set_names, compared, by_recording=by_recording, windows=windows)
    options["by_recording"] = by_recording or scored.by_recording
    reference = score_reference_set(context, record.name, model)
    calibrate_rows = _build_cross_calibration(reference) if reference else None
    result = evaluate_rows(scored.rows, threshold=model.threshold, calibrate_rows=calibrate_rows, **options)
    result = replace(
        result,
        set=scored.set,
        model=record.name,
        calibrated_on=reference.set if reference and calibrate_rows else None,
        trained_on=scored.trained_on_count,
        left_out=scored.excluded_count,
        notes=scored.notes + result.notes,
    )
    if is_active and not (by_recording or options.get("subset")) and [scored.set] == list_evaluation_sets(context)[:1]:
        store_evaluation(context, result, inputs)
    if windows and not result.by_recording and any(trial.name != trial.parent for trial in scored.trials):
        result.notes.append("`predict` also scores windows within segments. To measure that, pass --by-recording.")
    return result, scored


def compute_held_out_scores(
    context: Context,
    set_names: Sequence[str],
    compared: ComparedModel,
    *,
    by_recording: bool = False,
    windows: bool = False,
) -> LabelledScores:
    """Score the named sets, or the default ones, and add notes on whatever biases the result.

    `windows` applies only with `by_recording`, and not to the pool, whose windows have no cross-fitted scores.
    """
    with context.db.read() as tx:
        roles = {info.name: info.role for info in catalog.list_sets(tx)}
    # An evaluation of several sets is named "a, b", and can be requested by that name.
    requested = set_names or list_evaluation_sets(context)[:1]
    names = [part for name in requested for part in ([name] if name in roles else name.split(", "))]
    sets = [] if names == [RANDOM_SAMPLE] and RANDOM_SAMPLE not in roles else resolve_evaluation_sets(context, names)
    if any(info.role != "pool" for info in sets):
        if pool := next((info for info in sets if info.role == "pool"), None):
            raise CuratorError(
                f"Evaluate the pool '{pool.name}' alone: its scores are cross-fitted, unlike a dev set's."
            )
        scored = score_labelled_sets(context, compared.model, sets)
        train_set_count = sum(roles[trial.set] == "train" for trial in scored.trials)
        trained_on_count, notes = _check_training_overlap(context, compared, scored.trials, train_set_count)
        if windows and by_recording:
            scored = _include_window_scores(context, compared.model, scored)
        reason = "could not be read or scored, and are left out. `curator check` lists missing and damaged files"
    else:
        scored = (
            score_pool_labels(context, compared, sets, by_recording=by_recording)
            if sets
            else score_labelled_pool(context, compared)
        )
        trained_on_count, notes = 0, list(scored.notes)
        reason = "are left out: the model trained on them and was not cross-fitted, or could not score them"
    if excluded_count := scored.excluded_count:
        unit, count = ("recordings", len(scored.rows)) if scored.by_recording else ("trials", len(scored.trials))
        notes.append(f"{excluded_count:,} of the {excluded_count + count:,} labelled {unit} {reason}.")
    if not scored.rows:
        raise CuratorError(
            " ".join(notes)
            or f"There are no labels in {', '.join(names)}. Add a labelled set with `curator add FILE --to dev`, "
            "or label some of the pool: `curator select --budget 100`, or `curator label FILE`."
        )
    if untrusted_count := scored.untrusted_count:
        notes.append(f"Listeners gave {untrusted_count:,} of these labels, and their mistakes count as the model's.")
    return replace(scored, notes=notes, trained_on_count=trained_on_count)


def _include_window_scores(context: Context, model: Countermeasure, scored: LabelledScores) -> LabelledScores:
    """Give every row the score that `predict` gives its recording, if `model` has a window head."""
    if not scored.rows or not (head := load_window_head(context, model)):
        return scored
    scores = score_recordings(context, model, head, scored.trials)
    rows = [replace(row, score=scores[row.attributes["set"], row.attributes["recording"]]) for row in scored.rows]
    return replace(scored, rows=rows)


def _check_training_overlap(
    context: Context, compared: ComparedModel, trials: list[Trial], train_set_count: int
) -> tuple[int, list[str]]:
    """Return how many of `trials` share a recording with the training data, and a note on any overlap."""
    with context.db.read() as tx:
        training_trials = context.catalog.find_by_column(tx, "content", compared.training_labels)
    digests = {trial.digest for trial in training_trials}
    total, consequence = format_count(len(trials), "trial"), "the results are optimistic"
    if overlap_count := sum(trial.digest in digests for trial in trials):
        return overlap_count, [f"The model trained on {overlap_count:,} of these {total}, so {consequence}."]
    if train_set_count:
        return 0, [f"{train_set_count:,} of these {total} are in a train set. If it trained the model, {consequence}."]
    speaker_notes = _check_shared_speakers(context, trials, training_trials)
    ids = {trial.content_key: trial.id for trial in training_trials if not trial.problem}.values()
    if leaked_count := int(compute_leakage_mask(context, ids).sum()):
        copies = format_count(leaked_count, "dev or test trial")
        return 0, [f"The model trained on copies of {copies}, so {consequence}.", *speaker_notes]
    return 0, speaker_notes


def _check_shared_speakers(context: Context, trials: list[Trial], training_trials: list[Trial]) -> list[str]:
    """Return a note if the `speaker` column of `trials` names speakers of the train sets or of `training_trials`."""
    if not (speakers := set(map(get_speaker, (trial.attributes for trial in trials))) - {""}):
        return []
    with context.db.read() as tx:
        training_trials = training_trials + context.catalog.list_with_role(tx, "train")
    if not (shared := speakers.intersection(get_speaker(trial.attributes) for trial in training_trials)):
        return []
    return [
        f"{len(shared):,} of these {format_count(len(speakers), 'speaker')} also appear in "
        "the training data, so the results are optimistic for new speakers."
    ]


def _build_cross_calibration(reference: LabelledScores) -> Callable[[Sequence[ScoreRow]], Floats] | None:
    """Return a function that calibrates each row without its recording's fold, or None if `reference` is too small."""
    recordings = sorted({(row.label or "", get_recording_key(row)) for row in reference.rows})
    fold_by_recording = {recording: index % _CALIBRATION_FOLDS for index, (_, recording) in enumerate(recordings)}
    folds = np.array([fold_by_recording[get_recording_key(row)] for row in reference.rows])
    class_masks = reference.classes == BONAFIDE, reference.classes != BONAFIDE
    if min(len(set(folds[mask])) for mask in class_masks) < 2:
        return None

    def calibrate_rows(rows: Sequence[ScoreRow]) -> Floats:
        ratios = to_score_arrays(rows)[0]
        row_folds = np.array([fold_by_recording.get(get_recording_key(row), -1) for row in rows])
        for fold in np.unique(row_folds):
            calibration = fit_calibration(*(reference.scores[mask & (folds != fold)] for mask in class_masks))
            ratios[row_folds == fold] = calibration(ratios[row_folds == fold])
        return ratios

    return calibrate_rows
