"""Training examples from calls. Single clips pass through unchanged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from curator.audio.windows import HOP_SAMPLES, WINDOW_SAMPLES, select_windows
from curator.learners.network.batches import AudioReader, Example
from curator.types import Floats, Trial

_MAX_TARGET = 0.999  # bounds the log-odds of a label; a heuristic


def average_targets_by_side(pseudo_labelled: Sequence[Example], labelled: Sequence[Example]) -> list[Example]:
    """Return `pseudo_labelled` with the mean log-odds of each example's side of a call, which includes its labels.

    The teacher's threshold is set for whole sides. Many single segments of real callers fall below it, and where
    spoofs are rare those would make up most of the spoof class.
    """
    log_odds = defaultdict(list)
    for example in (*pseudo_labelled, *labelled):
        log_odds[example.trial.digest, example.trial.span.channel].append(
            logit(np.clip(example.target, 1 - _MAX_TARGET, _MAX_TARGET))
        )
    sides = (log_odds[example.trial.digest, example.trial.span.channel] for example in pseudo_labelled)
    return [
        replace(example, target=float(expit(np.mean(side)))) if len(side) > 1 else example
        for example, side in zip(pseudo_labelled, sides, strict=True)
    ]


def trim_segment_silence(read: AudioReader) -> AudioReader:
    """Return a reader that drops the silence around a call segment's speech.

    A crop of that silence would carry the segment's label, from which the network could learn only the line's noise.
    """
    sample_ranges: dict[str, slice] = {}

    def read_speech(trial: Trial) -> Floats:
        wave = read(trial)
        if trial.name == trial.parent or trial.excerpt:
            return wave
        if trial.content_key not in sample_ranges:
            starts = HOP_SAMPLES * select_windows(wave)
            sample_ranges[trial.content_key] = slice(starts[0], starts[-1] + WINDOW_SAMPLES)
        return wave[sample_ranges[trial.content_key]]

    return read_speech
