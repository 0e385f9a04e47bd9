"""Detecting truncated and corrupt recordings, most of which FFmpeg decodes without an error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from curator import limits
from curator.audio import ogg
from curator.audio.decode import Decoder, check_duration, open_audio
from curator.audio.file_views import get_file_name, iter_blocks
from curator.audio.filenames import decode_path
from curator.audio.frames import FrameReader
from curator.errors import AudioError
from curator.progress import log_info

MAX_OVERSHOOT_SECONDS = 0.5
"""How far a listed segment may run past the end of its file: the default of Kaldi's `extract-segments`."""

_PADDING_SECONDS = 0.25  # heuristic: how much shorter than its header's duration lossy audio may decode
_MP3_PADDING_SAMPLES = 4 * 1152  # encoder delay, padding of the last frame, and the Xing header's frame
_MIN_SAMPLE_RATE_HZ = 1000  # sanity limit, far below any rate used for speech
_FORMATS_WITH_DURATION = ("wav", "w64", "flac", "mov", "aiff", "au", "caf", "nistsphere", "wv", "ape", "tta")
_SIGNATURE_BYTES = 12
# The part of a file's first bytes that does not depend on its length.
_SIGNATURE_SLICES = {
    **dict.fromkeys(["wav", "aiff", "au"], slice(4)),
    **dict.fromkeys(["w64", "nistsphere", "matroska"], slice(_SIGNATURE_BYTES)),
    "mov": slice(4, _SIGNATURE_BYTES),
}
_XING_SEARCH_BYTES = 64  # a Xing header lies within this many bytes of the first MP3 frame's start


@contextmanager
def open_verified_audio(file: BinaryIO) -> Iterator[Decoder]:
    """Yield a decoder that the caller must read to the end. On exit, raise `AudioError` if audio was missing."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise AudioError("empty", "the file has no bytes")
    file.seek(0)
    header = file.read(_SIGNATURE_BYTES)
    if header.startswith(b"OggS"):
        ogg.check_pages(file)
    mp3_frame_count = _read_mp3_frame_count(file)
    with open_audio(file, strict=True) as decoder:
        if not _MIN_SAMPLE_RATE_HZ <= decoder.rate <= limits.MAX_SAMPLE_RATE_HZ:
            expected = f"{_MIN_SAMPLE_RATE_HZ} to {limits.MAX_SAMPLE_RATE_HZ} Hz"
            raise AudioError("unreadable", f"the sample rate of {decoder.rate} Hz is out of range; expected {expected}")
        first = decoder.tracks[0]
        check_duration(_get_header_duration(first, mp3_frame_count))
        if len(first.container.streams.audio) > len(decoder.tracks):
            log_info(
                f"{decode_path(get_file_name(file))} has an audio track in an unsupported codec, which is skipped."
            )
        yield decoder
        longest = max(decoder.tracks, key=lambda track: track.decoded_samples)
        _check_decoded_duration(longest, _get_header_duration(longest, mp3_frame_count))
        _check_concatenation(longest, header)


def _check_concatenation(reader: FrameReader, header: bytes) -> None:
    """Raise if the file's `header` recurs after the last decoded packet, since FFmpeg ignores that second file."""
    if reader.format not in _SIGNATURE_SLICES:
        return
    signature, size = header[_SIGNATURE_SLICES[reader.format]], reader.file.seek(0, os.SEEK_END)
    if signature == b"RIFF":  # `repair_wav` has joined the parts
        return
    if any(signature in block for _, block in iter_blocks(reader.file, reader.end_offset, size, len(signature))):
        raise AudioError("unreadable", "several files are concatenated, and only the first would be read; split them")


def _read_mp3_frame_count(file: BinaryIO) -> int:
    """Return the count in a Xing or Info header, or 0. FFmpeg estimates it instead for a padded or joined file."""
    file.seek(0)
    tag = file.read(10)
    tag_bytes = 10 + sum(byte << 7 * (3 - index) for index, byte in enumerate(tag[6:])) if tag.startswith(b"ID3") else 0
    file.seek(tag_bytes)
    frame = file.read(_XING_SEARCH_BYTES)
    marker = max(frame.find(b"Xing"), frame.find(b"Info"))
    has_count = marker > 0 and int.from_bytes(frame[marker + 4 : marker + 8]) & 1
    return int.from_bytes(frame[marker + 8 : marker + 12]) if has_count else 0


def _get_header_duration(reader: FrameReader, mp3_frame_count: int) -> float:
    """Return the duration in seconds from the header, or 0 for formats where FFmpeg only estimates it."""
    container, stream = reader.container, reader.stream
    if reader.format == "mp3":
        return mp3_frame_count * stream.codec_context.frame_size / reader.rate
    if reader.format == "matroska" and len(container.streams) == len(container.streams.audio):
        return (container.duration or 0) / 1e6 - (stream.start_time or 0) * reader.tick_seconds
    return (stream.duration or 0) * reader.tick_seconds if reader.format in _FORMATS_WITH_DURATION else 0.0


def _check_decoded_duration(reader: FrameReader, expected: float) -> None:
    if not reader.decoded_samples:
        raise AudioError("empty", "the file holds no audio")
    actual, tolerance = reader.decoded_samples / reader.rate, _PADDING_SECONDS
    if reader.format == "flac":  # FLAC timestamps count samples exactly
        expected, tolerance = max(expected, reader.end_time), 0.5 / reader.rate
    elif reader.format == "mp3":
        tolerance = _MP3_PADDING_SAMPLES / reader.rate
    elif not reader.is_gapless:  # the header's duration includes any gaps
        actual = max(actual, reader.end_time)
    if actual < expected - tolerance:
        raise AudioError("cut", f"the file is cut short or damaged: {actual:.2f} s of its {expected:.2f} s decode")
