"""Zip, tar and Parquet files as directories: `shard.tar/calls/a.wav` is a valid location.

Members are copied to anonymous temporary files, so a member's name is never used as a path on disk.
"""

import errno
import lzma
import multiprocessing
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from itertools import count
from typing import IO, BinaryIO, NamedTuple

from curator.audio import tar
from curator.audio.file_views import BLOCK_BYTES, create_spooled_file
from curator.audio.filenames import decode_path, resolve_disk_path
from curator.errors import AudioError
from curator.progress import format_count, log_info

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".parquet")
_ARCHIVE_SUFFIX_PATTERN = re.compile(rf"({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})(?=/|$)", re.IGNORECASE)
_MAX_OPEN_ARCHIVES = 128  # resource limit: each cached index keeps a file descriptor open
MAX_MEMBER_BYTES = 2 * 1024**3  # resource limit on the temporary copy of a member
# zipfile raises RuntimeError for a password or an unknown compression method.
_READ_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, KeyError, RuntimeError),
)
_ZIP_UTF8_FLAG = 0x800
_READ_LOCK = threading.RLock()  # members share their archive's file position


class Member(NamedTuple):
    open: Callable[[], IO[bytes] | None]
    size: int = 0


class ArchiveIndex(dict[str, Member]):
    """The members of an archive by path. Finalizing the index closes the archive."""

    def __init__(self) -> None:
        self.open_files = ExitStack()
        self.cp437_names: dict[str, Member] = {}
        """The zip members whose UTF-8 names a workspace may have stored in the format's default encoding."""
        self.error: AudioError | None = None
        """Set if the index is incomplete. The members that it has are still readable."""
        self.renamed_paths: list[str] = []
        weakref.finalize(self, self.open_files.close)

    def add_member(self, name: str, member: Member) -> None:
        """As in extraction, the last member with a repeated `name` gets that path. Earlier ones get a suffix."""
        path = _normalize_member_name(name)
        if path in self:
            stem, suffix = posixpath.splitext(path)
            candidates = (f"{stem}~{number}{suffix}" for number in count(1))
            self.renamed_paths.append(next(candidate for candidate in candidates if candidate not in self))
            self[self.renamed_paths[-1]] = self[path]
        self[path] = member


def split_location(location: str) -> tuple[str, str] | None:
    """Return the archive's location and the member's path, or None if `location` is not in or of an archive."""
    with_slashes = location.replace(os.sep, "/")
    for match in _ARCHIVE_SUFFIX_PATTERN.finditer(with_slashes):
        if os.path.isfile(resolve_disk_path(location[: match.end()])):
            return location[: match.end()], with_slashes[match.end() + 1 :]
    return None


def _get_partial_index(archive: str) -> ArchiveIndex:
    path = resolve_disk_path(archive)
    status = os.stat(path)
    with _READ_LOCK:
        return _build_index(path, status.st_size, status.st_mtime_ns)


def get_index(archive: str) -> ArchiveIndex:
    """Return all members, or raise `AudioError` if the archive is damaged."""
    index = _get_partial_index(archive)
    if index.error:
        raise AudioError(index.error.kind, index.error.detail)
    return index


def open_member(archive: str, name: str) -> BinaryIO:
    index = _get_partial_index(archive)  # the reference keeps the archive open
    member = index.get(name) or index.cp437_names.get(name)
    if member is None:
        get_index(archive)
        raise AudioError("missing", f"no such file in {archive}")
    if member.size > MAX_MEMBER_BYTES:
        raise AudioError("too large", f"the archive member is over {MAX_MEMBER_BYTES >> 30} GB; unpack the archive")
    file = create_spooled_file(f"{archive}/{name}")
    with _READ_LOCK, _translate_errors(archive):
        if source := member.open():
            shutil.copyfileobj(source, file, BLOCK_BYTES)
    file.seek(0)
    return file


@contextmanager
def _translate_errors(archive: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EMFILE):  # not the archive's fault
            raise
        raise AudioError("unreadable", f"{archive} is damaged, locked or not an archive ({error})") from error


@lru_cache(_MAX_OPEN_ARCHIVES)
def _build_index(path: str, _size: int, _mtime_ns: int) -> ArchiveIndex:
    index, archive = ArchiveIndex(), decode_path(path)
    try:
        with _translate_errors(archive):
            _add_members(index, path)
    except AudioError as error:
        index.error = AudioError(error.kind, error.detail)  # a copy holds no traceback frames
    if index.renamed_paths and multiprocessing.parent_process() is None:
        log_info(
            f"{archive} has {format_count(len(index.renamed_paths), 'member')} whose name recurs later in it. "
            f"They are read with a suffix, such as {index.renamed_paths[0]}; the plain name is the last member."
        )
    return index


def _add_members(index: ArchiveIndex, path: str) -> None:
    file: IO[bytes] = index.open_files.enter_context(open(path, "rb"))  # noqa: SIM115
    if path.lower().endswith(".parquet"):
        from curator.audio import parquet  # pyarrow is slow to import

        index.update({name: Member(opener) for name, opener in parquet.index_members(file).items()})
    elif path.lower().endswith(".zip"):
        zip_file = zipfile.ZipFile(file)
        for entry in (entry for entry in zip_file.infolist() if not entry.is_dir()):
            name, member = _decode_zip_name(entry), Member(partial(zip_file.open, entry), entry.file_size)
            index.add_member(name, member)
            if name != entry.filename:
                index.cp437_names[_normalize_member_name(entry.filename)] = member
    else:
        if not path.lower().endswith(".tar"):
            file = tar.decompress_tar(file, index.open_files.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        for tar_file, info in tar.iter_members(file, decode_path(path)):
            index.add_member(info.name, Member(partial(tar_file.extractfile, info), info.size))


def _decode_zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag that says so, and `zipfile` then decodes them as CP437."""
    if not entry.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _normalize_member_name(name: str) -> str:
    return decode_path(posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/"))
