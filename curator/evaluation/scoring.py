"""`score`: CM scores for trials, spans or whole recordings, and decisions that may abstain."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from curator.context import Context
from curator.detection.region_files import check_region_outputs, open_region_writer
from curator.detection.windows import WindowHead
from curator.errors import CuratorError
from curator.evaluation import score_tables
from curator.evaluation.decisions import ABSTAIN, DecisionThresholds, compute_decision_thresholds
from curator.evaluation.operating_points import fit_model_calibration
from curator.evaluation.score_tables import Columns, JudgedRecording
from curator.evaluation.window_scores import compute_unregistered_outputs, compute_window_outputs, load_window_head
from curator.files import write_file
from curator.inference import outputs, stored_models
from curator.inference.outputs import TrialKeys
from curator.learners.baselines import read_compared_model
from curator.learners.estimator_fitting import ModelConfidence, create_abstention_estimator
from curator.manifests.tables import TABLE_SUFFIXES, check_output_path, write_table
from curator.metrics.calibration import Calibration
from curator.models.base import Countermeasure
from curator.store import catalog
from curator.store.arrays import to_key_array
from curator.trials.audio_files import filter_available_trials
from curator.trials.references import to_file_stem
from curator.trials.resolver import resolve_trials_or_file
from curator.types import Scores, Trial

if TYPE_CHECKING:
    import pandas as pd

_PAGE_SIZE = 20_000  # a resource limit on the `Trial` objects in memory
_OUTPUT_DECIMALS = 6  # in a written table; about the precision of float32


@dataclass(frozen=True)
class ScoringResult:
    model: str
    scored: int
    computed: int
    """The number of scores computed in this run. The others were cached, or belong to duplicates."""
    left_out: int
    thresholds: DecisionThresholds | None
    columns: Columns
    figure: Path | None = None
    """With `timeline`, the plot of one recording."""
    pictured: str | None = None
    """The id of that recording."""

    @cached_property
    def table(self) -> "pd.DataFrame":
        """`filename` and `cm-score`, then the columns that the options add."""
        import pandas as pd  # slow to import, and the CLI does not need it

        return pd.DataFrame(self.columns)


@dataclass
class _TrialScorer:
    """Builds the columns of trials: scores, and confidences and window outputs if there is an estimator or a head."""

    context: Context
    model: Countermeasure
    estimator: ModelConfidence | None
    head: WindowHead | None
    requested_count: int = 0
    computed_count: int = 0

    def score_registered(self, pages: Iterable[list[Trial]]) -> Columns | None:
        """Return None if no trial could be scored."""
        key_pages, column_pages = [], []
        for page in pages:
            available = filter_available_trials(self.context, [trial for trial in page if not trial.problem])
            self.requested_count += len(page)
            key_pages.append(TrialKeys.from_trials(available))
            column_pages.append(score_tables.build_trial_columns(available))
        keys = TrialKeys.concatenate(key_pages)
        lookup = outputs.compute_missing_outputs(self.context, self.model, keys)
        scores, is_scored = outputs.read_scores(lookup, self.model, keys)
        self.computed_count += lookup.computed_count
        if not len(scores):
            return None
        columns = {name: values[is_scored] for name, values in score_tables.concatenate_columns(column_pages).items()}
        if self.head:
            columns["windows"] = compute_window_outputs(self.context, self.model, self.head, keys[is_scored])
        return columns | self._build_score_columns(scores, keys[is_scored])

    def score_unregistered(self, trials: list[Trial]) -> Columns | None:
        if not trials:
            return None
        scores = outputs.score_unregistered_trials(self.context, self.model, trials)
        self.requested_count += len(trials)
        self.computed_count += len(trials)
        columns = score_tables.build_trial_columns(trials)
        if self.head:
            columns["windows"] = compute_unregistered_outputs(self.context, self.model, self.head, trials)
        return columns | self._build_score_columns(scores, TrialKeys.from_trials(trials))

    def _build_score_columns(self, scores: Scores, keys: TrialKeys) -> Columns:
        columns: Columns = {"cm-score": scores.values.astype(np.float64), "content_key": keys.keys}
        if self.estimator:
            columns["confidence"] = self.estimator.estimate_confidence(scores, keys)
        return columns


def score_recordings(
    context: Context, model: Countermeasure, head: WindowHead, trials: list[Trial]
) -> dict[tuple[str, str], float]:
    """Return the scores of `score --by-recording` for the registered `trials`, by set and recording."""
    columns = _TrialScorer(context, model, None, head).score_registered([trials])
    if columns is None:
        return {}
    recordings = score_tables.judge_recordings(columns, head, model.threshold)
    return {(columns["set"][rows[0]], columns["recording"][rows[0]]): verdict.score for rows, verdict in recordings}


def _iter_trial_pages(context: Context, set_name: str | None) -> Iterator[list[Trial]]:
    with context.db.read() as tx:
        sets = catalog.find_sets(tx, set_name) if set_name else catalog.list_sets(tx)
    if not sets:
        raise CuratorError("There is nothing to score. Add audio with `curator add`.")
    last_id = 0
    while True:
        with context.db.read() as tx:
            page = context.catalog.read_page(tx, sets, last_id, _PAGE_SIZE)
        if not page:
            return
        last_id = page[-1].id
        yield page


def _resolve_targets(context: Context, targets: list[str]) -> tuple[list[Trial], list[Trial]]:
    """Return the registered trials in `targets`, and the spans and the segments of external files."""
    resolved = (trial for target in targets for trial in resolve_trials_or_file(context, target))
    trials = {(trial.set, trial.span): trial for trial in resolved}.values()
    registered = [trial for trial in trials if trial.id and not trial.excerpt]
    return registered, [trial for trial in trials if not trial.id or trial.excerpt]


def score_targets(
    context: Context,
    set_name: str | None,
    *,
    targets: list[str],
    model_name: str | None,
    output: Path | None,
    by_recording: bool,
    timeline: bool,
    windows: bool,
    rttm: Path | None,
    audacity: Path | None,
    calibrated: bool,
    decide: bool,
    reject_real: float | None,
) -> ScoringResult:
    """Score `targets`, or the set `set_name`, or every set. See `Workspace.score`."""
    if by_recording and timeline:
        raise CuratorError("--timeline gives a row for each segment, and --by-recording for each call. Choose one.")
    if set_name and targets:
        raise CuratorError(f"Name either recordings or a set, not both '{targets[0]}' and --set '{set_name}'.")
    check_output_path(output, *TABLE_SUFFIXES, *([".png"] if timeline else []))
    check_region_outputs(rttm, audacity)
    for path in (output, rttm):
        context.check_overwrite(path)
    registered, unregistered = _resolve_targets(context, targets)
    is_external = bool(targets) and not any(trial.id for trial in registered + unregistered)
    by_recording = by_recording or (is_external and not timeline)
    needs_verdicts = bool(by_recording or timeline or rttm or audacity)

    record, model = stored_models.load_stored_model(context, model_name)
    estimator = thresholds = None
    if decide or reject_real is not None:
        estimator = create_abstention_estimator(context, record.name, model)
        thresholds = compute_decision_thresholds(
            context, record.name, model, estimator, reject_real=reject_real, by_recording=by_recording
        )
    threshold = thresholds.score if thresholds else model.threshold
    calibration = _require_calibration(context, record.name, model) if calibrated else Calibration(1.0, 0.0)
    head = load_window_head(context, model) if windows and needs_verdicts else None

    scorer = _TrialScorer(context, model, estimator, head)
    pages = [registered] if targets else _iter_trial_pages(context, set_name)
    parts = [part for part in (scorer.score_registered(pages), scorer.score_unregistered(unregistered)) if part]
    outputs.require_scored_trials(len(parts), "the trials")
    columns = score_tables.concatenate_columns(parts)
    scored_count = len(columns["cm-score"])
    if thresholds:
        training_keys = to_key_array(read_compared_model(context, record.name, model).training_labels)
        columns["is_known"] = np.isin(columns["content_key"], training_keys)

    recordings = score_tables.judge_recordings(columns, head, threshold) if needs_verdicts else []
    with open_region_writer(rttm, audacity) as write_regions:
        for rows, verdict in recordings:
            write_regions(columns["path"][rows[0]], verdict.spoofed)
    figure = pictured = None
    if timeline:
        columns |= score_tables.build_region_columns(scored_count, recordings)
        figure, pictured = _write_timeline(context, columns, recordings, calibration, threshold, record.name, output)
    if by_recording:
        columns = score_tables.aggregate_columns(columns, recordings)
    if thresholds or is_external:
        columns["decision"] = _decide_rows(columns, thresholds, threshold)
    columns |= {name: calibration(columns[name]) for name in score_tables.SCORE_COLUMNS if name in columns}

    columns = score_tables.select_output_columns(columns, by_recording=by_recording, timeline=timeline)
    if output and output.suffix.lower() != ".png":
        rounded = (array.round(_OUTPUT_DECIMALS) if array.dtype.kind == "f" else array for array in columns.values())
        write_table(output, list(columns), zip(*(values.tolist() for values in rounded), strict=True), separator="\t")
    counts = scored_count, scorer.computed_count, scorer.requested_count - scored_count
    return ScoringResult(record.name, *counts, thresholds, columns, figure, pictured)


def _require_calibration(context: Context, model_name: str, model: Countermeasure) -> Calibration:
    if calibration := fit_model_calibration(context, model_name, model):
        return calibration
    raise CuratorError(
        "Calibration needs labelled trials of both classes. Add some with `curator add FILE --to dev`, "
        "or label a random sample: `curator select --audit 0.2`."
    )


def _decide_rows(columns: Columns, thresholds: DecisionThresholds | None, threshold: float) -> np.ndarray:
    """Audio without speech is never accepted. A segment of a timeline is as suspect as its lowest region."""
    scores = np.minimum(columns["cm-score"], columns.get("region_score", np.inf))
    if thresholds:
        decisions = thresholds.decide(scores, columns["confidence"], columns["is_known"])
    else:
        decisions = np.where(scores > threshold, "bonafide", "spoof")
    return np.where(columns["has_speech"], decisions, ABSTAIN)


def _write_timeline(
    context: Context,
    columns: Columns,
    recordings: Sequence[JudgedRecording],
    calibration: Calibration,
    threshold: float,
    model_name: str,
    output: Path | None,
) -> tuple[Path, str]:
    """Plot the lowest-scoring recording, preferring those with several segments. Return the path and its id."""
    from curator.figures.timeline import draw_timeline  # Matplotlib is slow to import

    rows, verdict = min(recordings, key=lambda recording: (len(recording[0]) == 1, recording[1].score))
    name = columns["recording"][rows[0]]
    path = context.root / "explanations" / f"{to_file_stem(name)}.{model_name}.timeline.png"
    if output and (output.is_file() or not output.exists()):
        path = output.with_suffix(".png")
    segments = np.array([segment.segment for segment in verdict.segments])
    regions = np.array([verdict.most_suspect, *verdict.spoofed])
    for spans in (segments, regions):
        spans[:, -1] = calibration(spans[:, -1])
    score, threshold = calibration(np.array([verdict.score, threshold]))
    write_file(path, draw_timeline(segments, regions, threshold, f"{name}: {score:+.1f} from '{model_name}'"))
    return path, name
