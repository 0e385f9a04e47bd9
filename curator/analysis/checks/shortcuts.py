"""Clip statistics that separate the classes but are unrelated to spoofing (Müller et al. 2021, on silence)."""

from collections.abc import Iterator

import numpy as np

from curator.analysis.checks.findings import Finding
from curator.audio.statistics import compute_clip_statistics
from curator.context import Context
from curator.labels.splits import get_class_indices, has_both_classes
from curator.metrics.detection import compute_auroc, compute_eer
from curator.trials.audio_map import map_over_audio
from curator.types import BONAFIDE, Floats, Trial

MIN_TRIALS_PER_CLASS = 10  # Smaller sets are not tested for shortcuts or label errors. Heuristic.
_MAX_SHORTCUT_EER = 0.3  # A statistic is reported if its EER is at most this. Heuristic.
_MIN_Z_SCORE = 3.5  # The Mann-Whitney significance threshold, in standard deviations. Heuristic.


def is_significantly_higher(bonafide: Floats, spoof: Floats) -> bool:
    """Return whether `bonafide` exceeds `spoof` by a one-sided Mann-Whitney test."""
    null_std = np.sqrt((len(bonafide) + len(spoof) + 1) / (12 * len(bonafide) * len(spoof)))
    return bool(compute_auroc(bonafide, spoof) - 0.5 > _MIN_Z_SCORE * null_std)


def check_shortcuts(context: Context, set_name: str, labelled_trials: list[Trial]) -> Iterator[Finding]:
    measured = list(map_over_audio(context, "Measuring", compute_clip_statistics, labelled_trials))
    trials = [trial for trial, _ in measured]
    if not has_both_classes(trials, MIN_TRIALS_PER_CLASS):
        return
    is_bonafide = get_class_indices(trials) == BONAFIDE
    for name in measured[0][1]:
        values = np.array([statistics[name] for _, statistics in measured])
        for side, sign in (("more", 1), ("less", -1)):
            by_class = sign * values[is_bonafide], sign * values[~is_bonafide]
            if is_significantly_higher(*by_class) and (eer := compute_eer(*by_class)) <= _MAX_SHORTCUT_EER:
                summary = f"In '{set_name}', {name} alone gives an EER of {100 * eer:.0f} % (bona fide has {side})."
                advice = f"A model can learn this instead of spoofing artefacts. Balance {name} between the classes."
                yield Finding("shortcut", "warning", summary, advice)
