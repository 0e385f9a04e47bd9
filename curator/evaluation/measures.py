"""Error metrics of labelled score rows. This module needs neither a workspace nor torch."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import numpy as np

from curator.errors import CuratorError
from curator.manifests.row_counts import RowCounts
from curator.manifests.scores import ScoreRow, read_asv_scores
from curator.metrics import detection
from curator.metrics.intervals import (
    Interval,
    compute_eer_interval,
    compute_group_eer_interval,
    compute_rate_interval,
    estimate_eer_change,
)
from curator.progress import format_count, log_info
from curator.trials.recordings import compute_recording_score, derive_recording_label
from curator.types import CLASS_NAMES, Bools, Floats, Ints

_MAX_GROUPS = 1000  # Resource limit on the distinct values of a breakdown column.
_MIN_SPEAKERS_PER_CLASS = 5  # To resample by speaker. Heuristic: with fewer, the interval is uninformative.
_MIN_CONCLUSIVE_RECORDINGS = 10  # Per class. Heuristic: with fewer, one error moves a rate by over 10 points.
_REVERSED_EER = 0.7  # Heuristic: from this EER, the polarity hint is given even on a small set.
_SEGMENT_SUFFIX = re.compile(r"(?:-ch(\d+))?(?:@\d+\.\d\d-\d+\.\d\d)?(?:-ch(\d+))?$")


class EvaluationOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate_rows` that users set."""

    by: Sequence[str]
    by_recording: bool
    false_alarm: float
    reject_real: float | None
    asv_scores: Path | None
    asv_keys: Path | None
    subset: str | None


@dataclass(frozen=True)
class GroupMetrics:
    bonafide: int
    spoof: int
    eer: float
    min_dcf: float
    eer_interval: Interval
    """The 95 % interval, counting each recording once."""


@dataclass(frozen=True)
class WorstGroup:
    column: str
    name: str
    metrics: GroupMetrics


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    real_rejected: float
    spoofs_accepted: float
    real_rejected_interval: Interval
    spoofs_accepted_interval: Interval


@dataclass
class Evaluation:
    """Rates are fractions. A miss is bona fide speech rejected; a false alarm is a spoof accepted."""

    bonafide: int
    spoof: int
    recordings: int
    eer: float
    eer_interval: Interval
    """The 95 % interval: the wider of resampling by recording and by speaker."""
    eer_official: float
    threshold: float
    """The threshold at the EER."""
    min_dcf: float
    act_dcf: float
    cllr: float
    false_alarm_rate: float
    miss_rate: float
    reject_real: OperatingPoint | None = None
    """The strictest threshold that rejects at most the requested fraction of these bona fide trials."""
    at_model_threshold: OperatingPoint | None = None
    min_tdcf: float | None = None
    """The ASVspoof 2019 definition."""
    min_tdcf_2021: float | None = None
    breakdown: dict[str, dict[str, GroupMetrics]] = field(default_factory=dict)
    """By column and value. Every group is listed, however small."""
    worst_group: WorstGroup | None = None
    """The group of `breakdown` with the highest EER."""
    by_recording: bool = False
    """Whether the counts and rates are of whole recordings."""
    is_conclusive: bool = True
    """False if a class has too few recordings for the rates to mean much."""
    set: str | None = None
    model: str | None = None
    calibrated: bool = False
    """Whether actDCF and Cllr use calibrated scores. No trial is used to fit its own calibration."""
    calibrated_on: str | None = None
    trained_on: int = 0
    """The number of trials that the model trained on, or that share a recording with such a trial."""
    left_out: int = 0
    """The number of labelled trials that could not be scored."""
    notes: list[str] = field(default_factory=list)
    """Caveats on the results."""
    row_counts: dict[str, RowCounts] = field(default_factory=dict)
    """Rows read, used and left out, by file."""


def validate_fraction(fraction: float | None, option: str) -> None:
    if fraction is not None and not 0 <= fraction <= 1:
        raise CuratorError(f"{option} must be a fraction between 0 and 1, such as 0.01 for 1 %, not {fraction}.")


def select_subset(rows: list[ScoreRow], subset: str | None) -> tuple[list[ScoreRow], str | None]:
    """Return the rows of one ASVspoof 2021 subset, and its name. The default is `eval` if `rows` mix subsets."""
    subsets = {row.attributes.get("subset") for row in rows}
    if subset is None:
        if not ("eval" in subsets and subsets & {"progress", "hidden", "hidden_track"}):
            return rows, None
        log_info("Using the eval subset alone, as the official figures do. Pass --subset for another, or `all`.")
    subset = subset or "eval"
    if not (selected := [row for row in rows if subset in ("all", row.attributes.get("subset"))]):
        available = ", ".join(sorted(filter(None, subsets))) or "none"
        raise CuratorError(f"No trial is in --subset '{subset}'. The subsets are: {available}.")
    return selected, subset


def get_recording_key(row: ScoreRow) -> str:
    """Return the set and the `recording` column, which defaults to the id without its channel and span suffix."""
    name = row.attributes.get("recording") or _SEGMENT_SUFFIX.sub("", row.trial, count=1)
    return f"{row.attributes.get('set', '')}/{name}"


def get_speaker(attributes: Mapping[str, str]) -> str:
    """Return the `speaker` column, or "" if it is absent or a protocol's placeholder."""
    return attributes.get("speaker", "").strip("-")


def _get_channel(row: ScoreRow) -> str | None:
    suffix = _SEGMENT_SUFFIX.search(row.trial)
    return row.attributes.get("audio_channel") or (suffix and (suffix[1] or suffix[2]))


def to_score_arrays(rows: Sequence[ScoreRow]) -> tuple[Floats, Ints]:
    """Return the scores and the class indices of `rows`."""
    return np.array([row.score for row in rows]), np.array([row.label == "bonafide" for row in rows], int)


def _factorize_keys(keys: Sequence[str]) -> Ints:
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys], int)


def _build_resampling_groups(rows: Sequence[ScoreRow], classes: Ints) -> list[Ints]:
    """Return group indices by recording, and also by speaker if each class has enough speakers."""
    recordings = list(map(get_recording_key, rows))
    speakers = [get_speaker(row.attributes) for row in rows]
    groupings = [_factorize_keys(recordings)]
    if any(speakers):
        by_speaker = _factorize_keys([name or recording for name, recording in zip(speakers, recordings, strict=True)])
        if all(len(np.unique(by_speaker[classes == index])) >= _MIN_SPEAKERS_PER_CLASS for index in (0, 1)):
            groupings.append(by_speaker)
    return groupings


def _merge_intervals(intervals: Sequence[Interval]) -> Interval:
    return Interval(min(interval.low for interval in intervals), max(interval.high for interval in intervals))


def compute_eer_change_interval(before: Sequence[ScoreRow], after: Sequence[ScoreRow]) -> Interval | None:
    """Return the paired 95 % interval of the EER change on the common trials, or None if they lack a class."""
    before_by_key = {(get_recording_key(row), row.trial): row.score for row in before}
    rows = [row for row in after if (get_recording_key(row), row.trial) in before_by_key]
    new_scores, classes = to_score_arrays(rows)
    if len(np.unique(classes)) < 2:
        return None
    old_scores = np.array([before_by_key[get_recording_key(row), row.trial] for row in rows])
    groupings = _build_resampling_groups(rows, classes)
    return _merge_intervals([estimate_eer_change(old_scores, new_scores, classes, ids).interval for ids in groupings])


def aggregate_recordings(rows: Sequence[ScoreRow]) -> list[ScoreRow]:
    """Return one row per recording, with the attributes of its first segment that has the recording's label."""
    by_recording, merged = defaultdict(list), []
    for row in rows:
        by_recording[get_recording_key(row)].append(row)
    for segments in by_recording.values():
        label = derive_recording_label(row.label for row in segments)
        first, scores = next(row for row in segments if row.label == label), to_score_arrays(segments)[0]
        score = compute_recording_score(scores, list(map(_get_channel, segments)))
        merged.append(ScoreRow(first.trial, score, label, first.attributes))
    return merged


def _compute_operating_point(scores: Floats, is_bonafide: Bools, recordings: Ints, threshold: float) -> OperatingPoint:
    is_error = (scores > np.float64(threshold)) != is_bonafide
    rejected, accepted = (compute_rate_interval(is_error[m], recordings[m]) for m in (is_bonafide, ~is_bonafide))
    rates = detection.compute_error_rates(scores[is_bonafide], scores[~is_bonafide], threshold)
    return OperatingPoint(threshold, *rates, rejected, accepted)


def evaluate_rows(
    rows: list[ScoreRow],
    *,
    by: Sequence[str] = (),
    by_recording: bool = False,
    false_alarm: float = 0.01,
    reject_real: float | None = None,
    asv_scores: Path | None = None,
    asv_keys: Path | None = None,
    subset: str | None = None,
    threshold: float | None = None,
    calibrate_rows: Callable[[Sequence[ScoreRow]], Floats] | None = None,
) -> Evaluation:
    """See `Workspace.evaluate`. `threshold` is the model's, and `calibrate_rows` returns log-likelihood ratios."""
    validate_fraction(false_alarm, "--false-alarm")
    validate_fraction(reject_real, "--reject-real")
    rows, subset = select_subset([row for row in rows if row.label in CLASS_NAMES], subset)
    rows = aggregate_recordings(rows) if by_recording else rows
    scores, classes = to_score_arrays(rows)
    is_bonafide = classes.astype(bool)
    bonafide, spoof = scores[is_bonafide], scores[~is_bonafide]
    detection.validate_scores(bonafide, spoof)
    ratios, groupings = calibrate_rows(rows) if calibrate_rows else scores, _build_resampling_groups(rows, classes)
    recordings = groupings[0]
    breakdown = {
        column: _compute_breakdown(rows, column, scores, is_bonafide, recordings)
        for column in _resolve_columns(rows, by)
    }
    groups = [WorstGroup(column, *group) for column, by_name in breakdown.items() for group in by_name.items()]
    min_recording_count = min(len(np.unique(recordings[mask])) for mask in (is_bonafide, ~is_bonafide))
    result = Evaluation(
        bonafide=len(bonafide),
        spoof=len(spoof),
        recordings=int(recordings.max()) + 1,
        eer=detection.compute_eer(bonafide, spoof),
        eer_interval=_merge_intervals([compute_eer_interval(scores, classes, ids) for ids in groupings]),
        eer_official=detection.compute_official_eer(bonafide, spoof),
        threshold=detection.compute_eer_threshold(bonafide, spoof),
        min_dcf=detection.compute_min_dcf(bonafide, spoof),
        act_dcf=detection.compute_act_dcf(ratios[is_bonafide], ratios[~is_bonafide]),
        cllr=detection.compute_cllr(ratios[is_bonafide], ratios[~is_bonafide]),
        false_alarm_rate=false_alarm,
        miss_rate=detection.compute_miss_rate_at(bonafide, spoof, false_alarm),
        breakdown=breakdown,
        worst_group=max(groups, key=lambda group: group.metrics.eer, default=None),
        by_recording=by_recording,
        is_conclusive=min_recording_count >= _MIN_CONCLUSIVE_RECORDINGS,
        calibrated=calibrate_rows is not None,
    )
    if not result.is_conclusive:
        result.notes.append(
            f"Too few trials to tell: one class has only {format_count(min_recording_count, 'recording')}."
        )
    if result.eer >= _REVERSED_EER or result.eer_interval.low > 0.5:
        result.notes.append(
            "Spoofs score higher than bona fide speech, so the polarity of the scores or of the labels is probably "
            f"reversed: a higher score must mean more bona fide. Negated, the scores give an EER of "
            f"{100 * detection.compute_eer(-bonafide, -spoof):.2f} %."
        )
    if threshold is not None:
        result.at_model_threshold = _compute_operating_point(scores, is_bonafide, recordings, threshold)
    if reject_real is not None:
        rejection_threshold = detection.compute_rejection_threshold(bonafide, int(reject_real * len(bonafide) + 1e-9))
        result.reject_real = _compute_operating_point(scores, is_bonafide, recordings, rejection_threshold)
    if asv_scores:
        asv = read_asv_scores(asv_scores, asv_keys, subset)
        result.min_tdcf, result.min_tdcf_2021 = detection.compute_min_tdcf(
            bonafide, spoof, asv["target"], asv["nontarget"], asv["spoof"]
        )
    return result


def _resolve_columns(rows: list[ScoreRow], by: Sequence[str]) -> list[str]:
    """Return the breakdown columns: `by`, or else `set` if there are several sets and `attack` if it exists."""
    available = {column for row in rows for column in row.attributes}
    columns = [name.lower() for name in by] or sorted(available & {"attack"})
    if missing := [column for column in columns if column not in available]:
        names = ", ".join(sorted(available)) or "none"
        raise CuratorError(f"There is no column '{missing[0]}' for --by. The columns are: {names}.")
    return ["set", *columns] if not by and len({row.attributes.get("set") for row in rows}) > 1 else columns


def _compute_breakdown(
    rows: list[ScoreRow], column: str, scores: Floats, is_bonafide: Bools, recordings: Ints
) -> dict[str, GroupMetrics]:
    """A group with only one class, such as an attack, is compared with all trials of the other class."""
    indices_by_value, groups = defaultdict(list), {}
    for index, row in enumerate(rows):
        indices_by_value[row.attributes.get(column, "-")].append(index)
    if (value_count := len(indices_by_value)) > _MAX_GROUPS:
        raise CuratorError(f"The column '{column}' has {value_count:,} values; --by allows at most {_MAX_GROUPS:,}.")
    class_rows = np.flatnonzero(is_bonafide), np.flatnonzero(~is_bonafide)
    for value, indices in sorted(indices_by_value.items()):
        members = np.array(indices)
        bonafide, spoof = members[is_bonafide[members]], members[~is_bonafide[members]]
        if len(bonafide) == len(class_rows[0]) and not len(spoof):
            continue  # The bona fide value of an attack column.
        compared = bonafide if len(bonafide) else class_rows[0], spoof if len(spoof) else class_rows[1]
        by_class = [scores[rows] for rows in compared]
        eer, min_dcf = detection.compute_eer(*by_class), detection.compute_min_dcf(*by_class)
        interval = compute_group_eer_interval(eer, *(len(np.unique(recordings[rows])) for rows in compared))
        groups[value] = GroupMetrics(len(bonafide), len(spoof), eer, min_dcf, interval)
    return groups
