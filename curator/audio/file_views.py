"""Read-only binary files that are assembled from byte ranges of other files, or buffered in temporary storage."""

import io
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, Any, BinaryIO, NamedTuple, cast

BLOCK_BYTES = 1 << 20  # memory limit on one read
_MAX_MEMORY_BYTES = 32 << 20  # a larger spooled file moves to disk


class ByteRange(NamedTuple):
    file: IO[bytes]
    start: int
    end: int


class FileView(io.RawIOBase):
    """The concatenation of `ranges`. It has its own position, so several views can share one file."""

    def __init__(self, ranges: Sequence[ByteRange], name: str) -> None:
        self.name, self._ranges, self._position = name, ranges, 0
        self._offsets = list(accumulate((end - start for _, start, end in ranges), initial=0))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._offsets[-1])[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self._offsets, self._position) - 1
        if index == len(self._ranges):
            return 0
        file, start, _ = self._ranges[index]
        file.seek(start + self._position - self._offsets[index])
        data = file.read(min(len(buffer), self._offsets[index + 1] - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_view(ranges: Sequence[ByteRange], name: str) -> BinaryIO:
    return io.BufferedReader(FileView(ranges, name))


def get_file_name(file: IO[bytes]) -> str:
    return str(getattr(file, "name", ""))


class _SpooledFile(tempfile.SpooledTemporaryFile[bytes]):
    name = ""  # replaces the read-only property


def create_spooled_file(name: str = "") -> BinaryIO:
    """Return an empty temporary file. FFmpeg identifies a headerless format by the extension of `name`."""
    file = _SpooledFile(_MAX_MEMORY_BYTES)
    file.name = name
    return cast(BinaryIO, file)


def iter_blocks(file: IO[bytes], start: int, end: int, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, block) from `start` to `end`. Each block also has the first `overlap` bytes of the next."""
    for offset in range(start, end, BLOCK_BYTES):
        file.seek(offset)
        yield offset, file.read(min(BLOCK_BYTES + overlap, end - offset))
