"""Splitting a recording at its pauses into segments of about one utterance, for a CM or an annotator to classify.

A segment keeps the silence around its speech. CMs trained on ASVspoof depend on that silence, and without it classify
bona fide speech as spoofed (Müller et al. 2021, "Speech is silver, silence is golden"). Digital silence and comfort
noise are excluded, since they are synthetic and also change decisions. `benchmarks/calls.py` measures this.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from curator.audio.speech import FRAME_SECONDS
from curator.types import Bools, Floats

FrameRange = tuple[int, int]
"""Start and end frame indices; the end is exclusive."""


def _to_frames(seconds: float) -> int:
    return round(seconds / FRAME_SECONDS)


# Durations are in frames. Values with no stated source are heuristics.
_BELOW_VOICE_DB = 25.0  # breaths and clicks lie further below the local peak, and count as part of a pause
_VOICE_RADIUS = _to_frames(4.0)  # window radius for the local peak and noise floor
_DIGITAL_SILENCE_DB = -95.0  # below one quantization step of 16-bit audio
_MIN_DIGITAL_SILENCE = _to_frames(0.1)  # shorter runs are ignored
_MIN_CHANNEL_PADDING = _to_frames(0.5)  # digital silence that indicates another channel's turn
_STEADY_DB = 1.8  # level range of comfort noise: it varies by about 1 dB between frames, and room noise by several
_STEADY_RADIUS = _to_frames(0.14)  # window radius for that range
_ABOVE_FLOOR_DB = 6.0  # margin by which comfort noise exceeds the local noise floor

_MIN_SPEECH = _to_frames(0.2)  # shorter voiced runs are dropped
_MIN_PAUSE = _to_frames(0.2)  # shorter gaps never split a voiced run
_MIN_PHRASE = _to_frames(1.0)  # shorter phrases merge with a neighbour
_PHRASE_PAUSE = _to_frames(0.3)  # shorter pauses do not split a short sentence
_TYPICAL_SENTENCE = _to_frames(3.5)  # the length below which a sentence is short
_SENTENCE_PAUSE = _to_frames(0.75)  # a pause this long separates sentences
_MIN_SENTENCE = _to_frames(0.5)  # shorter phrases do not count as a second sentence
_MAX_SEGMENT = _to_frames(9.0)  # longer segments are split at their quietest frame

_TARGET_LEAD_IN = _to_frames(0.5)  # the silence that the LCNN needs before speech
_MAX_LEAD_IN = _to_frames(1.2)  # a bona fide ASVspoof 2019 clip has about 1 s before its speech
_MAX_TAIL = _to_frames(0.5)  # a bona fide ASVspoof 2019 clip has about 0.4 s after its speech
_MIN_TAIL = _to_frames(0.04)  # part of a pause that is reserved for the preceding speech
_LEAD_IN_FRACTION = 0.7  # part of a long pause that is assigned to the following speech

_SHORT_UTTERANCE = _to_frames(5.0)  # audio up to this length is not split at pauses
_TYPICAL_UTTERANCE = _to_frames(8.0)  # longer audio is split at digital silence; most ASVspoof 2019 clips are shorter
_MAX_UTTERANCE = _to_frames(15.0)  # longer audio is always split; ASVspoof 2019 clips last up to 13 s


def _find_runs(mask: Bools, min_gap: int = 1) -> list[FrameRange]:
    """Return the runs of True in `mask`, merged across gaps shorter than `min_gap`."""
    indices = np.flatnonzero(mask)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > min_gap) + 1) if len(indices) else []
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def _get_windows(values: NDArray[Any], radius: int) -> NDArray[Any]:
    return sliding_window_view(np.pad(values, radius, mode="edge"), 2 * radius + 1)


def _find_digital_silence(levels: Floats, min_length: int = _MIN_DIGITAL_SILENCE) -> list[FrameRange]:
    return [(start, end) for start, end in _find_runs(levels < _DIGITAL_SILENCE_DB) if end - start >= min_length]


def _is_near_voice_level(levels: Floats) -> Bools:
    return levels > _get_windows(levels, _VOICE_RADIUS).max(axis=1) - _BELOW_VOICE_DB


def _mute_comfort_noise(levels: Floats, brightness: Floats) -> Floats:
    """Return `levels` with comfort noise set to digital silence.

    Recorded noise defines the noise floor, so steady noise above the local floor must have been inserted.
    """
    recorded = np.where(levels < _DIGITAL_SILENCE_DB, np.inf, brightness)
    is_raised = brightness > _get_windows(recorded, _VOICE_RADIUS).min(axis=1) + _ABOVE_FLOOR_DB
    is_steady = np.ptp(_get_windows(levels, _STEADY_RADIUS), axis=1) < _STEADY_DB
    is_comfort_noise = _get_windows(is_steady & is_raised & ~_is_near_voice_level(levels), _STEADY_RADIUS).any(axis=1)
    return np.where(is_comfort_noise, np.float32(2 * _DIGITAL_SILENCE_DB), levels)


def _find_phrases(levels: Floats, speech: Bools) -> list[FrameRange]:
    """Return the ranges of speech between pauses."""
    voiced = speech & _is_near_voice_level(levels)
    phrases: list[FrameRange] = []
    for start, end in _find_runs(voiced, _MIN_PAUSE):
        if voiced[start:end].sum() < _MIN_SPEECH:
            continue
        if phrases and _is_one_phrase(levels, phrases[-1], (start, end)):
            phrases[-1] = phrases[-1][0], end
        else:
            phrases.append((start, end))
    return phrases


def _is_one_phrase(levels: Floats, first: FrameRange, second: FrameRange) -> bool:
    """Return whether to merge two ranges: one is only a word or two, or a hesitation splits a short sentence."""
    pause = levels[first[1] : second[0]]
    if len(pause) >= _SENTENCE_PAUSE or _find_digital_silence(pause):
        return False
    is_brief = min(first[1] - first[0], second[1] - second[0]) < _MIN_PHRASE
    return is_brief or (len(pause) < _PHRASE_PAUSE and second[1] - first[0] < _TYPICAL_SENTENCE)


def is_one_utterance(levels: Floats, speech: Bools, *, is_multichannel: bool) -> bool:
    """Return whether to keep the audio unsplit. If `is_multichannel`, digital silence is another channel's turn."""
    length = len(levels)
    if length > _MAX_UTTERANCE:
        return False
    if not speech.any():
        return True
    if is_multichannel and _find_digital_silence(levels, _MIN_CHANNEL_PADDING):
        return False
    if length <= _SHORT_UTTERANCE:
        return True
    sentences = [(start, end) for start, end in _find_phrases(levels, speech) if end - start >= _MIN_SENTENCE]
    pauses = [levels[end:start] for (_, end), (start, _) in pairwise(sentences)]
    is_spliced = length > _TYPICAL_UTTERANCE and any(map(_find_digital_silence, pauses))
    return not is_spliced and all(len(pause) < _SENTENCE_PAUSE for pause in pauses)


def find_segment_ranges(levels: Floats, brightness: Floats, speech: Bools) -> list[FrameRange]:
    """Return non-overlapping frame ranges that cover the speech."""
    levels = _mute_comfort_noise(levels, brightness)
    phrases, ranges = _find_phrases(levels, speech), list[FrameRange]()
    for index, (start, end) in enumerate(phrases):
        is_first, is_last = index == 0, index == len(phrases) - 1
        before = levels[0 if is_first else phrases[index - 1][1] : start]
        after = levels[end : None if is_last else phrases[index + 1][0]]
        lead_in = _count_attached_silence(before[::-1], len(before) if is_first else _allocate_lead_in(len(before)))
        tail = _count_attached_silence(after, len(after) if is_last else len(after) - _allocate_lead_in(len(after)))
        ranges += _split_long_range(levels, start - min(lead_in, _MAX_LEAD_IN), end + min(tail, _MAX_TAIL))
    return ranges


def _allocate_lead_in(pause_length: int) -> int:
    """Return how many frames of a pause are assigned to the following speech."""
    return max(min(pause_length - _MIN_TAIL, _TARGET_LEAD_IN), round(_LEAD_IN_FRACTION * pause_length))


def _count_attached_silence(pause: Floats, default: int) -> int:
    """Return how many frames of `pause` stay with the speech at its start: up to digital silence, else `default`."""
    silences = _find_digital_silence(pause)
    return max(0, silences[0][0] - 1) if silences else default  # the preceding frame is partly silent


def _split_long_range(levels: Floats, start: int, end: int) -> Iterator[FrameRange]:
    """Split a range that exceeds `_MAX_SEGMENT` at its quietest frames."""
    min_length = _MAX_SEGMENT // 3
    while end - start > _MAX_SEGMENT:
        earliest, latest = start + min_length, min(start + _MAX_SEGMENT, end - min_length)
        boundary = earliest + int(levels[earliest:latest].argmin())
        yield start, boundary
        start = boundary
    yield start, end
