"""Locating the samples of a WAV file whose header does not describe them.

FFmpeg stops at the declared end of the first `data` chunk. That loses audio in concatenated files, and in those of
streaming writers, which cannot seek back to correct the header.
"""

import io
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from curator.audio.file_views import ByteRange, get_file_name, iter_blocks, open_view
from curator.errors import AudioError

_SIGNATURE = re.compile(rb"RIFF....WAVE", re.DOTALL)
_SIGNATURE_BYTES = 12
_CHUNK_HEADER = struct.Struct("<4sI")
_CHUNK_ID = re.compile(rb"(?!RIFF)[A-Za-z_][\w .-]{3}")
_FORMAT_FIELDS = struct.Struct("<HHIIHH")
_TAG_OR_TEXT = re.compile(rb"\0?(ID3|id3 |TAG|APETAGEX|LIST)|[\0\t\n\r -~]*\Z")
_MAX_CHUNK_BYTES = 0xFFFFFFFF

# Heuristics.
_MAX_MISSING_BYTES = 1024  # writers miscount headers and tags by up to this
_MIN_TRAILING_SECONDS = 0.1  # fewer undeclared bytes are padding
_MAX_MEAN_AMPLITUDE = 0.4  # of undeclared 16-bit audio; random bytes have 0.5
_MIN_PLACEHOLDER_BYTES = 10**6  # smaller round sizes are common in real headers
_MIN_UNCONDITIONAL_PLACEHOLDER_BYTES = 0x7FFF0000  # sox, arecord and FFmpeg write at least this
_PLACEHOLDER_OFFSETS = (0, 1, 8, 9, 36, 37, 44, 45, -8, -36, -44)  # writers add or subtract the header's size, or 1


class _Header(NamedTuple):
    format_chunk: bytes
    data_start: int
    data_size: int

    @property
    def format_fields(self) -> tuple[int, ...]:
        """(codec, channel count, sample rate, bytes per second, bytes per block, bits per sample)."""
        return _FORMAT_FIELDS.unpack_from(self.format_chunk)

    @property
    def block_bytes(self) -> int:
        return self.format_fields[4] or 1


def repair_wav(file: BinaryIO, *, strict: bool) -> BinaryIO:
    """Return a view with all of a WAV file's audio and a correct header, or `file` if it needs none or is not a WAV.

    With `strict`, raise `AudioError` if the file is shorter than a plausible declared size.
    """
    size, first = file.seek(0, os.SEEK_END), _read_header(file, 0)
    if first is None:
        return file
    ranges: list[ByteRange] = []
    header: _Header | None = first
    while header:
        if header.format_fields != first.format_fields:
            raise AudioError("unreadable", "several WAV files with different formats are concatenated; split the file")
        part_ranges, next_offset = _find_sample_ranges(file, header, size, strict=strict)
        header = _read_header(file, next_offset)
        if header:  # an incomplete block would misalign the next part's samples
            excess = sum(end - start for _, start, end in part_ranges) % first.block_bytes
            part_ranges[-1] = part_ranges[-1]._replace(end=max(part_ranges[-1].start, part_ranges[-1].end - excess))
        ranges += part_ranges
    if ranges == [(file, first.data_start, first.data_start + first.data_size)]:
        return file
    prefix = _build_header(first.format_chunk, sum(end - start for _, start, end in ranges))
    return open_view([ByteRange(io.BytesIO(prefix), 0, len(prefix)), *ranges], get_file_name(file))


def _build_header(format_chunk: bytes, data_size: int) -> bytes:
    chunks = b"WAVE" + _CHUNK_HEADER.pack(b"fmt ", len(format_chunk)) + format_chunk + bytes(len(format_chunk) % 2)
    chunks += _CHUNK_HEADER.pack(b"data", min(data_size, _MAX_CHUNK_BYTES))
    return _CHUNK_HEADER.pack(b"RIFF", min(len(chunks) + data_size, _MAX_CHUNK_BYTES)) + chunks


def _iter_chunks(file: BinaryIO, offset: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield (id, start of the payload, declared size) until the first bytes that are not a chunk header."""
    while True:
        file.seek(offset)
        header = file.read(_CHUNK_HEADER.size + 1)
        if offset % 2 and not _CHUNK_ID.match(header):  # a pad byte, which some writers omit
            header, offset = header[1:], offset + 1
        if len(header) < _CHUNK_HEADER.size or not _CHUNK_ID.match(header):
            return
        chunk_id, size = _CHUNK_HEADER.unpack_from(header)
        yield chunk_id, offset + _CHUNK_HEADER.size, size
        offset += _CHUNK_HEADER.size + size


def _read_header(file: BinaryIO, offset: int) -> _Header | None:
    file.seek(offset)
    if not _SIGNATURE.match(file.read(_SIGNATURE_BYTES)):
        return None
    format_chunk = b""
    for chunk_id, start, size in _iter_chunks(file, offset + _SIGNATURE_BYTES):
        if chunk_id == b"data":
            return _Header(format_chunk, start, size) if len(format_chunk) >= _FORMAT_FIELDS.size else None
        if chunk_id == b"fmt ":
            file.seek(start)
            format_chunk = file.read(min(size, 1 << 16))
    return None


def _find_next_signature(file: BinaryIO, start: int, size: int) -> int:
    """Return the offset of the next concatenated file, or `size`."""
    for offset, block in iter_blocks(file, start, size, _SIGNATURE_BYTES):
        if match := _SIGNATURE.search(block):
            return offset + match.start()
    return size


def _is_placeholder(declared_size: int) -> bool:
    """Return whether the size is near the maximum, a power of two, or a number with one significant digit."""
    candidates = (declared_size + offset for offset in _PLACEHOLDER_OFFSETS)
    return declared_size >= _MIN_UNCONDITIONAL_PLACEHOLDER_BYTES or any(
        size >= _MIN_PLACEHOLDER_BYTES and (size.bit_count() == 1 or len(str(size).rstrip("0")) == 1)
        for size in candidates
    )


def _find_sample_ranges(file: BinaryIO, header: _Header, size: int, *, strict: bool) -> tuple[list[ByteRange], int]:
    """Return the samples that belong to `header`, and the offset of the next concatenated file or `size`."""
    position = header.data_start + header.data_size
    if position > size:
        if strict and position > size + _MAX_MISSING_BYTES and not _is_placeholder(header.data_size):
            raise AudioError(
                "cut",
                f"the file ends early: it has {size:,} bytes, but its header says {position:,}. "
                "If it is complete, rewrite it with `ffmpeg -i`",
            )
        next_offset = _find_next_signature(file, header.data_start, size)
        return [ByteRange(file, header.data_start, next_offset)], next_offset
    ranges = [ByteRange(file, header.data_start, position)]
    for chunk_id, start, chunk_size in _iter_chunks(file, position):
        if start + chunk_size > size:
            break
        position = start + chunk_size
        if chunk_id == b"data":
            ranges.append(ByteRange(file, start, position))
    next_offset = _find_next_signature(file, position, size)
    if _is_audio(ByteRange(file, position, next_offset), header):
        ranges.append(ByteRange(file, position, next_offset))
    return ranges, next_offset


def _is_audio(trailer: ByteRange, header: _Header) -> bool:
    """Return whether the bytes after the last chunk are samples, as opposed to padding, a tag or random bytes."""
    *_, bytes_per_second, _, bits_per_sample = header.format_fields
    if trailer.end - trailer.start < _MIN_TRAILING_SECONDS * bytes_per_second:
        return False
    block = next((block for _, block in iter_blocks(*trailer) if block.strip(block[:1])), b"")
    if _TAG_OR_TEXT.match(block):
        return False
    if bits_per_sample != 16:
        return True
    samples = np.frombuffer(block, "<i2", len(block) // 2 - 1, (trailer.start - header.data_start) % 2)
    return bool(np.abs(samples / 2**15).mean() < _MAX_MEAN_AMPLITUDE)
