"""One bounded-memory pass over a recording that verifies its integrity, hashes it and finds its trials."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from curator.audio import locations, speech
from curator.audio.decode import Decoder, check_channel, open_audio
from curator.audio.file_views import create_spooled_file
from curator.audio.integrity import MAX_OVERSHOOT_SECONDS, open_verified_audio
from curator.audio.segments import find_segment_ranges, is_one_utterance
from curator.errors import AudioError
from curator.types import SAMPLE_RATE, Floats

MAX_TRIAL_SECONDS = 30.0  # heuristic: longer audio is always segmented
MIN_TRIAL_SECONDS = 3000 / SAMPLE_RATE  # the LCNN's authors skip anything shorter
# Two channels are duplicates if one, scaled, leaves under this fraction of the other's power. Lossy coding leaves less.
_MAX_DUPLICATE_RESIDUAL = 0.02


class Segment(NamedTuple):
    channel: int | None
    start: float
    end: float | None
    seconds: float
    speech_fraction: float


@dataclass(frozen=True)
class RecordingInfo:
    digest: str
    seconds: float
    distinct_channels: list[int]
    """The first channel of each group of duplicates."""
    frame_seconds: float
    frame_features: Floats
    """(channels, 2, frames): level and brightness."""

    def find_segments(
        self, start: float = 0.0, end: float | None = None, *, channel: int | None = None, is_utterance: bool = False
    ) -> list[Segment]:
        """Return the trials in a span, on `channel` or else on each distinct channel that has speech.

        An explicit span, or one with `is_utterance`, is split only if it exceeds `MAX_TRIAL_SECONDS`.
        """
        check_channel(channel, len(self.frame_features))
        if start >= self.seconds > 0 or (end or 0) > self.seconds + MAX_OVERSHOOT_SECONDS:
            time = f"start={start:g}" if start >= self.seconds else f"end={end:g}"
            raise AudioError("cut", f"{time} lies past the end of the file ({self.seconds:.2f} s)")
        seconds = min(end or self.seconds, self.seconds) - start
        if seconds < MIN_TRIAL_SECONDS:
            raise AudioError("too short", f"{seconds:.3f} s; a trial needs {MIN_TRIAL_SECONDS} s")
        keep_whole = bool(is_utterance or start or end) and seconds <= MAX_TRIAL_SECONDS
        channels = self.distinct_channels if channel is None and len(self.distinct_channels) > 1 else [channel]
        by_channel = [self._split_segment(Segment(index, start, end, seconds, 0.0), keep_whole) for index in channels]
        with_speech = [group for group in by_channel if any(segment.speech_fraction for segment in group)]
        segments = [segment for group in with_speech or by_channel for segment in group]
        if not segments:
            raise AudioError("no speech", f"none found in {seconds:.0f} s")
        return segments

    def _split_segment(self, span: Segment, keep_whole: bool) -> list[Segment]:
        step = self.frame_seconds
        frame_range = slice(int(span.start / step), int((span.start + span.seconds) / step))
        levels, brightness = self.frame_features[span.channel or 0, :, frame_range]
        is_speech = speech.detect_speech_frames(levels)
        is_multichannel = span.channel is not None and len(self.distinct_channels) > 1
        is_whole = keep_whole or is_one_utterance(levels, is_speech, is_multichannel=is_multichannel)
        frame_ranges = [] if is_whole else find_segment_ranges(levels, brightness, is_speech)
        if not frame_ranges and span.seconds <= MAX_TRIAL_SECONDS:
            return [Segment(*span[:-1], speech.compute_speech_fraction(levels, brightness, is_speech))]
        segments = []
        for first, last in frame_ranges:
            start, end = round(span.start + first * step, 2), round(span.start + last * step, 2)
            fraction = speech.compute_speech_fraction(levels[first:last], brightness[first:last], is_speech[first:last])
            segments.append(Segment(span.channel, start, end, (last - first) * step, fraction))
        return segments


def _measure_recording(decoder: Decoder, blocks: Iterable[Floats]) -> RecordingInfo:
    """Return the info of the recording that consists of `blocks`, without its digest."""
    frame_samples = max(1, round(decoder.rate * speech.FRAME_SECONDS))
    features, products, sample_count = _measure_blocks(blocks, decoder.channels, frame_samples)
    channels = _find_distinct_channels(products)
    return RecordingInfo("", sample_count / decoder.rate, channels, frame_samples / decoder.rate, features)


def inspect_recording(location: str) -> RecordingInfo:
    with locations.open_location(location) as file:
        with open_verified_audio(file) as decoder:
            info = _measure_recording(decoder, decoder.iter_multichannel_blocks())
        return replace(info, digest=locations.compute_digest(file))


def read_segments(location: str, *, channel: int | None = None) -> Iterator[tuple[Segment, Floats]]:
    """Yield the trials that `add` would cut, with their waveforms, from one decoding pass in bounded memory."""
    with create_spooled_file() as buffer:
        layout: list[tuple[int, int, int]] = []  # each block's first sample, sample count and byte offset

        def store_block(block: Floats) -> Floats:
            layout.append((sum(layout[-1][:2]) if layout else 0, block.shape[1], buffer.tell()))
            buffer.write(np.ascontiguousarray(block).data)
            return block

        def load_blocks(first_sample: int) -> Iterator[Floats]:
            for block_start, sample_count, offset in layout:
                if block_start + sample_count > first_sample:
                    block = np.empty((decoder.channels, sample_count), np.float32)
                    buffer.seek(offset)
                    buffer.readinto(block.data)  # type: ignore[attr-defined]
                    yield block[:, max(0, first_sample - block_start) :]

        with locations.open_location(location) as file, open_verified_audio(file) as decoder:
            info = _measure_recording(decoder, map(store_block, decoder.iter_multichannel_blocks()))
        for segment in info.find_segments(channel=channel):
            blocks = load_blocks(round(segment.start * decoder.rate))
            mono_blocks = map(partial(decoder.select_channel, channel=segment.channel), blocks)
            yield segment, decoder.join_blocks(mono_blocks, segment.start, segment.end)


def inspect_recordings(files: Sequence[str]) -> list[tuple[str, RecordingInfo | AudioError]]:
    """Return each file's stamp, with its `RecordingInfo` or the error that reading it raised."""
    results: list[tuple[str, RecordingInfo | AudioError]] = []
    for location in files:
        stamp = locations.read_stamp(location) or ""
        try:
            results.append((stamp, inspect_recording(location)))
        except AudioError as error:
            results.append((stamp, AudioError(error.kind, error.detail)))  # a copy holds no traceback frames
    return results


def is_only_distinct_channel(location: str, channel: int) -> bool:
    """Return whether the file has `channel` and all its other channels duplicate it."""
    with open_audio(location) as decoder:
        channels = decoder.channels
    return channel < channels and (channels == 1 or len(inspect_recording(location).distinct_channels) == 1)


def _measure_blocks(blocks: Iterable[Floats], channels: int, frame_samples: int) -> tuple[Floats, list[Floats], int]:
    """Return the frame features, each block's matrix of inner products between channels, and the sample count."""
    features, products, sample_count = [np.zeros((channels, 2, 0), np.float32)], [], 0
    remainder = np.zeros((channels, 0), np.float32)
    for block in blocks:
        sample_count += block.shape[1]
        waves = np.concatenate([remainder, block], axis=1)
        features.append(np.array([speech.compute_frame_features(wave, frame_samples) for wave in waves]))
        remainder = waves[:, features[-1].shape[2] * frame_samples :]
        if channels > 1:
            centred = block - block.mean(axis=1, keepdims=True)
            products.append(centred @ centred.T)
    return np.concatenate(features, axis=2), products, sample_count


def _find_distinct_channels(block_products: list[Floats]) -> list[int]:
    """Channels are distinct if they differ in any block, such as by one word in ten minutes or by opposite phase."""
    if not block_products:
        return [0]
    products = np.array(block_products, np.float64)
    power = products.diagonal(axis1=1, axis2=2)
    residual = power[:, :, None] - products.clip(0, None) ** 2 / power[:, None, :].clip(1e-20, None)
    differs = residual.max(axis=0) > _MAX_DUPLICATE_RESIDUAL * power.max(axis=0)[:, None]
    distinct: list[int] = []
    for channel in range(power.shape[1]):
        if all(differs[channel, other] or differs[other, channel] for other in distinct):
            distinct.append(channel)
    return distinct
