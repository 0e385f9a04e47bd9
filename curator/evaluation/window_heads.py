"""Fitting a model's window head: its own score plus a regression on the windows of labelled trials, calibrated.

A model that was trained on utterances gives real speech low scores in a short window, so its threshold does not apply.
The regression needs spoofs from the pool: on the train sets alone it did no better than the model's score.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy  # its submodules load on first use, and `score` needs none

from curator.audio.trials import read_batch
from curator.audio.windows import HOP_SAMPLES, HOPS_PER_WINDOW, WINDOW_SAMPLES, select_windows
from curator.context import Context
from curator.detection.verdicts import decide_class
from curator.detection.windows import WindowHead, smooth_window_outputs
from curator.errors import AudioError
from curator.inference.outputs import TrialKeys, map_trial_batches, score_by_content_key
from curator.labels import splits
from curator.labels.spoofed_spans import find_enclosing_segments
from curator.labels.state import read_label_state
from curator.metrics.scaling import compute_damped_std
from curator.models.base import Countermeasure
from curator.models.windows import compute_window_features
from curator.progress import create_progress_bar
from curator.ridge import KernelRidge
from curator.store import catalog
from curator.types import SAMPLE_RATE, Floats, Ints, Trial

# These limit the time of a fit.
_POOL_TRIALS_PER_CLASS = 250  # in the regression
_BASE_TRIALS_PER_CLASS = 20  # in the regression, or more while the pool has few labels
_MARKED_TRIAL_COUNT = 80
_REFERENCE_TRIAL_COUNT = 100  # bona fide, to calibrate on
_POOL_SAMPLE_SIZE = 60
_MAX_WINDOWS_PER_TRIAL = 16

# Heuristics.
_PENALTY = 0.5  # of the ridge regression, for features of unit length on average
_MARKED_WEIGHT = 20.0  # of a window in a marked span, relative to another spoofed window
_SCORE_DEVIATION = 0.3  # of the model's own score on bona fide windows, where the regression's targets are -1 and 1
_REJECTION_RATE = 0.001  # of bona fide recordings, by their windows alone
_MIN_POOL_SPOOFS = 5  # with fewer, and no marked span, there is no regression
_MIN_CALIBRATION_TRIALS = 10  # with fewer accepted bona fide trials in every source, there is no head
_MIN_SPEAKERS = 5  # with fewer, recordings are held out instead of speakers
_SHIFT_TOLERANCE = 0.5  # standard deviations by which the pool's windows may lie lower without moving the threshold
# The scale of a logistic distribution of unit variance. A Gaussian's tail is too light for the lowest windows.
_TAIL_SCALE = math.sqrt(3) / math.pi

_REVISION = 2  # raise it to discard the cached heads

_Windows = tuple[Ints, Floats]
"""The indices of a trial's windows, and one row of features or one output for each."""


@dataclass(frozen=True)
class WindowTrainingData:
    base: list[Trial]
    pool: list[Trial]
    """Labelled pool trials, including marked spans."""
    dev: list[Trial]
    """Bona fide, and never trained on."""
    pool_sample: list[Trial]
    """Unlabelled. It reveals a pool that differs from the labelled trials, so it is empty if there is a dev set."""
    regions: Mapping[str, list[tuple[float, float]]]
    """What annotators marked in spoofed pool trials, by content key, in seconds from the trial's start."""

    @classmethod
    def read(cls, context: Context) -> Self:
        with context.db.read() as tx:
            state = read_label_state(context, tx)
            annotated = splits.load_annotated_trials(context, tx, state)
            base, dev = (context.catalog.list_with_role(tx, role) for role in ("train", "dev"))
            dev = splits.sample_trials((trial for trial in dev if trial.label == "bonafide"), _REFERENCE_TRIAL_COUNT)
            sample = context.catalog.get_by_id(tx, catalog.sample_pool_ids(tx, 0 if dev else _POOL_SAMPLE_SIZE))
        regions = {
            key: spans
            for key, label in state.consensus.items()
            if label.label == "spoof" and (spans := [region for vote in label.votes for region in vote.regions])
        }
        data = cls([], [], dev, sample, regions)
        if data.can_train(annotated):  # only then is the slow check for leakage needed
            training = splits.load_training_data(context)
            base, annotated = training.base + training.unknown, training.annotated
        marked = splits.sample_trials(filter(data.is_marked, annotated), _MARKED_TRIAL_COUNT)
        # A labelled span also trains its segment's windows, which are offset from its own and are the ones scored.
        with context.db.read() as tx:
            enclosing = find_enclosing_segments(context, tx, [trial for trial in marked if trial.excerpt])
        for segment, span in enclosing:
            start = span.span.start - segment.span.start
            regions.setdefault(segment.content_key, []).append((start, start + span.seconds))
        marked += [replace(segment, label="spoof") for segment, _ in enclosing]
        labelled = splits.sample_per_class(annotated, _POOL_TRIALS_PER_CLASS)
        pool = splits.deduplicate_trials({trial.id: trial for trial in labelled + marked}.values())
        return replace(data, base=splits.sample_per_class(base, _REFERENCE_TRIAL_COUNT), pool=pool)

    def is_marked(self, trial: Trial) -> bool:
        return trial.label == "spoof" and (trial.excerpt or trial.content_key in self.regions)

    def can_train(self, pool: Sequence[Trial]) -> bool:
        return any(map(self.is_marked, pool)) or sum(trial.label == "spoof" for trial in pool) >= _MIN_POOL_SPOOFS

    def compute_digest(self) -> str:
        rows = [
            [(trial.content_key, trial.label, self.regions.get(trial.content_key)) for trial in trials]
            for trials in (self.base, self.pool, self.dev, self.pool_sample)
        ]
        return hashlib.sha256(json.dumps([_REVISION, rows]).encode()).hexdigest()[:24]


def _extract_batch(dense_keys: set[str], model: Countermeasure, trials: Sequence[Trial]) -> dict[str, _Windows]:
    """A trial outside `dense_keys` gives only windows that do not overlap, which train a head as well as all do."""
    windows = {}
    for trial, wave in read_batch(trials):
        if trial.speech and not isinstance(wave, AudioError):
            indices = select_windows(wave)[:: 1 if trial.content_key in dense_keys else HOPS_PER_WINDOW]
            if np.isfinite(features := compute_window_features(model, wave, indices)).all():
                windows[trial.content_key] = indices, features
    return windows


def _extract_windows(
    context: Context, model: Countermeasure, calibration: list[Trial], training: list[Trial], data: WindowTrainingData
) -> dict[str, _Windows]:
    """Return the features of the trials' windows by content key. A trial with marked regions keeps only those."""
    trials, windows = sorted(splits.deduplicate_trials(calibration + training), key=lambda trial: trial.id), {}
    dense_keys = {trial.content_key for trial in (*calibration, *filter(data.is_marked, training))}
    extract = partial(_extract_batch, dense_keys)
    with create_progress_bar("Calibrating windows", len(trials)) as progress:
        for batch in map_trial_batches(context, extract, model, TrialKeys.from_trials(trials)):
            progress.update(len(batch))
            for key, (indices, features) in batch.items():
                centres = (indices * HOP_SAMPLES + WINDOW_SAMPLES / 2) / SAMPLE_RATE
                is_inside = [
                    (start <= centres) & (centres <= end) for start, end in data.regions.get(key, [(0, np.inf)])
                ]
                if len(rows := np.flatnonzero(np.any(is_inside, axis=0))[:_MAX_WINDOWS_PER_TRIAL]):
                    windows[key] = indices[rows], features[rows]
    return windows


def _fit_weights(
    trials: list[Trial], windows: Mapping[str, _Windows], data: WindowTrainingData
) -> tuple[Floats, dict[str, Floats]]:
    """Return the head's weights, and the outputs for each of `trials` from a fit without its speaker."""
    counts = [len(windows[trial.content_key][0]) for trial in trials]
    features = np.concatenate([windows[trial.content_key][1] for trial in trials]).astype(np.float64)
    mean, scale = features.mean(0), compute_damped_std(features) * np.sqrt(features.shape[1])
    scaled = (features - mean) / scale
    is_bonafide = np.repeat([trial.label == "bonafide" for trial in trials], counts)
    is_marked = np.repeat(list(map(data.is_marked, trials)), counts)
    class_fractions = np.where(is_bonafide, is_bonafide.mean(), 1 - is_bonafide.mean())
    noise = 2 * _PENALTY * class_fractions / np.where(is_marked, _MARKED_WEIGHT, 1.0)
    speakers = [trial.attributes.get("speaker", "").strip("-") for trial in trials]
    has_speakers = len(set(speakers)) >= _MIN_SPEAKERS
    names = [(has_speakers and speaker) or trial.digest for speaker, trial in zip(speakers, trials, strict=True)]
    groups = np.repeat(np.unique(names, return_inverse=True)[1], counts)
    scores = features[:, -1]
    score_weight = _SCORE_DEVIATION / (scores[is_bonafide].std() or 1.0)
    # The regression must also cancel whatever the model's score adds to a marked window.
    excess = score_weight * (scores - scores[is_bonafide].mean()).clip(0)
    targets = 2.0 * is_bonafide - 1 - is_marked * excess
    # The constant in the kernel is the intercept.
    ridge = KernelRidge(scaled @ scaled.T + 1, noise, groups)
    duals = ridge.solve(targets)
    weights = duals @ scaled / scale
    held_out = ridge.predict_leave_one_out(targets) - duals.sum() + mean @ weights
    weights[-1] += score_weight
    outputs = np.split(held_out + score_weight * scores, np.cumsum(counts)[:-1])
    return weights, dict(zip((trial.content_key for trial in trials), outputs, strict=True))


def fit_window_head(context: Context, model: Countermeasure, data: WindowTrainingData) -> WindowHead | None:
    """Return None if `model` accepts too few labelled bona fide trials to calibrate on.

    The calibration is linear. It maps the median of a bona fide segment's lowest window output to the median bona fide
    score, and an output that such segments almost never reach to `model.threshold`. So windows reject almost no bona
    fide speech that the model accepts.
    """
    sources = [[trial for trial in trials if trial.label == "bonafide"] for trials in (data.dev, data.pool, data.base)]
    if max(map(len, sources)) < _MIN_CALIBRATION_TRIALS:
        return None
    scores = score_by_content_key(context, model, [*data.dev, *data.pool, *data.base, *data.pool_sample])
    *candidates, pool_sample = (
        [trial for trial in trials if trial.speech and scores.get(trial.content_key, -np.inf) > model.threshold]
        for trials in (*sources, data.pool_sample)
    )
    if not (reference := next((trials for trials in candidates if len(trials) >= _MIN_CALIBRATION_TRIALS), None)):
        return None
    reference = splits.sample_trials(reference, _REFERENCE_TRIAL_COUNT)
    # A label that the model contradicts is often an annotator's error. Only a marked span can correct the model.
    confirmed = [
        trial
        for trial in data.pool
        if data.is_marked(trial) or trial.label == decide_class(scores.get(trial.content_key, np.nan), model.threshold)
    ]
    base = splits.sample_per_class(data.base, max(_BASE_TRIALS_PER_CLASS, _REFERENCE_TRIAL_COUNT - len(confirmed)))
    training = base + confirmed if data.can_train(confirmed) else []
    windows = _extract_windows(context, model, reference + pool_sample, training, data)
    reference, pool_sample, training = (
        [trial for trial in trials if trial.content_key in windows] for trials in (reference, pool_sample, training)
    )
    keys, pool_keys = ([trial.content_key for trial in trials] for trials in (reference, pool_sample))
    if len(keys) < _MIN_CALIBRATION_TRIALS:
        return None
    if splits.has_both_classes(training):
        weights, held_out = _fit_weights(training, windows, data)
    else:
        weights, held_out = np.append(np.zeros(windows[keys[0]][1].shape[1] - 1), 1.0), {}

    def compute_outputs(key: str) -> Floats:
        indices, features = windows[key]
        return smooth_window_outputs(held_out[key] if key in held_out else features @ weights, indices)[indices]

    outputs, pool_outputs = (list(map(compute_outputs, group)) for group in (keys, pool_keys))
    median, deviation, window_threshold = _fit_window_threshold(outputs, pool_outputs)
    if not deviation:
        return None
    typical_score = float(np.median([scores[key] for key in keys]))
    scale = (typical_score - model.threshold) / (median - window_threshold)
    offset = typical_score - scale * median
    return WindowHead(weights.tolist(), scale, offset, typical_score, _TAIL_SCALE * scale * deviation)


def _fit_window_threshold(outputs: list[Floats], pool_outputs: list[Floats]) -> tuple[float, float, float]:
    """Return the median of the segments' lowest `outputs`, its deviation below that, and a lower prediction limit.

    If the pool's windows lie lower, all three follow. That compares each segment's highest window, which a partial
    spoof in the pool leaves nearly unchanged.
    """
    minima = np.array([values.min() for values in outputs], np.float64)
    median = float(np.median(minima))
    deviation = float(np.sqrt(2 * np.mean(np.minimum(minima - median, 0) ** 2)))
    # A small sample widens the limit by the same factor as it would a Gaussian's.
    widening = scipy.special.stdtrit(len(minima) - 1, _REJECTION_RATE) / scipy.special.ndtri(_REJECTION_RATE)
    limit = median + _TAIL_SCALE * math.log(_REJECTION_RATE) * deviation * widening * np.sqrt(1 + 1 / len(minima))
    shift = 0.0
    if len(pool_outputs) >= _MIN_CALIBRATION_TRIALS:
        reference, pool = (np.median([values.max() for values in group]) for group in (outputs, pool_outputs))
        shift = max(0.0, float(reference - pool) - _SHIFT_TOLERANCE * deviation)
    return median - shift, deviation, float(limit) - shift
