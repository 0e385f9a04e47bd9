"""Summaries of an explanation: per-class maps, profiles, the top points and intervals, and the part in speech."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from curator.audio import speech
from curator.explain.values import Explanation
from curator.types import SAMPLE_RATE, Bools, Floats

TOP_FRACTION = 0.002  # of the points, kept in the top view (Ge et al., 2022)
_SMOOTHING_SECONDS = 0.09  # width of the moving average over time; a heuristic
_SMOOTHING_HERTZ = 470  # its width over frequency; a heuristic
_INTERVAL_SECONDS = 0.6  # length of a replayed interval: a word or two
_MAX_INTERVALS = 3  # replayed to an annotator; a heuristic
_MAX_REPLAYED_FRACTION = 0.4  # of the clip's duration; a heuristic


@dataclass(frozen=True)
class ClassAttribution:
    maps: Floats
    """(2, frames, bins): the positive evidence for each class, in class order."""

    @property
    def temporal_profile(self) -> Floats:
        return self.maps.mean(2)

    @property
    def spectral_profile(self) -> Floats:
        return self.maps.mean(1)


def compute_class_attribution(explanation: Explanation) -> ClassAttribution:
    """Smooth the values, then split them by sign. Adjacent points often cancel, so only their sum moves the score."""
    bin_hertz = SAMPLE_RATE / 2 / (explanation.values.shape[1] - 1)
    widths = (_SMOOTHING_SECONDS / explanation.frame_seconds, _SMOOTHING_HERTZ / bin_hertz)
    smoothed = ndimage.uniform_filter(explanation.values, [round(width) // 2 * 2 + 1 for width in widths])
    return ClassAttribution(np.stack([-smoothed, smoothed]).clip(0))


def select_top_attribution(explanation: Explanation) -> ClassAttribution:
    """Return each class's top `TOP_FRACTION` of points, dilated to 7 x 7 so that they are visible."""
    maps = np.stack([-explanation.values, explanation.values]).clip(0)
    top_maps = np.where(maps > np.quantile(maps, 1 - TOP_FRACTION, axis=(1, 2), keepdims=True), maps, 0)
    return ClassAttribution(ndimage.maximum_filter(top_maps, (1, 7, 7)))


def find_top_intervals(attribution: ClassAttribution, seconds: float) -> list[tuple[float, float]]:
    """Return the start and end of the intervals with most attribution to either class, in order of time."""
    magnitude = attribution.temporal_profile.sum(0)
    frame_seconds = seconds / len(magnitude)
    width = min(len(magnitude), round(_INTERVAL_SECONDS / frame_seconds))
    totals, starts = np.convolve(magnitude, np.ones(width), "valid"), []
    for _ in range(np.clip(int(_MAX_REPLAYED_FRACTION * seconds / _INTERVAL_SECONDS), 1, _MAX_INTERVALS)):
        start = int(totals.argmax())
        starts.append(start)
        totals[max(0, start - width + 1) : start + width] = -np.inf  # the next one must not overlap
    return [(start * frame_seconds, (start + width) * frame_seconds) for start in sorted(starts)]


def compute_speech_mask(explanation: Explanation) -> Bools:
    """Return (frames,): True where there is speech."""
    levels = speech.compute_frame_levels(explanation.wave, round(speech.FRAME_SECONDS * SAMPLE_RATE))
    is_speech = speech.detect_speech_frames(levels)
    times = np.arange(len(explanation.values)) * explanation.frame_seconds
    return is_speech[np.minimum((times / speech.FRAME_SECONDS).astype(int), len(is_speech) - 1)]


def compute_speech_fraction(explanation: Explanation) -> float:
    """Return the fraction of all attribution, to either class, that is in speech frames."""
    by_frame = compute_class_attribution(explanation).temporal_profile.sum(0)
    return float(by_frame[compute_speech_mask(explanation)].sum() / max(by_frame.sum(), 1e-20))
