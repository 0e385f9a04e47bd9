"""Allocating ids to manifest entries. An id survives a move of its file, and is never reused for other audio."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from curator.audio import locations
from curator.audio.inspection import Segment
from curator.errors import CuratorError
from curator.manifests.entries import Manifest, ManifestEntry
from curator.types import Trial, format_channel_name, format_segment_name

WHOLE_FILE = (0.0, None)  # the start and end of a span that covers its whole file


def _get_stem(entry: ManifestEntry) -> str:
    return posixpath.splitext(posixpath.basename(entry.relative_path))[0]


def format_id_suffix(segment: Segment, entry: ManifestEntry) -> str:
    """Return the suffix of a trial id: the channel and time span of `segment`, where they differ from `entry`."""
    suffix = "" if segment.channel == entry.span.channel else format_channel_name("", segment.channel)
    return suffix if segment[1:3] == entry.span[2:] else format_segment_name(suffix, segment.start, segment.end)


class TrialIdAllocator:
    def __init__(self, existing: Sequence[Trial], manifest: Manifest, set_name: str) -> None:
        self._source, self._set_name, entries = manifest.source, set_name, manifest.entries
        self._trials_by_parent: dict[str, list[Trial]] = defaultdict(list)
        self._parents_by_location: dict[str, set[str]] = defaultdict(set)
        for trial in existing:
            self._trials_by_parent[trial.parent].append(trial)
            self._parents_by_location[trial.span.location].add(trial.parent)
        self._recording_by_location = {trial.span.location: trial.recording for trial in existing}
        self._used_ids = {name for trial in existing for name in (trial.name, trial.parent)}
        self._used_recording_ids = set(self._recording_by_location.values())
        self._claimed_ids: set[tuple[str, int | None]] = set()
        self._row_counts = Counter(entry.span.location for entry in entries)
        self._row_stems = Counter(entry.name or _get_stem(entry) for entry in entries)
        self._file_stems = Counter(map(_get_stem, {entry.span.location: entry for entry in entries}.values()))
        for entry in entries if existing else ():
            self._check_id_conflict(entry)

    def _check_id_conflict(self, entry: ManifestEntry) -> None:
        trials = self._trials_by_parent.get(entry.name or "")
        if not trials or not trials[0].digest or trials[0].span.location == entry.span.location:
            return
        if entry.rejection_reason or not locations.read_stamp(entry.span.location):
            return
        with locations.open_location(entry.span.location) as file:
            if locations.compute_digest(file) != trials[0].digest:
                raise CuratorError(
                    f"{self._source}, row {entry.row}: the set '{self._set_name}' already has '{entry.name}', "
                    f"with other audio ({trials[0].span.location}). Add this as a new set with --name."
                )

    def get_trials(self, parent: str, entry: ManifestEntry) -> list[Trial]:
        """Return the existing trials with this `parent` id, restricted to the channel of `entry` if it has one."""
        trials = self._trials_by_parent.get(parent, ())
        return [trial for trial in trials if entry.span.channel in (None, trial.span.channel)]

    def find_trials_at_location(self, entry: ManifestEntry) -> list[Trial]:
        """Return the trials that `entry` produced earlier from the same path."""
        parents = self._parents_by_location.get(entry.span.location)
        names = (name for name in self._generate_ids(entry) if name in parents) if parents else ()
        return next((trials for name in names if (trials := self.get_trials(name, entry))), [])

    def has_channel(self, parent: str, entry: ManifestEntry, channel: int | None) -> bool:
        """Return whether this `channel` of the entry's file was added separately."""
        return format_channel_name(parent, channel) in self._parents_by_location.get(entry.span.location, ())

    def allocate_parent_id(self, entry: ManifestEntry, digest: str, suffixes: Sequence[str] = ()) -> str:
        """Return the previous id of `entry`, or else the first candidate that is unused with all `suffixes`."""
        name = self._find_previous_id(entry, digest) if self._trials_by_parent else None
        for candidate in () if name else self._generate_ids(entry):
            if self._used_ids.isdisjoint([candidate + suffix for suffix in ("", *suffixes)]):
                name = candidate
                break
        if name is None:
            raise CuratorError(f"The set '{self._set_name}' already has '{entry.name}'. Add a new set with --name.")
        if name in self._trials_by_parent:
            self._claimed_ids.add((name, entry.span.channel))
        self._used_ids.update([name + suffix for suffix in ("", *suffixes)])
        return name

    def _find_previous_id(self, entry: ManifestEntry, digest: str) -> str | None:
        for name in self._generate_ids(entry):
            trials = self.get_trials(name, entry)
            if not trials or (name, entry.span.channel) in self._claimed_ids:
                continue
            first = trials[0]
            if entry.name or first.span.location == entry.span.location or self._has_moved(first, entry, digest):
                return name
        return None

    def allocate_recording_id(self, entry: ManifestEntry, parent: str) -> str:
        """Return the id of the entry's file."""
        location = entry.span.location
        if location not in self._recording_by_location:
            if trials := self._trials_by_parent.get(parent):  # the file has moved
                recording_id = trials[0].recording
            else:
                candidates = self._generate_recording_ids(entry, parent)
                recording_id = next((name for name in candidates if name not in self._used_recording_ids), location)
            self._recording_by_location[location] = recording_id
            self._used_recording_ids.add(recording_id)
        return self._recording_by_location[location]

    def _generate_recording_ids(self, entry: ManifestEntry, parent: str) -> Iterator[str]:
        if entry.span[2:] == WHOLE_FILE and self._row_counts[entry.span.location] == 1:
            yield parent
        if "recording" in entry.attributes:
            yield entry.attributes["recording"]
        stem, *paths = self._list_path_names(entry)
        yield from paths if self._file_stems[stem] > 1 else (stem, *paths)

    def _generate_ids(self, entry: ManifestEntry) -> Iterator[str]:
        """Yield the candidate ids of `entry`, in order of preference."""
        for name in [entry.name] if entry.name else self._generate_path_ids(entry):
            yield name
            if entry.span.channel is not None:
                yield format_channel_name(name, entry.span.channel)

    def _generate_path_ids(self, entry: ManifestEntry) -> Iterator[str]:
        stem_counts = self._row_stems if entry.span[2:] == WHOLE_FILE else self._file_stems
        stem, *paths = (format_segment_name(name, *entry.span[2:]) for name in self._list_path_names(entry))
        # A stem that collides now may still be this file's id from an earlier `add`.
        if stem_counts[_get_stem(entry)] == 1 or stem in self._trials_by_parent:
            yield stem
        yield from paths

    def _list_path_names(self, entry: ManifestEntry) -> list[str]:
        stem, relative_path, location = _get_stem(entry), entry.relative_path, entry.span.location
        qualified_path = f"{posixpath.basename(self._source)}/{relative_path}"
        others = self._trials_by_parent.get(stem) or self._trials_by_parent.get(relative_path)
        if others and others[0].span.location != location and others[0].span.location.endswith(f"/{relative_path}"):
            return [stem, qualified_path, location, relative_path]  # the relative path would match both files
        return [stem, relative_path, qualified_path, location]

    def _has_moved(self, trial: Trial, entry: ManifestEntry, digest: str) -> bool:
        is_unique = self._row_stems[_get_stem(entry)] == 1 or trial.parent != _get_stem(entry)
        return bool(digest) and trial.digest == digest and (is_unique or not locations.read_stamp(trial.span.location))
