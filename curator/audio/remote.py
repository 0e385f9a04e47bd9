"""Files in remote stores, through fsspec."""

import errno
import io
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from curator.audio.file_views import ByteRange, FileView, create_spooled_file
from curator.errors import AudioError, CuratorError
from curator.extras import format_install_hint

ACCESS_DENIED = "access denied"
_MAX_DOWNLOAD_BYTES = 64 << 20  # heuristic: a larger object is read by range requests, so that a span costs less
_DENIED_STATUSES = (401, 403)
_MISSING_STATUSES = (404, 410)
# Keys of `info` in lower case, by priority. `ukey` is unusable: it hashes all of `info`, or for HTTP only the URL.
_VERSION_KEYS = (
    *("etag", "md5hash", "content-md5", "digest", "crc32c", "sha", "blob_id"),
    *("mtime", "lastmodified", "last-modified", "last_modified", "updated", "modify", "created"),
)


def create_unique_stamp() -> str:
    """Return a stamp that equals no stored one, so that the file is verified by its digest."""
    return f"unverified:{uuid.uuid4().hex}"


def _open_filesystem(url: str) -> tuple[Any, str]:
    import fsspec  # slow to import

    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        advice = f" For S3 and HTTP: {format_install_hint('remote')}" if isinstance(error, ImportError) else ""
        raise CuratorError(f"Cannot open {url.partition(':')[0]}:// locations: {error}.{advice}") from error


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Raise `AudioError` if one object is missing or denied, and `CuratorError` if the store does not answer."""
    try:
        yield
    except Exception as error:  # each backend has its own exception classes
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        # fsspec's HTTP backend wraps every failure in FileNotFoundError(url).
        is_wrapped = url.startswith("http") and isinstance(error, FileNotFoundError)
        cause = (error.__cause__ if is_wrapped else None) or error
        status = getattr(cause, "status", None)
        if isinstance(cause, FileNotFoundError) or status in _MISSING_STATUSES:
            raise AudioError("missing", "no such file") from error
        if isinstance(cause, PermissionError) or status in _DENIED_STATUSES:
            raise AudioError(ACCESS_DENIED, f"check the credentials and permissions ({cause})") from error
        raise CuratorError(
            f"Cannot reach {url} ({type(cause).__name__}: {cause}). Check the endpoint, network and credentials, and "
            "run the command again."
        ) from error


class _RemoteView(FileView):
    def readinto(self, buffer: Any) -> int:
        with _translate_errors(self.name):
            return super().readinto(buffer)


def open_url(url: str) -> BinaryIO:
    filesystem, path = _open_filesystem(url)
    with _translate_errors(url):
        source = filesystem.open(path, "rb")
        size = getattr(source, "size", None) or 0
        if size > _MAX_DOWNLOAD_BYTES and not url.startswith("http"):  # an HTTP server need not support ranges
            return io.BufferedReader(_RemoteView([ByteRange(source, 0, size)], url))
        file = create_spooled_file(url)
        with source if size <= _MAX_DOWNLOAD_BYTES else filesystem.open(path, "rb", block_size=0) as stream:
            shutil.copyfileobj(stream, file, _MAX_DOWNLOAD_BYTES)
    file.seek(0)
    return file


def read_stamp(url: str) -> str | None:
    filesystem, path = _open_filesystem(url)
    try:
        with _translate_errors(url):
            info = {key.lower(): value for key, value in filesystem.info(path).items()}
    except AudioError as error:
        return create_unique_stamp() if error.kind == ACCESS_DENIED else None
    version = next(filter(None, map(info.get, _VERSION_KEYS)), None)
    return f"{info['size']}:{version}" if version else create_unique_stamp()


def list_files(url: str) -> list[str]:
    filesystem, root = _open_filesystem(url)
    try:
        with _translate_errors(url):
            # Over HTTP, `find` would skip a directory that it cannot list. Object stores take no such option.
            paths = filesystem.find(root, **({"on_error": "raise"} if url.startswith("http") else {}))
    except AudioError as error:
        raise CuratorError(f"Cannot list {url} ({error}).") from error
    return sorted(path[len(root) :].lstrip("/") for path in paths)
