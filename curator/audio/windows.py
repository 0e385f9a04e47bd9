"""Overlapping windows within a segment, in which a spoof of a few words is not averaged away."""

import numpy as np

from curator.audio import speech
from curator.types import SAMPLE_RATE, Floats, Ints

# The hop is a multiple of every frame stride of the small network, which pools its frames by window.
HOP_SAMPLES = 3840  # 0.24 s
HOPS_PER_WINDOW = 3
WINDOW_SAMPLES = HOPS_PER_WINDOW * HOP_SAMPLES

# These two were chosen on the tuning split of `benchmarks.partial_spoofs`.
_MIN_VOICED_FRACTION = 0.7  # of a window's frames; a window of mostly silence has an arbitrary score
_VOICED_RANGE_DB = 25.0  # a voiced frame lies within this range of the segment's peak level
_FRAME_SAMPLES = round(speech.FRAME_SECONDS * SAMPLE_RATE)


def select_windows(wave: Floats) -> Ints:
    """Return the indices of the windows that are mostly speech, or else of those with the most. There is at least one.

    Window i starts at sample i * `HOP_SAMPLES`. A clip that is shorter than a window is window 0.
    """
    levels = speech.compute_frame_levels(wave, _FRAME_SAMPLES)
    if len(wave) < WINDOW_SAMPLES:
        return np.zeros(1, int)
    is_voiced = speech.detect_speech_frames(levels) & (levels > levels.max() - _VOICED_RANGE_DB)
    frame_count = WINDOW_SAMPLES // _FRAME_SAMPLES
    counts = np.convolve(is_voiced, np.ones(frame_count), "valid")[:: HOP_SAMPLES // _FRAME_SAMPLES]
    return np.flatnonzero(counts >= min(_MIN_VOICED_FRACTION * frame_count, counts.max()))


def cut_windows(wave: Floats, indices: Ints) -> list[Floats]:
    return [wave[start : start + WINDOW_SAMPLES] for start in HOP_SAMPLES * indices]
