"""References to audio as users write them: ids, paths in any notation, channels and spans."""

import hashlib
import os
import posixpath
import re
import unicodedata
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from curator.audio import locations
from curator.errors import AudioError
from curator.manifests.protocols import escape_protocol_field
from curator.types import get_file_stem

if TYPE_CHECKING:
    from curator.manifests.labels import LabelRow

_PART_PATTERN = re.compile(r"(.+?)(?:-ch(\d+))?(?:@(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?))?", re.DOTALL)
_ROOT_PATTERN = re.compile(r"[A-Za-z]:/|/+[^/]+")
_MAX_STEM_BYTES = 180  # leaves room for suffixes within the 255 bytes that file systems allow

normalize_unicode = partial(unicodedata.normalize, "NFC")


class AudioReference(NamedTuple):
    """An unresolved reference to a recording or a part of one."""

    name: str = ""
    """An id or a path."""
    path: str = ""
    """A value that is known to be a path."""
    location: str = ""
    """The resolved `path`, if it is relative to something other than the working directory."""
    channel: int | None = None
    start: float = 0.0
    """In seconds from the start of the file, as is `end`."""
    end: float | None = None
    set: str = ""

    @classmethod
    def from_row(cls, row: "LabelRow") -> Self:
        name = "" if row.trial == row.path else row.trial
        return cls(name, row.path, row.location, row.channel, row.start, row.end, row.set)

    @classmethod
    def parse_name(cls, name: str) -> Self:
        """Parse the channel and span in a name such as `call-ch1@30-36`."""
        base, channel, start, end = match.groups() if (match := _PART_PATTERN.fullmatch(name)) else (name, "", "", "")
        channel_index = int(channel) if channel else None
        return cls(base, channel=channel_index, start=float(start or 0), end=float(end or 0) or None)

    @property
    def has_span(self) -> bool:
        return bool(self.start or self.end)

    @property
    def is_part(self) -> bool:
        return self.has_span or self.channel is not None

    @property
    def absolute_location(self) -> str:
        text = self.location or self.path or self.name
        return text if locations.is_url(text) else os.path.abspath(os.path.expanduser(text))

    def __str__(self) -> str:
        channel = "" if self.channel is None else f", channel {self.channel}"
        end = f"{self.end:g} s" if self.end else "the end"
        return f"'{self.name or self.path}'{channel}" + (f", from {self.start:g} s to {end}" if self.has_span else "")


def normalize_path(text: str) -> str:
    """Return `text` in NFC, with forward slashes and without `.` or `..` components."""
    return re.sub(r"^(\.\./)+", "", posixpath.normpath(normalize_unicode(text).replace("\\", "/")))


def strip_audio_extension(path: str) -> str:
    stem, extension = posixpath.splitext(path)
    return stem if extension.lower() in locations.AUDIO_SUFFIXES else path


def get_candidate_stems(text: str) -> set[str]:
    """Return the file stems that `text` may denote. A dot in it need not start an extension."""
    name = normalize_unicode(text).replace("\\", "/").rpartition("/")[2]
    return {name, get_file_stem(name)}


def has_common_suffix(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


def is_from_another_machine(path: str) -> bool:
    root = _ROOT_PATTERN.match(path)
    return root is not None and not os.path.exists(root.group())


def compute_local_digest(location: str) -> str:
    """Return the digest of the local file at `location`, or "". A URL in a user's table is never opened."""
    if locations.is_url(location):
        return ""
    try:
        with locations.open_location(location) as file:
            return locations.compute_digest(file)
    except AudioError:
        return ""


def to_file_stem(name: str) -> str:
    """Convert a trial id to a valid prefix for a file name. A long id is truncated, and ends in its hash."""
    stem = escape_protocol_field(name).encode()
    if len(stem) > _MAX_STEM_BYTES:
        suffix = f"~{hashlib.sha256(stem).hexdigest()[:16]}".encode()
        stem = stem[: _MAX_STEM_BYTES - len(suffix)] + suffix
    return stem.decode(errors="ignore")
