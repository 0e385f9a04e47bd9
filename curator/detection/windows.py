"""Scores of the windows within a segment, on the scale of a recording's score."""

from dataclasses import dataclass

import numpy as np

from curator.audio.inspection import MAX_TRIAL_SECONDS
from curator.audio.windows import HOP_SAMPLES
from curator.types import SAMPLE_RATE, Floats, Ints

MAX_WINDOW_COUNT = int(MAX_TRIAL_SECONDS * SAMPLE_RATE / HOP_SAMPLES)
_SMOOTHING_KERNEL = np.array([1.0, 2.0, 1.0])  # over neighbouring windows; removes outliers of a single window


def smooth_window_outputs(outputs: Floats, indices: Ints) -> Floats:
    """Return (`MAX_WINDOW_COUNT`,): the smoothed `outputs` at `indices`, and infinity at the other windows."""
    values, is_scored = np.zeros((2, MAX_WINDOW_COUNT))
    values[indices], is_scored[indices] = outputs, 1
    totals, weights = (np.convolve(array, _SMOOTHING_KERNEL, "same") for array in (values, is_scored))
    return np.where(is_scored, totals / weights.clip(1), np.inf).astype(np.float32)


@dataclass(frozen=True)
class WindowHead:
    """A linear head on a window's features, and its calibration on bona fide segments."""

    weights: list[float]
    scale: float
    offset: float
    """With `scale`, maps an output to the scale of recording scores."""
    typical_score: float
    """The median over bona fide segments of their lowest window score."""
    length_penalty: float
    """Times the log of the segment count, this offsets the fall of the lowest window score with a call's length."""

    def compute_outputs(self, features: Floats, indices: Ints) -> Floats:
        return smooth_window_outputs(features @ np.array(self.weights), indices)

    def calibrate(self, outputs: Floats, segment_count: int) -> Floats:
        """Return the scores of window `outputs` in a recording of `segment_count` segments."""
        return self.scale * outputs.astype(np.float64) + self.offset + self.length_penalty * np.log(segment_count)
