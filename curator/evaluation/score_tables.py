"""The rows of `score`: one for each trial, for each recording, or for each segment of a timeline."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator.detection.verdicts import RecordingVerdict, Region, judge_recording
from curator.detection.windows import WindowHead
from curator.types import Trial

Columns = dict[str, NDArray[Any]]
JudgedRecording = tuple[list[int], RecordingVerdict]
"""The rows of a recording's segments, and its verdict."""

SCORE_COLUMNS = ("cm-score", "region_score")
_TIMELINE_COLUMNS = ("recording", "channel", "start", "end")
_REGION_COLUMNS = ("region_start", "region_end", "region_score")


def build_trial_columns(trials: Sequence[Trial]) -> Columns:
    return {
        "filename": np.array([trial.name for trial in trials], object),
        "set": np.array([trial.set for trial in trials], object),
        "recording": np.array([trial.recording for trial in trials], object),
        "path": np.array([trial.span.location for trial in trials], object),
        "channel": np.array([trial.span.channel or 0 for trial in trials], int),
        "start": np.array([trial.span.start for trial in trials], float),
        "end": np.array([trial.end for trial in trials], float),
        "has_speech": np.array([trial.speech > 0 for trial in trials], bool),
    }


def concatenate_columns(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def judge_recordings(columns: Columns, head: WindowHead | None, threshold: float) -> list[JudgedRecording]:
    """Return the verdict on each recording, in order of appearance. With `head`, `columns` must have `windows`."""
    rows_by_recording = defaultdict(list)
    for row, key in enumerate(zip(columns["set"], columns["recording"], columns["path"], strict=True)):
        rows_by_recording[key].append(row)
    segments = list(map(Region, *(columns[name].tolist() for name in ("channel", "start", "end", "cm-score"))))
    windows = columns["windows"] if head else np.zeros((len(segments), 0))
    return [
        (rows, judge_recording([segments[row] for row in rows], windows[rows], head, threshold))
        for rows in rows_by_recording.values()
    ]


def aggregate_columns(columns: Columns, recordings: Sequence[JudgedRecording]) -> Columns:
    """Return one row for each recording, the lowest score first, with its most suspect region."""
    recordings = sorted(recordings, key=lambda recording: recording[1].score)
    first_rows = [rows[0] for rows, _ in recordings]
    channels, starts, ends, _ = zip(*(verdict.most_suspect for _, verdict in recordings), strict=True)
    aggregated = {
        "filename": columns["recording"][first_rows],
        "set": columns["set"][first_rows],
        "path": columns["path"][first_rows],
        "cm-score": np.array([verdict.score for _, verdict in recordings]),
        "audio_channel": np.array(channels),
        "start": np.array(starts),
        "end": np.array(ends),
    }
    for name, reduce in (("confidence", np.median), ("has_speech", np.any), ("is_known", np.all)):
        if name in columns:
            aggregated[name] = np.array([reduce(columns[name][rows]) for rows, _ in recordings])
    return aggregated


def build_region_columns(row_count: int, recordings: Sequence[JudgedRecording]) -> Columns:
    """Return the most suspect region of each segment."""
    regions = np.zeros((row_count, len(_REGION_COLUMNS)))
    for rows, verdict in recordings:
        regions[rows] = [segment.most_suspect[1:] for segment in verdict.segments]
    return dict(zip(_REGION_COLUMNS, regions.T, strict=True))


def select_output_columns(columns: Columns, *, by_recording: bool, timeline: bool) -> Columns:
    """Return the columns in their documented order. `set` is included only if two sets share an id."""
    has_duplicate_ids = len(set(columns["filename"])) < len(columns["filename"])
    names = ["filename", "cm-score", *_TIMELINE_COLUMNS * timeline, "confidence", "decision"]
    names += ["set"] * has_duplicate_ids + ["path", "audio_channel", "start", "end"] * by_recording
    return {name: columns[name] for name in (*names, *_REGION_COLUMNS) if name in columns}
