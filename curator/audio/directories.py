"""Classifying the files under a directory as audio or other."""

import os
import posixpath
from collections import Counter
from dataclasses import dataclass, field

from curator.audio import archives, locations
from curator.audio.decode import open_audio
from curator.audio.filenames import resolve_disk_path
from curator.errors import AudioError

# Skipped without probing, since corpora have one or more such files for every clip.
_NON_AUDIO_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".toml", ".md", ".html", ".log", ".lab", ".cls"),
    *(".textgrid", ".rttm", ".srt", ".vtt", ".npy", ".npz", ".pt", ".pth", ".pkl", ".png", ".jpg", ".jpeg", ".pdf"),
    *(".xlsx", ".py", ".sh", ".gz", *archives.ARCHIVE_SUFFIXES),
)


@dataclass
class DirectoryListing:
    audio_paths: list[str] = field(default_factory=list)
    """Relative to the directory, as are `other_paths`."""
    other_paths: list[str] = field(default_factory=list)

    def count_other_files(self) -> dict[str, int]:
        """Return the number of non-audio files of each type, in descending order."""
        return dict(Counter(map(_get_file_type, self.other_paths)).most_common())


def is_hidden(path: str) -> bool:
    return path.startswith(".") or "/." in path


def _get_file_type(path: str) -> str:
    if is_hidden(path):
        return "hidden"
    return posixpath.splitext(path)[1].lower() or "without an extension"


def is_directory(location: str) -> bool:
    """Return whether a local location is a directory, an archive, or a directory in an archive."""
    if parts := archives.split_location(location):
        archive, member = parts
        return not member or any(name.startswith(f"{member}/") for name in archives.get_index(archive))
    return os.path.isdir(resolve_disk_path(location))


def is_audio(location: str) -> bool:
    """Decide by a known extension, so that a corrupt `.wav` is reported, and otherwise by decoding the first block."""
    name = location.lower()
    if name.endswith(locations.AUDIO_SUFFIXES):
        return True
    if name.endswith(_NON_AUDIO_SUFFIXES):
        return False
    try:
        with open_audio(location) as decoder:
            return next(decoder.iter_mono_blocks(None), None) is not None
    except AudioError as error:
        return error.kind not in ("unreadable", "missing", "cut")


def list_directory(directory: str) -> DirectoryListing:
    """List archives' members only if `directory` has no other audio: archives often lie beside their contents."""
    listing, previous_path = DirectoryListing(), None
    for path in locations.list_files(directory):
        # A Latin-1 name and its UTF-8 equivalent decode to the same path, which opens only the UTF-8 one.
        is_included = path != previous_path and not is_hidden(path) and is_audio(f"{directory}/{path}")
        (listing.audio_paths if is_included else listing.other_paths).append(path)
        previous_path = path
    if listing.audio_paths or locations.is_url(directory) or archives.split_location(directory):
        return listing
    expanded = DirectoryListing()
    for path in listing.other_paths:
        is_archive = not is_hidden(path) and path.lower().endswith(archives.ARCHIVE_SUFFIXES)
        if is_archive and not path.lower().endswith(".parquet"):
            try:
                members = list_directory(f"{directory}/{path}")
            except AudioError:  # opening the path raises the error again, which sets only this archive aside
                expanded.audio_paths.append(path)
                continue
            expanded.audio_paths += [f"{path}/{name}" for name in members.audio_paths]
            expanded.other_paths += [f"{path}/{name}" for name in members.other_paths]
        else:
            expanded.other_paths.append(path)
    return expanded
