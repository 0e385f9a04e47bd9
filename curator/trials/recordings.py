"""Aggregation of segment scores and labels by recording."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from curator.types import Floats, Ints, Trial

# These two are in units of a side's spread. They were chosen on development calls (docs/benchmarks.md).
_TEMPERATURE = 0.2  # of the soft minimum
_OUTLIER_MARGIN = 0.8  # how far below the lower half's mean the soft minimum may lie by chance
_OUTLIER_SLOPE = 3.0  # beyond that margin, how fast the score falls to the soft minimum; a heuristic
_SPREAD_FACTOR = 3.4  # for a normal distribution, the interquartile range over the mean excess above the median


def compute_recording_score(scores: Floats, channels: Sequence[Hashable] | Ints | None = None) -> float:
    """Return the score of a recording's most suspect side. `channels` gives each segment's side; None means one side.

    The result commutes with linear calibration, so it suits a model of any scale.
    """
    sides = _group_rows([0] * len(scores) if channels is None else channels)
    return min(_compute_side_score(scores[rows]) for rows in sides)


def _compute_side_score(scores: Floats) -> float:
    """Return the mean of the lower half of `scores`, unless some are outliers far below it.

    That mean tests for a speaker who is synthetic in most turns, but dilutes one spoofed sentence. The soft minimum,
    -T log mean exp(-s / T), tests for that, and unlike the minimum does not fall with a bona fide call's length. The
    spread is the interquartile range, as estimated from the upper half of the scores, which a spoof does not affect.
    """
    lowest = float(scores.min())
    if len(scores) == 1:
        return lowest
    if not (spread := _SPREAD_FACTOR * float(np.maximum(scores - np.median(scores), 0).mean())):
        return lowest
    temperature = _TEMPERATURE * spread
    soft_minimum = lowest - temperature * float(np.log(np.exp((lowest - scores) / temperature).mean()))
    lower_mean = float(np.average(np.sort(scores), weights=(len(scores) / 2 - np.arange(len(scores))).clip(0, 1)))
    gap = max(0.0, lower_mean - soft_minimum)
    return lower_mean - min(gap, _OUTLIER_SLOPE * max(0.0, gap - _OUTLIER_MARGIN * spread))


def _group_rows(keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return list(groups.values())


def aggregate_by_recording(
    keys: Iterable[Hashable], scores: Floats, channels: Sequence[Hashable] | Ints | None = None
) -> tuple[Ints, Floats]:
    """Return the row of the lowest score, and the recording score, for each distinct key in order of appearance."""
    groups = _group_rows(keys)
    lowest_rows = np.array([rows[0] for rows in groups], int)
    aggregates = scores[lowest_rows].astype(np.float64)
    for index, rows in enumerate(groups):
        if len(rows) > 1:
            sides = None if channels is None else [channels[row] for row in rows]
            lowest_rows[index] = rows[scores[rows].argmin()]
            aggregates[index] = compute_recording_score(scores[rows], sides)
    return lowest_rows, aggregates


def derive_recording_label(labels: Iterable[str | None]) -> str | None:
    """A recording is spoofed if any part is, and bona fide if all are."""
    distinct_labels = set(labels)
    if "spoof" in distinct_labels:
        return "spoof"
    return "bonafide" if distinct_labels == {"bonafide"} else None


def split_bags(trials: Sequence[Trial]) -> tuple[list[Trial], list[list[Trial]]]:
    """Return the individually labelled trials, and the bags: the segments of each segmented spoofed manifest row.

    A bag holds at least one spoofed segment, as in multiple-instance learning (Dietterich et al. 1997).
    """
    segments_by_row = defaultdict(list)
    for trial in trials:
        if trial.label == "spoof" and trial.name != trial.parent:
            segments_by_row[trial.set, trial.parent].append(trial)
    bags = [segments for segments in segments_by_row.values() if len(segments) > 1]
    bag_ids = {trial.id for bag in bags for trial in bag}
    return [trial for trial in trials if trial.id not in bag_ids], bags
