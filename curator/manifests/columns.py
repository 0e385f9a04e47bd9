"""Assigning roles to a table's columns, by known names or by the user's `--column` options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from curator.errors import CuratorError
from curator.manifests.text import normalize_token

Aliases = Mapping[str, Sequence[str]]
"""The normalized column names for each role, in order of priority."""

HEADER_SEARCH_ROWS = 50  # heuristic: leading rows that are searched for a header
TRIAL_NAMES = ("trial", "trialid", "clipid", "uttid", "utteranceid", "utterance", "utt", "id")
PATH_NAMES = (
    *("path", "filepath", "audiopath", "audiofilepath", "wavpath", "file", "filename", "audiofile", "audio", "wav"),
    *("audiofilename", "wavfile", "wavfilename", "flacfilename", "relativepath", "fname"),
)
BOOLEAN_LABELS = {
    **dict.fromkeys(["isspoof", "isspoofed", "isfake", "issynthetic", "isdeepfake"], ("bonafide", "spoof")),
    **dict.fromkeys(["isbonafide", "isreal", "isgenuine"], ("spoof", "bonafide")),
}
"""The labels that false and true denote in each boolean column."""
LABEL_NAMES = (
    *("label", "cmlabel", "verdict", "class", "key", "labels", "cmkey", "classlabel"),
    *("groundtruth", "groundtruthlabel", "truth", "truelabel", "gt", *BOOLEAN_LABELS),
)
MILLISECOND_UNITS = ("ms", "msec", "millis", "milliseconds")
SAMPLE_UNITS = ("sample", "samples", "frame", "frames")
_SECOND_UNITS = ("", "s", "sec", "secs", "second", "seconds", "mmss", "hmmss", "hhmmss")


def _build_time_aliases(*words: str) -> tuple[str, ...]:
    """Return normalized names for variants such as `start`, `Start (s)` and `segment_start_time_ms`."""
    prefixes, nouns = ("", "seg", "segment", "clip", "span", "t", "time"), ("", "time", "in", "timein")
    stems = [prefix + word + noun for prefix in prefixes for word in words for noun in nouns]
    return tuple(stem + unit for stem in stems for unit in (*_SECOND_UNITS, *MILLISECOND_UNITS, *SAMPLE_UNITS))


_SPAN_COLUMNS: Aliases = {
    "start": (*_build_time_aliases("start", "begin", "onset"), "tmin"),
    "end": (*_build_time_aliases("end", "stop", "finish"), "tmax"),
    "offset": _build_time_aliases("offset"),
    "duration": _build_time_aliases("duration", "dur", "length"),
    "audio_channel": ("audiochannel", "channelselector", "channelindex"),
}
AUDIO_COLUMNS: Aliases = {"trial": TRIAL_NAMES, "path": PATH_NAMES, "label": LABEL_NAMES, **_SPAN_COLUMNS}
_ROLE_SYNONYMS = {"id": "trial", "file": "path", "stop": "end", "channel": "audiochannel"}


@dataclass(frozen=True)
class ColumnRoles:
    """The roles that a reader supports, and the columns that the user assigned to them."""

    aliases: Aliases
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The column name or 1-based number for each role. An empty name leaves the role unassigned."""
    sample_rate: int | None = None
    """Set if plain numbers in the time columns count samples."""

    @classmethod
    def from_options(cls, aliases: Aliases, columns: Mapping[str, str] | None, sample_rate: int | None = None) -> Self:
        roles, overrides = {normalize_token(role): role for role in aliases}, {}
        for key, name in (columns or {}).items():
            role = roles.get(_ROLE_SYNONYMS.get(normalize_token(key), normalize_token(key)))
            if role is None:
                raise CuratorError(f"'{key}' is not a valid role for --column. Choose from: {', '.join(aliases)}.")
            overrides[role] = str(name).strip()
        return cls(aliases, overrides, sample_rate)

    def get_known_names(self, *roles: str) -> set[str]:
        """Return the normalized column names for `roles`, by default for all roles."""
        roles = roles or tuple(self.aliases)
        overrides = {normalize_token(self.overrides.get(role, "")) for role in roles}
        aliases = {name for role in roles for name in self.aliases.get(role, ())}
        return aliases | {name for name in overrides if name and not name.isdecimal()}

    def is_positional(self) -> bool:
        names = list(filter(None, self.overrides.values()))
        return bool(names) and all(name.isdecimal() for name in names)

    def assign_columns(self, header: Sequence[str]) -> dict[str, int]:
        """Return each role's column index in `header`."""
        normalized = [normalize_token(name) for name in header]
        if duplicate := next((name for name in normalized if name and normalized.count(name) > 1), None):
            raise CuratorError(f"the column '{duplicate}' appears twice. Remove or rename one.")
        indices = {role: _find_column_index(name, header) for role, name in self.overrides.items() if name}
        if len(set(indices.values())) < len(indices):
            raise CuratorError(f"--column gives one column two roles, among: {format_names(indices)}.")
        unassigned = {name: index for index, name in enumerate(normalized) if index not in indices.values()}
        for role, names in self.aliases.items():
            if role not in self.overrides and (name := next((name for name in names if name in unassigned), None)):
                indices[role] = unassigned.pop(name)
        self._resolve_span_roles(indices)
        return indices

    def _resolve_span_roles(self, indices: dict[str, int]) -> None:
        if "offset" in indices:
            offset = indices.pop("offset")
            if "offset" in self.overrides or not {"start"} & (indices.keys() | self.overrides.keys()):
                indices["start"] = offset
            elif "start" in indices and not {"end", "duration"} & indices.keys():
                indices["end"] = offset  # in phonetics, the offset is the end that pairs with an onset
        # Without a start column, a duration is the length of the whole file.
        if "duration" not in self.overrides and ("start" not in indices or "end" in indices):
            indices.pop("duration", None)


def _find_column_index(name: str, header: Sequence[str]) -> int:
    normalized = [normalize_token(cell) for cell in header]
    if normalize_token(name) in normalized:
        return normalized.index(normalize_token(name))
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise CuratorError(f"there is no column '{name}'. The columns are: {format_names(header)}.")


def format_names(header: Iterable[str], max_count: int = 20) -> str:
    names = [name for name in header if name.isprintable() and name]
    return ", ".join(name[:40] for name in names[:max_count]) + (", ..." if len(names) > max_count else "")


def split_words(name: str) -> set[str]:
    """Return the lower-case words of a column name, split at separators and camelCase boundaries."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
