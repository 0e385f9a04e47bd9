"""Decoding any supported file, or a span of it, to mono float32 at `SAMPLE_RATE`.

Times count decoded samples, so gaps and restarts in a file's timestamps have no duration.
"""

import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from typing import BinaryIO

import av
import numpy as np

from curator import limits
from curator.audio.file_views import ByteRange, get_file_name, open_view
from curator.audio.filenames import decode_path
from curator.audio.frames import FrameReader, is_decodable
from curator.audio.locations import open_location, read_stamp
from curator.audio.resample import resample_waveform
from curator.audio.sample_scale import get_full_scale
from curator.audio.wav import repair_wav
from curator.errors import AudioError
from curator.progress import format_count
from curator.types import SAMPLE_RATE, Floats, Span

_BLOCK_SAMPLES = 1 << 18  # samples per channel decoded at a time; bounds memory use
_PREROLL_SECONDS = 1.0  # heuristic margin decoded before a seek target, since lossy codecs depend on earlier packets
_OPUS_PREROLL_SECONDS = 4.0  # after 1 s, Opus speech still differed from a full decode, by up to 0.015 in score
_MAX_PASS_SECONDS = 90.0  # of audio that is decoded at once for adjacent spans; bounds memory use
_PROPERTY_CACHE_SIZE = 10_000  # resource limit on the files whose seekability or full scale is cached
_DECODED_CACHE_SIZE = 4  # resource limit on the fully decoded files kept in temporary storage


def check_duration(seconds: float) -> None:
    if seconds > limits.MAX_RECORDING_HOURS * 3600:
        raise AudioError("too long", f"over the limit of {limits.MAX_RECORDING_HOURS} hours; split the file")


def check_channel(channel: int | None, channel_count: int) -> None:
    if channel is not None and channel >= channel_count:
        detail = f"channel={channel} is out of range: the file has {format_count(channel_count, 'channel')}, from 0"
        raise AudioError("no such channel", detail)


class Decoder:
    """An open recording, created by `open_audio`. Its channels are those of all its `tracks`, in order."""

    def __init__(self, tracks: list[FrameReader], location: str | None) -> None:
        self.tracks, self._location = tracks, location
        self.rate: int = tracks[0].rate
        self.channels: int = sum(track.layout.nb_channels for track in tracks)
        self._is_upsampled_opus = all(map(_is_upsampled_opus, tracks))
        is_opus = tracks[0].stream.codec_context.name == "opus"
        self._preroll_seconds = _OPUS_PREROLL_SECONDS if is_opus else _PREROLL_SECONDS
        self.full_scale = 1.0
        """The divisor of the decoded samples."""

    def iter_multichannel_blocks(self, start: float = 0.0, end: float | None = None) -> Iterator[Floats]:
        """Yield (channels, samples) blocks of bounded size from `start` seconds on, at the file's sample rate.

        `end` only shortens the blocks, so that a caller who stops there has not decoded much more.
        """
        span_samples = sys.maxsize if end is None else max(1, round((end - start) * self.rate))
        target = max(0.0, start - self._preroll_seconds) if self._location else 0.0
        if self._location and target and not self.tracks[0].is_gapless:
            stamp = read_stamp(self._location)
            if len(self.tracks) > 1 or not _is_seekable(self._location, stamp):
                samples = _decode_to_memmap(self._location, stamp)
                size = min(_BLOCK_SAMPLES, span_samples)
                for offset in range(round(start * self.rate), len(samples), size):
                    yield np.array(samples[offset : offset + size].T)
                return
        if len(self.tracks) > 1:
            blocks = _stack_tracks(self.tracks, start)
        else:
            blocks = _iter_blocks(self.tracks[0], start, target, span_samples)
        yield from blocks if self.full_scale == 1 else (block / self.full_scale for block in blocks)

    def select_channel(self, block: Floats, channel: int | None) -> Floats:
        """Return one row of `block`. `channel=None` mixes the first track, which is the audio of such a trial."""
        rows = block[: self.tracks[0].layout.nb_channels]
        return rows.mean(axis=0) if channel is None and len(rows) > 1 else block[channel or 0]

    def iter_mono_blocks(self, channel: int | None, start: float = 0.0, end: float | None = None) -> Iterator[Floats]:
        check_channel(channel, self.channels)
        return (self.select_channel(block, channel) for block in self.iter_multichannel_blocks(start, end))

    def read(self, channel: int | None = None, start: float = 0.0, end: float | None = None) -> Floats:
        """Return one span at `SAMPLE_RATE`. `channel` is as in `select_channel`."""
        return self.join_blocks(self.iter_mono_blocks(channel, start, end), start, end)

    def iter_spans(self, spans: Iterable[Span]) -> Iterator[tuple[Span, Floats]]:
        """Yield each distinct span with its waveform, by start time. Adjacent spans of all channels share a pass."""
        for group in _group_adjacent_spans(spans, self._preroll_seconds):
            start, end = group[0].start, max((span.end for span in group if span.end is not None), default=None)
            sample_limit = None if end is None else round((end - start) * self.rate) + 1  # spans round separately
            blocks = _take_blocks(self.iter_multichannel_blocks(start, end), sample_limit)
            samples = np.concatenate([np.zeros((self.channels, 0), np.float32), *blocks], axis=1)
            for span in group:
                check_channel(span.channel, self.channels)
                block = samples[:, round(span.start * self.rate) - round(start * self.rate) :]
                yield span, self.join_blocks([self.select_channel(block, span.channel)], span.start, span.end)

    def join_blocks(self, mono_blocks: Iterable[Floats], start: float, end: float | None) -> Floats:
        """Return the span up to `end` at `SAMPLE_RATE`, from blocks that begin at `start`."""
        sample_limit = None if end is None else round((end - start) * self.rate)
        wave = np.concatenate([np.zeros(0, np.float32), *_take_blocks(mono_blocks, sample_limit)])
        if self._is_upsampled_opus:
            return wave[:: self.rate // SAMPLE_RATE].copy()
        return resample_waveform(wave, self.rate)


def _take_blocks(blocks: Iterable[Floats], sample_limit: int | None) -> Iterator[Floats]:
    """Yield the first `sample_limit` samples of `blocks`, along their last axis, or all if it is None."""
    remaining = sys.maxsize if sample_limit is None else sample_limit
    for block in blocks:
        yield block[..., :remaining]
        if (remaining := remaining - block.shape[-1]) <= 0:
            return


def _group_adjacent_spans(spans: Iterable[Span], max_gap_seconds: float) -> list[list[Span]]:
    """Sort `spans` by start time, and group those that are at most `max_gap_seconds` apart. An open span is alone."""
    groups: list[list[Span]] = []
    reach = -math.inf
    for span in sorted(dict.fromkeys(spans), key=lambda span: span.start):
        if span.end is None or span.start > reach or span.end - groups[-1][0].start > _MAX_PASS_SECONDS:
            groups.append([])
            reach = -math.inf
        groups[-1].append(span)
        reach = max(reach, -math.inf if span.end is None else span.end + max_gap_seconds)
    return groups


def _is_upsampled_opus(track: FrameReader) -> bool:
    """FFmpeg decodes Opus at 48 kHz. Filtering 16 kHz Opus again would attenuate the top of its band."""
    codec = track.stream.codec_context
    return codec.name == "opus" and 0 < int.from_bytes((codec.extradata or b"")[12:16], "little") <= SAMPLE_RATE


def _iter_blocks(
    track: FrameReader, start: float, seek_target: float, span_samples: int = sys.maxsize
) -> Iterator[Floats]:
    fifo, skip_count = av.AudioFifo(), None

    def read_block() -> Floats:
        track.decoded_samples += fifo.samples
        check_duration(track.decoded_samples / track.rate)
        return _drain_fifo(fifo)

    for frame in track.read(seek_target):
        if skip_count is None:
            frame_offset = round(track.get_frame_time(frame) * track.rate)
            skip_count = max(0, round(start * track.rate) - frame_offset) if start else 0
        frame.pts = None  # the FIFO rejects gaps in timestamps, which real files have
        fifo.write(frame)
        if fifo.samples >= min(_BLOCK_SAMPLES, skip_count + span_samples):
            block = read_block()
            yield block[:, skip_count:]
            span_samples -= max(0, block.shape[1] - skip_count)
            skip_count = max(0, skip_count - block.shape[1])
    if fifo.samples:
        yield read_block()[:, skip_count:]


def _stack_tracks(tracks: list[FrameReader], start: float) -> Iterator[Floats]:
    """Yield blocks with the channels of all `tracks`. Shorter tracks are padded with silence."""
    sources = [_iter_blocks(track, start, 0.0) for track in tracks]
    buffers: list[Floats] = [np.zeros((track.layout.nb_channels, 0), np.float32) for track in tracks]
    while True:
        for index, source in enumerate(sources):
            while buffers[index].shape[1] < _BLOCK_SAMPLES and (block := next(source, None)) is not None:
                buffers[index] = np.concatenate([buffers[index], block], axis=1)
        if not (length := min(_BLOCK_SAMPLES, max(buffer.shape[1] for buffer in buffers))):
            return
        heads, buffers = [buffer[:, :length] for buffer in buffers], [buffer[:, length:] for buffer in buffers]
        yield np.concatenate([np.pad(head, ((0, 0), (0, length - head.shape[1]))) for head in heads])


@lru_cache(_PROPERTY_CACHE_SIZE)
def _is_seekable(location: str, _stamp: str | None) -> bool:
    with _open_decoder(location) as decoder:
        return decoder.tracks[0].is_seekable()


@lru_cache(_PROPERTY_CACHE_SIZE)
def _get_full_scale(location: str, _stamp: str | None) -> float:
    with _open_decoder(location) as decoder:
        return _measure_full_scale(decoder)


def _measure_full_scale(decoder: Decoder) -> float:
    peaks = (float(np.abs(block).max(initial=0)) for block in decoder.iter_multichannel_blocks())
    return get_full_scale(max(peaks, default=0.0))


@lru_cache(_DECODED_CACHE_SIZE)
def _decode_to_memmap(location: str, _stamp: str | None) -> Floats:
    """Return (samples, channels) backed by a temporary file, so that all spans of a recording share one decoding."""
    with open_audio(location) as decoder, tempfile.TemporaryFile() as file:
        file.writelines(block.T.tobytes() for block in decoder.iter_multichannel_blocks())
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(-1, decoder.channels)


def _drain_fifo(fifo: av.AudioFifo) -> Floats:
    frame = fifo.read()
    assert frame is not None
    raw = frame.to_ndarray()
    planes = raw if frame.format.is_planar else raw.reshape(frame.samples, -1).T
    block = planes.astype(np.float32, order="C")
    if raw.dtype.kind != "f":
        block /= 2.0 ** (8 * raw.itemsize - 1)
        block -= raw.dtype.kind == "u"
    elif not np.isfinite(block).all():
        raise AudioError("not finite", "the audio holds NaN or infinite samples")
    return block


def _open_tracks(file: BinaryIO, stack: ExitStack, *, strict: bool) -> list[FrameReader]:
    first = stack.enter_context(closing(FrameReader(file, strict=strict)))
    indices = [index for index, stream in enumerate(first.container.streams.audio) if is_decodable(stream)]
    if len(indices) == 1:
        return [first]
    whole_file, name = [ByteRange(file, 0, file.seek(0, os.SEEK_END))], get_file_name(file)
    readers = (FrameReader(open_view(whole_file, name), track=i, rate=first.rate, strict=strict) for i in indices)
    return [stack.enter_context(closing(reader)) for reader in readers]


@contextmanager
def _open_decoder(source: str | BinaryIO, *, strict: bool = False) -> Iterator[Decoder]:
    with ExitStack() as stack:
        file = stack.enter_context(open_location(source)) if isinstance(source, str) else source
        tracks = _open_tracks(repair_wav(file, strict=strict), stack, strict=strict)
        try:
            yield Decoder(tracks, source if isinstance(source, str) else None)
        except (av.FFmpegError, ValueError) as error:
            raise AudioError("cut", "decoding failed part-way; the file is cut short or damaged") from error


@contextmanager
def open_audio(source: str | os.PathLike[str] | BinaryIO, *, strict: bool = False) -> Iterator[Decoder]:
    """Open a location or a binary file. Every decoding failure is raised as an `AudioError`."""
    source = decode_path(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    with _open_decoder(source, strict=strict) as decoder:
        if decoder.tracks[0].stream.codec_context.name.startswith("pcm_f"):
            decoder.full_scale = (
                _get_full_scale(source, read_stamp(source)) if isinstance(source, str) else _measure_full_scale(decoder)
            )
        yield decoder


def read_audio(
    location: str | os.PathLike[str], channel: int | None = None, start: float = 0.0, end: float | None = None
) -> Floats:
    """Return one span of one file, mono at `SAMPLE_RATE`. Times are in seconds; `channel=None` mixes the channels."""
    with open_audio(location) as decoder:
        if channel is None and len(decoder.tracks) > 1:
            return decoder.join_blocks((block.mean(0) for block in decoder.iter_multichannel_blocks(start)), start, end)
        return decoder.read(channel, start, end)
