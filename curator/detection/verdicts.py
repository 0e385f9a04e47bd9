"""From the scores of segments and windows to a recording's score and regions, for both `score` and `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from curator.audio.windows import HOP_SAMPLES, WINDOW_SAMPLES
from curator.detection.windows import WindowHead
from curator.trials.recordings import compute_recording_score
from curator.types import CLASS_NAMES, SAMPLE_RATE, Floats

_HOP_SECONDS, _WINDOW_SECONDS = HOP_SAMPLES / SAMPLE_RATE, WINDOW_SAMPLES / SAMPLE_RATE
_TIME_DECIMALS = 2  # as in segment ids


class Region(NamedTuple):
    """A span of one channel, in seconds from the start of the file, and its score."""

    audio_channel: int
    start: float
    end: float
    score: float


@dataclass(frozen=True)
class SegmentVerdict:
    segment: Region
    most_suspect: Region
    """The whole segment, or the run of windows around the lowest one."""
    spoofed: list[Region]
    """The regions that count as spoofed. Only the rejected channels of a recording have any."""


@dataclass(frozen=True)
class RecordingVerdict:
    score: float
    most_suspect: Region
    segments: list[SegmentVerdict]

    @property
    def spoofed(self) -> list[Region]:
        return sorted(region for segment in self.segments for region in segment.spoofed)


def decide_class(score: float, threshold: float) -> str:
    return CLASS_NAMES[bool(score > threshold)]


def judge_recording(
    segments: Sequence[Region], window_outputs: Floats, head: WindowHead | None, threshold: float
) -> RecordingVerdict:
    """Return the verdict on the recording that consists of `segments`.

    Its score is the aggregate of the segments' scores or the lowest window score, whichever is lower.

    Args:
        segments: The segments of all channels.
        window_outputs: One row for each segment, from `WindowHead.compute_outputs`. Unused without a `head`.
        head: The calibration of those outputs.
        threshold: Determines the spoofed regions. The score does not depend on it.
    """
    if len(segments) == 1 and not head:  # the same result, many times faster on a large set of clips
        (segment,) = segments
        spoofed = [segment] if segment.score <= threshold else []
        return RecordingVerdict(segment.score, segment, [SegmentVerdict(segment, segment, spoofed)])
    scores = np.array([segment.score for segment in segments])
    channels = np.array([segment.audio_channel for segment in segments])
    windows = head.calibrate(window_outputs, len(segments)) if head else np.full((len(segments), 1), np.inf)
    verdicts: dict[int, SegmentVerdict] = {}
    lowest_by_channel = []
    for channel in dict.fromkeys(channels.tolist()):
        rows = np.flatnonzero(channels == channel)
        aggregate, window_minima = compute_recording_score(scores[rows]), windows[rows].min(1)
        lowest_row = rows[(scores[rows] if aggregate <= window_minima.min() else window_minima).argmin()]
        channel_score = min(aggregate, float(window_minima.min()))
        lowest_by_channel.append((channel_score, int(lowest_row)))
        for row in rows.tolist():
            regions = _find_regions(segments[row], windows[row], head.typical_score if head else 0.0, threshold)
            spoofed = [region for region in regions if max(region.score, channel_score) <= threshold]
            verdicts[row] = SegmentVerdict(segments[row], regions[0], spoofed)
    score, lowest_row = min(lowest_by_channel)
    return RecordingVerdict(score, verdicts[lowest_row].most_suspect, [verdicts[row] for row in range(len(segments))])


def _find_regions(segment: Region, windows: Floats, typical_score: float, threshold: float) -> list[Region]:
    """Return the runs of windows that are nearer to the lowest score than to `typical_score`, the lowest run first.

    A rejected segment is one region, unless a minority of its windows explains the rejection.
    """
    lowest = float(windows.min())
    is_low = windows <= max(lowest, (lowest + typical_score) / 2)
    is_localized = lowest <= threshold and 2 * is_low.sum() <= np.isfinite(windows).sum()
    if lowest == np.inf or (segment.score <= threshold and not is_localized):
        return [segment._replace(score=min(segment.score, lowest))]
    indices, regions = np.flatnonzero(is_low), []
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        # A window is low as soon as about half of it is spoofed, so a run overhangs the spoof at both ends.
        overhang = min((len(run) - 1) * _HOP_SECONDS, _WINDOW_SECONDS - _HOP_SECONDS) / 2
        start = segment.start + int(run[0]) * _HOP_SECONDS + overhang
        end = min(segment.end, segment.start + int(run[-1]) * _HOP_SECONDS + _WINDOW_SECONDS - overhang)
        times = round(start, _TIME_DECIMALS), round(end, _TIME_DECIMALS)
        regions.append(Region(segment.audio_channel, *times, float(windows[run].min())))
    return sorted(regions, key=lambda region: region.score)
