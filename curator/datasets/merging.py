"""Merging a manifest into a set: classifying its files as new, moved, changed or unreadable."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from curator.audio import locations
from curator.audio.inspection import RecordingInfo, Segment
from curator.config import ComputeConfig
from curator.datasets.inspection import inspect_files
from curator.datasets.trial_ids import WHOLE_FILE, TrialIdAllocator, format_id_suffix
from curator.errors import AudioError
from curator.manifests.entries import Manifest, ManifestEntry
from curator.manifests.row_counts import RowCounts
from curator.progress import create_progress_bar
from curator.store.erasure import Tombstones
from curator.types import ROUNDING_SECONDS, Role, Span, Trial, compute_content_key, format_channel_name

_DURATION_TOLERANCE_SECONDS = 0.1  # a manifest's duration this close to a file's length means all of it


@dataclass(frozen=True)
class RejectedFile:
    trial: str
    path: str
    reason: str
    detail: str


@dataclass
class AddResult:
    set: str
    role: Role
    added: int = 0
    """The number of new trials. One call yields several."""
    already_present: int = 0
    updated: int = 0
    """The number of trials whose path, label or attributes changed."""
    changed_audio: int = 0
    unlisted: int = 0
    set_aside: list[RejectedFile] = field(default_factory=list)
    passed_over: dict[str, int] = field(default_factory=dict)
    """The number of non-audio files in the directory, by extension."""
    cut: int = 0
    """The number of files and spans that were cut into segments."""
    split: int = 0
    """The number of files and spans whose channels differ and became separate trials."""
    forgotten: int = 0
    """The number of files and spans that were left out because `forget` erased their recording."""
    row_counts: RowCounts | None = None
    """The rows of a table that were read, used and left out. Those in `set_aside` are left out."""


def _is_segment(trial: Trial) -> bool:
    return trial.name not in (trial.parent, format_channel_name(trial.parent, trial.span.channel))


def _is_within_entry(trial: Trial, entry: ManifestEntry) -> bool:
    """Return whether the current time span of `entry` could have produced `trial`."""
    if trial.end > entry.max_seconds + _DURATION_TOLERANCE_SECONDS:
        return False
    if not _is_segment(trial):
        return trial.span[2:] == entry.span[2:]
    start, end = entry.span.start - ROUNDING_SECONDS, (entry.span.end or math.inf) + ROUNDING_SECONDS
    return start <= trial.span.start and trial.end <= end


def _is_segment_covered(trial: Trial, segment: Segment, entry: ManifestEntry) -> bool:
    """Return whether the retained `trial` makes a `segment` of the new segmentation redundant."""
    if trial.span.channel != segment.channel and None not in (trial.span.channel, segment.channel):
        return False
    has_overlap = trial.span.start < (segment.end or math.inf) and segment.start < (trial.span.end or math.inf)
    return has_overlap or entry.span[2:] == WHOLE_FILE


def _refresh_trial(trial: Trial, entry: ManifestEntry, stamp: str) -> Trial:
    """Return `trial` with the location, label and attributes of `entry`."""
    span = trial.span._replace(location=entry.span.location)
    problem = trial.problem if trial.excerpt else None
    return replace(trial, span=span, label=entry.label, attributes=entry.attributes, stamp=stamp, problem=problem)


class ManifestMerger:
    """Computes the changes that make a set's trials match a manifest. Registered audio is never segmented again."""

    def __init__(
        self, existing: list[Trial], manifest: Manifest, result: AddResult, tombstones: Tombstones | None
    ) -> None:
        self._manifest, self._result, self._tombstones = manifest, result, tombstones
        self._ids = TrialIdAllocator(existing, manifest, result.set)

    def compute_changes(self, compute: ComputeConfig) -> Iterator[list[Trial]]:
        """Yield the trials to save, one list per manifest entry."""
        unread: dict[str, list[ManifestEntry]] = defaultdict(list)
        for entry in self._manifest.entries:
            if entry.rejection_reason:
                yield self._reject_entry(entry, "", AudioError("refused", entry.rejection_reason))
            elif trials := self._find_unchanged_trials(entry):
                updated = [replace(trial, label=entry.label, attributes=entry.attributes) for trial in trials]
                yield self._reconcile_trials(trials, updated)
            else:
                unread[entry.span.location].append(entry)
        with create_progress_bar("Reading audio", len(unread), "file") as progress:
            for entries, (stamp, info) in zip(unread.values(), inspect_files(unread, compute), strict=True):
                for entry in entries:
                    yield self._merge_entry(entry, stamp, info)
                progress.update()

    def _find_unchanged_trials(self, entry: ManifestEntry) -> list[Trial]:
        """Return the existing trials of `entry` if its file, span and channel are unchanged, else an empty list."""
        trials = [trial for trial in self._ids.find_trials_at_location(entry) if not trial.problem]
        if not trials or trials[0].stamp != locations.read_stamp(entry.span.location):
            return []
        if trials[-1].end > entry.max_seconds + _DURATION_TOLERANCE_SECONDS:
            return []
        first = trials[0]
        is_split = first.name.startswith(format_channel_name(first.parent, first.span.channel))
        has_same_span = entry.span[2:] == (WHOLE_FILE if _is_segment(first) else first.span[2:])
        return trials if has_same_span and (is_split or first.span.channel == entry.span.channel) else []

    def _merge_entry(self, entry: ManifestEntry, stamp: str, info: RecordingInfo | AudioError) -> list[Trial]:
        if isinstance(info, AudioError):
            return self._reject_entry(entry, "", info)
        if self._tombstones and info.digest in self._tombstones:
            self._result.forgotten += 1
            self._exclude_row(entry, "forgotten")
            return []
        _, channel, start, end = entry.span
        if info.seconds > entry.max_seconds + _DURATION_TOLERANCE_SECONDS:
            end = entry.max_seconds
        try:
            segments = info.find_segments(start, end, channel=channel, is_utterance=self._manifest.has_utterances)
        except AudioError as error:
            return self._reject_entry(entry, info.digest, error.with_traceback(None))
        suffixes = [format_id_suffix(segment, entry) for segment in segments]
        parent = self._ids.allocate_parent_id(entry, info.digest, suffixes)
        existing, recording = self._ids.get_trials(parent, entry), self._ids.allocate_recording_id(entry, parent)
        retained = [trial for trial in existing if trial.digest == info.digest and _is_within_entry(trial, entry)]
        new_trials = [
            Trial(
                id=0,
                name=parent + suffix,
                set=self._result.set,
                parent=parent,
                content_key=compute_content_key(info.digest, *segment[:3]),
                span=Span(entry.span.location, *segment[:3]),
                seconds=segment.seconds,
                label=entry.label,
                attributes=entry.attributes,
                digest=info.digest,
                stamp=stamp,
                speech=segment.speech_fraction,
                recording=recording,
            )
            for segment, suffix in zip(segments, suffixes, strict=True)
            if not (retained and any(_is_segment_covered(trial, segment, entry) for trial in retained))
            and (segment.channel == channel or not self._ids.has_channel(parent, entry, segment.channel))
        ]
        if new_trials:
            self._result.cut += new_trials[0].span[2:] != (start, end) or new_trials[-1].span[2:] != (start, end)
            self._result.split += new_trials[0].span.channel != channel
        retained = [_refresh_trial(trial, entry, stamp) for trial in retained]
        return self._reconcile_trials(existing, retained + new_trials)

    def _exclude_row(self, entry: ManifestEntry, reason: str) -> None:
        if self._result.row_counts:
            self._result.row_counts.exclude_row(entry.row, reason, was_used=True)

    def _reject_entry(self, entry: ManifestEntry, digest: str, problem: AudioError) -> list[Trial]:
        name = self._ids.allocate_parent_id(entry, digest)
        existing = self._ids.get_trials(name, entry)
        self._result.set_aside.append(RejectedFile(name, entry.span.location, problem.kind, problem.detail))
        self._exclude_row(entry, f"set aside as {problem.kind}")
        if existing and existing[0].digest:  # keep the stored digest, so that the file can be relinked
            has_same_location = existing[0].span.location == entry.span.location
            return [replace(trial, problem=problem) for trial in existing if has_same_location and not trial.problem]
        trial = Trial(existing[0].id if existing else 0, name, self._result.set, name, "", entry.span, 0.0, entry.label)
        return [replace(trial, problem=problem, recording=self._ids.allocate_recording_id(entry, name))]

    def _reconcile_trials(self, existing: list[Trial], expected: list[Trial]) -> list[Trial]:
        """Return the `expected` trials that differ from `existing`, and the obsolete trials marked as changed."""
        if not existing:
            self._result.added += len(expected)
            return expected
        by_name, changed = {trial.name: trial for trial in existing}, []
        repaired = [trial for trial in existing if not trial.content_key]  # files that were rejected earlier
        for trial in expected:
            old = by_name.pop(trial.name, None) or (by_name.pop(repaired.pop().name, None) if repaired else None)
            trial = replace(trial, id=old.id) if old else trial
            if not trial.excerpt:
                self._count_change(old, trial)
            if trial != old:
                changed.append(trial)
        problem = AudioError("changed", "the recording changed, and no longer has this segment")
        obsolete = [replace(trial, problem=problem) for trial in by_name.values() if not trial.problem]
        self._result.changed_audio += sum(not trial.excerpt for trial in obsolete)
        return changed + obsolete

    def _count_change(self, old: Trial | None, new: Trial) -> None:
        if old is None or not old.content_key:
            self._result.added += 1
        elif old.content_key != new.content_key:
            self._result.changed_audio += 1
        elif replace(new, stamp=old.stamp) == old:
            self._result.already_present += 1
        else:
            self._result.updated += 1
