"""Listing every member of a tar file. `tarfile` alone stops, without an error, at a damaged header or a zero block."""

import bz2
import gzip
import lzma
import os
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from curator.audio.file_views import BLOCK_BYTES, iter_blocks
from curator.errors import AudioError
from curator.progress import log_info

MAX_DECOMPRESSED_BYTES = 8 * 1024**3  # resource limit on the temporary copy of a compressed tar
# Unlike the stream modes of `tarfile`, these read concatenated streams and verify each checksum.
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


def decompress_tar(file: IO[bytes], output: IO[bytes]) -> IO[bytes]:
    """Return an uncompressed copy in `output`, since each backward seek in a compressed tar restarts decompression."""
    open_decompressor = _DECOMPRESSORS.get(file.read(2))
    if open_decompressor is None:  # some browsers decompress a download and keep its name
        return file
    is_too_large = file.seek(0, os.SEEK_END) > MAX_DECOMPRESSED_BYTES
    file.seek(0)
    with open_decompressor(file) as decompressor:
        while not is_too_large and (block := decompressor.read(BLOCK_BYTES)):
            output.write(block)
            is_too_large = output.tell() > MAX_DECOMPRESSED_BYTES
    if is_too_large:
        limit = f"{MAX_DECOMPRESSED_BYTES >> 30} GB"
        raise AudioError("too large", f"{file.name} holds over {limit}. Unpack it, or make it a plain .tar.")
    return output


def iter_members(file: IO[bytes], name: str) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield the files and links of one tar file, or of several concatenated. Raise `TarError` at any other data."""
    size, end_offset = file.seek(0, os.SEEK_END), 0
    while (offset := _find_nonzero_block(file, end_offset, size)) < size:
        file.seek(offset)
        tar = tarfile.TarFile(fileobj=file)
        yield from ((tar, info) for info in tar if info.isfile() or info.islnk() or info.issym())
        if (end_offset := tar.offset) <= offset:
            raise tarfile.ReadError(f"invalid header at byte {offset:,}")
    if end_offset == size:
        log_info(f"{name} has no end-of-archive marker, so it may be truncated after its last member.")


def _find_nonzero_block(file: IO[bytes], start: int, size: int) -> int:
    for offset, block in iter_blocks(file, start, size):
        if remainder := block.lstrip(b"\0"):
            return offset + (len(block) - len(remainder)) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
    return size
