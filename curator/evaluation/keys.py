"""Joining a score file to its keys (ground-truth labels), with no workspace."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from curator.errors import CuratorError
from curator.evaluation.measures import select_subset
from curator.manifests.labels import LabelRow, read_keys
from curator.manifests.row_counts import RowCounts
from curator.manifests.scores import ScoreRow, read_scores
from curator.trials.recordings import compute_recording_score, derive_recording_label
from curator.trials.references import AudioReference
from curator.trials.resolver import NameResolver
from curator.types import CLASS_NAMES, format_channel_name, format_segment_name, get_file_stem

_PARENT_AND_SUFFIX = re.compile(r"(.+)(?:-ch(\d+)|@\d+\.\d\d-\d+\.\d\d)", re.DOTALL)


@dataclass(frozen=True)
class JoinedScores:
    rows: list[ScoreRow]
    """A labelled row for each key in `subset`, with a NaN score if it has none."""
    subset: str | None
    row_counts: dict[str, RowCounts]
    """By file."""


class _ScoreIndex:
    """Finds a key's score rows by the ids that `add` assigns, with general name resolution as the fallback."""

    def __init__(self, rows: list[ScoreRow], keys_name: str) -> None:
        self._rows, self._keys_name = rows, keys_name
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_parent: dict[tuple[str, int | None], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            self._by_name[row.trial].append(index)
            parent, channel = row.trial, None
            while match := _PARENT_AND_SUFFIX.fullmatch(parent):
                parent, channel = match[1], int(match[2]) if match[2] else channel
                self._by_parent[parent, channel].append(index)
        self._channels = {channel for _, channel in self._by_parent}

    def find_rows(self, key: LabelRow) -> list[int]:
        """Return the row indices of the key's trial, else of its segments and channels, else of its whole recording."""
        for name in self._iter_trial_names(key):
            channels = self._channels if key.channel is None else [key.channel, None]
            exact = self._by_name.get(format_channel_name(name, key.channel)) or self._by_name.get(name)
            if indices := exact or [i for channel in channels for i in self._by_parent.get((name, channel), ())]:
                return indices
        for name in (key.attributes.get("recording", ""), *self._list_file_names(key)):
            if indices := self._by_name.get(name, []):  # As `score --by-recording` writes it.
                return indices
        return [trial.id for trial in self._resolver.resolve_or_empty(AudioReference.from_row(key))]

    @cached_property
    def _resolver(self) -> NameResolver:
        return NameResolver.from_names(row.trial for row in self._rows)

    def _list_file_names(self, key: LabelRow) -> list[str]:
        """Return the most specific name first, since only one of several files with the same stem gets it as its id."""
        return [key.location, f"{self._keys_name}/{key.path}", key.path, get_file_stem(key.path)] if key.path else []

    def _iter_trial_names(self, key: LabelRow) -> Iterator[str]:
        if key.trial != key.path:
            yield key.trial
            return
        for name in self._list_file_names(key):
            yield format_segment_name(format_channel_name(name, key.channel), key.start, key.end)
            yield format_segment_name(name, key.start, key.end)


def join_keys(
    scores_path: Path,
    keys_path: Path,
    *,
    bonafide_is: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sample_rate: int | None = None,
    subset: str | None = None,
) -> JoinedScores:
    """Join scores to keys by name.

    A key that was cut into segments gets their recording score. Keys that share a recording's score become one row.
    In `columns`, `trial` applies to the score file if `score` is named too, and otherwise to the keys.
    """
    columns = columns or {}
    score_columns = {role: name for role, name in columns.items() if "score" in columns and role in ("score", "trial")}
    key_columns = {role: name for role, name in columns.items() if role not in score_columns}
    keys = read_keys(keys_path, bonafide_is, columns=key_columns, encoding=encoding, sample_rate=sample_rate)
    key_ids = {key.trial for key in keys}
    rows = read_scores(scores_path, bonafide_is, columns=score_columns, encoding=encoding, key_ids=key_ids)
    key_scores = [ScoreRow(key.trial, np.nan, key.label, key.attributes, index) for index, key in enumerate(keys)]
    selected, subset = select_subset(key_scores, subset)
    selected_indices = {row.row for row in selected}
    score_index, unscored, keyed_indices = _ScoreIndex(rows, keys_path.name), [], set()
    matches: dict[tuple[int, ...], list[LabelRow]] = defaultdict(list)
    for index, key in enumerate(keys):
        if index not in selected_indices:
            keys.counts.exclude_row(key.row, "in another subset", was_used=True)
            continue
        if indices := score_index.find_rows(key):
            matches[tuple(indices)].append(key)
        else:
            unscored.append(key_scores[index])
        if key.label in CLASS_NAMES:
            keyed_indices.update(indices)
        else:
            keys.counts.exclude_row(key.row, f"labelled {key.label}", was_used=True)
    for index, row in enumerate(rows):
        if index not in keyed_indices:
            rows.counts.exclude_row(row.row, f"with no key in {subset}" if subset else "with no key", was_used=True)
    joined = [_merge_rows([rows[i] for i in indices], group, keys_path) for indices, group in matches.items()]
    return JoinedScores(joined + unscored, subset, {str(scores_path): rows.counts, str(keys_path): keys.counts})


def _merge_rows(rows: list[ScoreRow], keys: list[LabelRow], keys_path: Path) -> ScoreRow:
    first = keys[0]
    if len(rows) == len(keys) == 1:
        return ScoreRow(first.trial, rows[0].score, first.label, first.attributes)
    rows = list({(row.trial, row.score): row for row in rows}.values())  # The same audio may be in two sets.
    if len({row.attributes.get("set") for row in rows}) > 1:
        raise CuratorError(f"'{first.trial}' has scores in several sets. Score one set, with --set.")
    labels: dict[tuple[object, ...], str] = {}
    for key in keys:
        is_other_file = key.location != first.location or (not key.path and key.trial != first.trial)
        if is_other_file or labels.setdefault((key.channel, key.start, key.end), key.label) != key.label:
            raise CuratorError(
                f"{keys_path}, rows {first.row} and {key.row}: '{first.trial}' and '{key.trial}' "
                f"both match the score of '{rows[0].trial}'. Use the same ids in the two files."
            )
    channels = [AudioReference.parse_name(row.trial).channel for row in rows]
    score = compute_recording_score(np.array([row.score for row in rows]), channels)
    return ScoreRow(first.trial, score, derive_recording_label(labels.values()), first.attributes)
