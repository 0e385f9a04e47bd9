"""`evaluate --estimators`: how well each confidence estimator separates known from unknown trials."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from curator.confidence import ESTIMATORS
from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.decisions import compute_decision_thresholds
from curator.figures.estimators import draw_estimator_comparison
from curator.files import write_file
from curator.inference import stored_models
from curator.inference.outputs import TrialKeys, score_trials
from curator.labels.splits import get_class_indices, resolve_evaluation_sets
from curator.learners.estimator_fitting import ModelConfidence
from curator.manifests.tables import check_output_path
from curator.metrics import abstention
from curator.metrics.detection import compute_auroc
from curator.progress import log_info
from curator.trials.audio_files import filter_available_trials
from curator.types import BONAFIDE, Bools, Floats, Ints

_CURVE_POINT_COUNT = 50  # Display limit on the points of a risk-coverage curve.


@dataclass(frozen=True)
class EstimatorResult:
    """One estimator's metrics, with known trials as the positive class."""

    auroc: float
    auroc_bonafide: float | None
    """The AUROC of all known trials against only the unknown bona fide trials."""
    aupr: float
    fpr_at_95_tpr: float
    threshold: float | None
    """The minimum confidence for a decision. This and the next two are None if there is no data to set it on."""
    coverage: float | None
    eer_after_abstention: float | None
    risk_coverage: list[tuple[float, float]]


@dataclass(frozen=True)
class EstimatorComparison:
    model: str
    known: int
    unknown: int
    eer: float | None
    estimators: dict[str, EstimatorResult]
    refused: dict[str, str]
    figure: Path


def _evaluate_estimator(
    confidence: Floats, margins: Floats, classes: Ints, is_known: Bools, threshold: float | None
) -> EstimatorResult:
    is_bonafide, known, unknown = classes == BONAFIDE, confidence[is_known], confidence[~is_known]
    unknown_bonafide = confidence[~is_known & is_bonafide]
    coverage, risk = abstention.compute_risk_coverage(confidence, (margins > 0) != is_bonafide)
    indices = np.unique(np.linspace(0, len(risk) - 1, _CURVE_POINT_COUNT).round().astype(int))
    retained = None if threshold is None else confidence >= threshold
    return EstimatorResult(
        auroc=compute_auroc(known, unknown),
        auroc_bonafide=compute_auroc(known, unknown_bonafide) if len(unknown_bonafide) else None,
        aupr=abstention.compute_aupr(known, unknown),
        fpr_at_95_tpr=abstention.compute_fpr_at_95_tpr(known, unknown),
        threshold=threshold,
        coverage=None if retained is None else float(retained.mean()),
        eer_after_abstention=None if retained is None else abstention.compute_retained_eer(margins, classes, retained),
        risk_coverage=list(zip(coverage[indices].tolist(), risk[indices].tolist(), strict=True)),
    )


def compare_estimators(
    context: Context, set_names: Sequence[str], model_name: str | None, estimators: Sequence[str], figure: Path | None
) -> EstimatorComparison:
    """Evaluate `estimators`. If it is empty, evaluate all, and list those that cannot run under `refused`."""
    check_output_path(figure, ".png")
    context.check_overwrite(figure)
    sets = resolve_evaluation_sets(context, set_names)
    record, model = stored_models.load_stored_model(context, model_name)
    with context.db.read() as tx:
        trials = [trial for trial in context.catalog.list_in_sets(tx, sets) if trial.label]
    scores, trials = score_trials(context, model, filter_available_trials(context, trials))
    known_sets = {info.name for info in sets if info.known}
    is_known, classes = np.array([trial.set in known_sets for trial in trials], bool), get_class_indices(trials)
    known_count, unknown_count = int(is_known.sum()), int((~is_known).sum())
    if not (known_count and unknown_count):
        raise CuratorError(
            f"Comparing estimators needs known and unknown trials, but there are {known_count:,} known and "
            f"{unknown_count:,} unknown. Add one test set like the training data, "
            "and one unlike it with `curator add FILE --to test --name NAME --unknown`."
        )
    results, refused, confidences = {}, {}, {}
    for name in estimators or ESTIMATORS.names():
        estimator = ModelConfidence(context, name, record.name, model)
        try:
            confidences[name] = estimator.estimate_confidence(scores, TrialKeys.from_trials(trials))
        except CuratorError as error:
            if estimators:
                raise
            refused[name] = str(error)
            continue
        threshold = None
        with suppress(CuratorError):  # There is no labelled data to set the threshold on.
            threshold = compute_decision_thresholds(context, record.name, model, estimator).confidence
        results[name] = _evaluate_estimator(confidences[name], scores.margins, classes, is_known, threshold)
    if all(result.threshold is None for result in results.values()):
        log_info("Abstention needs a threshold from a known dev set: `curator add FILE --to dev`.")
    figure = figure or context.root / "reports" / f"estimators-{record.name}.png"
    curves = {name: result.risk_coverage for name, result in results.items()}
    write_file(figure, draw_estimator_comparison(scores.values, classes, is_known, confidences, curves))
    eer = abstention.compute_retained_eer(scores.values, classes, np.ones(len(classes), bool))
    return EstimatorComparison(record.name, known_count, unknown_count, eer, results, refused, figure)
