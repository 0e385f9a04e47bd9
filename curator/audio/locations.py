"""Access to locations: local paths, members of archives, or fsspec URLs that the user named."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from curator.audio import archives, remote
from curator.audio.file_views import BLOCK_BYTES
from curator.audio.filenames import decode_path, resolve_disk_path
from curator.errors import AudioError

AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".mp3", ".ogg", ".opus", ".m4a", ".oga", ".aac", ".webm", ".aif", ".aiff", ".sph", ".mp4"),
    *(".amr", ".awb", ".caf", ".au", ".snd", ".aifc", ".w64", ".wma", ".wv", ".ape", ".spx", ".mp2", ".ac3", ".m4b"),
    *(".mka", ".mkv", ".mov", ".3gp", ".3ga", ".avi", ".flv", ".gsm", ".g722", ".ul", ".ulaw", ".al", ".alaw", ".sln"),
)
"""Extensions that are always treated as audio. A file with another extension is audio if it decodes."""
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")


def is_url(location: str) -> bool:
    return ":" in location and _URL.match(location) is not None


@contextmanager
def open_location(location: str) -> Iterator[BinaryIO]:
    try:
        file = remote.open_url(location) if is_url(location) else _open_local(location)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise AudioError("missing", "no such file") from error
    except PermissionError as error:
        raise AudioError(remote.ACCESS_DENIED, str(error)) from error
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:  # the temporary directory is full
            raise
        raise AudioError("unreadable", str(error)) from error
    with file:
        yield file


def _open_local(location: str) -> BinaryIO:
    if parts := archives.split_location(location):
        if parts[1]:
            return archives.open_member(*parts)
        if not location.lower().endswith(".parquet"):
            archives.get_index(location)  # a listing names a damaged archive as one file, and this raises its error
    path = resolve_disk_path(location)
    if os.path.exists(path) and not os.path.isfile(path):
        raise AudioError("unreadable", "not a regular file")  # opening a pipe would block indefinitely
    return open(path, "rb")


def is_file(location: str) -> bool:
    """Return whether a local location is a file, on disk or in an archive."""
    if os.path.isfile(resolve_disk_path(location)):
        return True
    parts = archives.split_location(location)
    return parts is not None and parts[1] in archives.get_index(parts[0])


def read_stamp(location: str) -> str | None:
    """Return a cheap version identifier that changes when the file does, or None if the file is missing."""
    if is_url(location):
        return remote.read_stamp(location)
    try:
        status = _stat_location(location)
    except PermissionError:
        return remote.create_unique_stamp()  # opening the file then reports the cause
    except (OSError, ValueError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"


def _stat_location(location: str) -> os.stat_result:
    try:
        return os.stat(resolve_disk_path(location))
    except OSError:  # for a member, NotADirectoryError on POSIX and FileNotFoundError on Windows
        if parts := archives.split_location(location):
            return os.stat(resolve_disk_path(parts[0]))
        raise


def compute_digest(file: BinaryIO) -> str:
    """Return a truncated SHA-256 of the file's bytes, and rewind the file."""
    file.seek(0)
    hasher = hashlib.sha256()
    while block := file.read(BLOCK_BYTES):
        hasher.update(block)
    file.seek(0)
    return hasher.hexdigest()[:32]


def list_files(directory: str) -> list[str]:
    """Return the sorted relative paths under a directory or archive. A hidden directory is listed as one file."""
    if is_url(directory):
        return remote.list_files(directory)
    if parts := archives.split_location(directory):
        prefix = parts[1] and f"{parts[1]}/"
        return sorted(name.removeprefix(prefix) for name in archives.get_index(parts[0]) if name.startswith(prefix))
    return sorted(map(decode_path, _walk_directory(resolve_disk_path(directory), "", set())))


def _walk_directory(directory: str, prefix: str, ancestors: set[str]) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a symlink cycle
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                yield from _walk_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
            else:
                yield prefix + entry.name
