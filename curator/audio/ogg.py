"""Parsing Ogg pages (RFC 3533), to verify their checksums and to split chained streams."""

import io
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

from curator.errors import AudioError

_HEADER_BYTES = 27
_CHECKSUM = slice(22, 26)
_BEGINS_STREAM = 0x02
_IDENTIFYING_BYTES = 16  # the prefix of a Vorbis or Opus header that has the codec, channel count and sample rate
_VORBIS_SETUP = b"\x05vorbis"  # starts the codebooks, which differ with the quality and the encoder
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ALL_ONES = 0xFFFFFFFF


def _iter_pages(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, page) until the first bytes that are not a page."""
    offset = file.seek(0)
    while (header := file.read(_HEADER_BYTES)).startswith(b"OggS"):
        lengths = file.read(header[-1])
        page = header + lengths + file.read(sum(lengths))
        yield offset, page
        offset += len(page)
    file.seek(offset)


def _is_intact(page: bytes) -> bool:
    """Verify the page's CRC, which is zlib's with the bits of each byte reversed and without the inversions."""
    zeroed = page[: _CHECKSUM.start] + bytes(4) + page[_CHECKSUM.stop :]
    checksum = zlib.crc32(zeroed.translate(_REVERSED_BITS), _ALL_ONES) ^ _ALL_ONES
    return checksum.to_bytes(4).translate(_REVERSED_BITS) == page[_CHECKSUM]


def check_pages(file: BinaryIO) -> None:
    """Raise if a page is corrupt. Padding or a tag may follow the last page; a further page implies data loss."""
    if not all(_is_intact(page) for _, page in _iter_pages(file)) or b"OggS\0" in file.read():
        raise AudioError("cut", "the file is cut short or damaged: an Ogg page is corrupt")


def split_heterogeneous_chain(file: BinaryIO) -> list[BinaryIO]:
    """Return each link of a chain as a file if their codec settings differ, else []. Restores the file position."""
    position, in_headers = file.tell(), False
    settings_by_offset: dict[int, bytes] = {}
    for offset, page in _iter_pages(file):
        is_first_page = len(page) > _HEADER_BYTES and bool(page[5] & _BEGINS_STREAM)
        if is_first_page and not in_headers:
            settings_by_offset[offset] = page[_HEADER_BYTES + page[_HEADER_BYTES - 1] :][:_IDENTIFYING_BYTES]
        elif settings_by_offset and _VORBIS_SETUP in page:
            settings_by_offset[next(reversed(settings_by_offset))] += page.partition(_VORBIS_SETUP)[2]
        in_headers = is_first_page
    links: list[BinaryIO] = []
    for start, end in pairwise([*settings_by_offset, file.tell()] if len(set(settings_by_offset.values())) > 1 else []):
        file.seek(start)
        links.append(io.BytesIO(file.read(end - start)))
    file.seek(position)
    return links
