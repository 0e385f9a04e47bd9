"""Decoding frames with FFmpeg, in one sample format even if the file is a concatenation of different streams."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np

from curator.audio import ogg
from curator.audio.file_views import get_file_name
from curator.errors import AudioError

# Every audio container except playlists and scripts, which could make FFmpeg open other files or URLs.
_CONTAINERS = (
    "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,au,caf,nistsphere,amr,asf,avi,flv,mpeg,mpegts,mxf,nut,rm,"
    "ac3,eac3,dts,dtshd,truehd,mlp,loas,wv,ape,tta,tak,shn,mpc,mpc8,oma,xwma,dsf,iff,voc,ircam,sox,avr,pvf,wve,mmf,"
    "gsm,g722,g723_1,g729,ilbc,qcp,dss,codec2,sbc,lc3,mulaw,alaw,sln"
)
# Headerless telephone audio. FFmpeg would assume 44.1 kHz; sox and Asterisk write 8 kHz.
_G711_FORMATS = {".ul": "mulaw", ".ulaw": "mulaw", ".al": "alaw", ".alaw": "alaw"}
_SINGLE_STREAM_FORMATS = ("wav", "w64", "flac", "aiff", "au", "caf", "nistsphere", "amr", "mulaw", "alaw", "sln")
_GAPLESS_FORMATS = (*_SINGLE_STREAM_FORMATS, "aac")
_TIMESTAMPED_FORMATS = ("ogg", "matroska", "mov", "mp3")
_MP3_TAG = re.compile(rb"ID3|TAG|Xing|Info")
_MP3_SYNC = 0xFF
_MAX_DRIFT_SECONDS = 0.03  # heuristic: the cumulative timestamp error up to which seeking is trusted


class FrameReader:
    """Reads one audio track of an open file. With `strict`, FLAC checksums are verified."""

    def __init__(self, file: BinaryIO, *, track: int = 0, rate: int | None = None, strict: bool = False) -> None:
        """`rate` is the sample rate of the output; by default, the track's."""
        self.file, self._track, self._strict = file, track, strict
        codec = self._open_container()
        self.format = self.container.format.name.partition(",")[0]
        self.rate: int = rate or codec.sample_rate
        self.layout = codec.layout
        self.tick_seconds = float(self.stream.time_base or 1 / self.rate)
        self._is_unread = True
        self.decoded_samples = 0
        """The number of samples per channel since the last call of `read`."""
        self.end_time = 0.0
        """The time, by the file's timestamps, at which decoding ended."""
        self.end_offset = 0
        """The byte offset at which decoding ended."""

    def _open_container(self) -> av.AudioCodecContext:
        raw_format = _G711_FORMATS.get(posixpath.splitext(get_file_name(self.file))[1].lower())
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        options |= {"sample_rate": "8000"} if raw_format else {}
        self.file.seek(0)
        try:
            self.container = av.open(self.file, "r", raw_format, options)
        except (av.FFmpegError, OSError) as error:
            raise AudioError("unreadable", "not a supported audio file") from error
        if not self.container.streams.audio:
            raise AudioError("unreadable", "the file has no audio stream")
        self.stream = self.container.streams.audio[self._track]
        if not is_decodable(self.stream):
            raise AudioError("unreadable", "the codec or sample rate is not supported")
        codec = self.stream.codec_context
        codec.thread_count = 1
        if self._strict and codec.name == "flac":
            codec.options = {"err_detect": "crccheck+explode"}
        return codec

    def close(self) -> None:
        self.container.close()

    def get_frame_time(self, frame: av.AudioFrame) -> float:
        return ((frame.pts or 0) - (self.stream.start_time or 0)) * self.tick_seconds

    def read(self, start: float = 0.0) -> Iterator[av.AudioFrame]:
        """Return frames, starting with the one whose timestamp is at or before `start` seconds."""
        if start:
            self.container.seek(int(start / self.tick_seconds) + (self.stream.start_time or 0), stream=self.stream)
        elif not self._is_unread:  # after a seek to 0, the decoder would output the encoder's delay
            self.close()
            self._open_container()
        self._is_unread, self.decoded_samples = False, 0
        if self.format in _SINGLE_STREAM_FORMATS:
            return self._decode_packets()
        # FFmpeg follows an Ogg chain only while its links have the same codec settings.
        links = ogg.split_heterogeneous_chain(self.file) if self.format == "ogg" and not start else []
        return self._unify_format(_decode_files(links) if links else self._decode_packets())

    def _decode_packets(self) -> Iterator[av.AudioFrame]:
        """Yield decoded frames, skipping trailing padding and the tags between concatenated MP3 files."""
        decode_error, is_concatenated, last_pts, last_sample_count = None, False, None, 0
        for packet in self.container.demux(self.stream):
            self.end_offset = max(self.end_offset, (packet.pos or 0) + packet.size)
            try:
                frames = self.stream.decode(packet)
            except av.InvalidDataError as error:
                if self.format != "mp3" and packet.size > 1:  # sox counts a WAV's pad byte as GSM data
                    raise
                decode_error, is_concatenated = error, is_concatenated or _MP3_TAG.search(bytes(packet)) is not None
                continue
            if decode_error and packet.size and not is_concatenated:
                raise decode_error
            for frame in frames:
                last_pts, last_sample_count = frame.pts, frame.samples
                yield frame
        if last_pts is not None:
            last_time = (last_pts - (self.stream.start_time or 0)) * self.tick_seconds
            self.end_time = last_time + last_sample_count / self.rate

    def _unify_format(self, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        """Yield `frames`, converted to the sample rate, layout and sample format of the first."""
        first_format = None
        for (rate, channels, sample_format), part in groupby(frames, _get_frame_format):
            first_format = first_format or sample_format
            if (rate, channels, sample_format) == (self.rate, self.layout.nb_channels, first_format):
                yield from part
                continue
            resampler = av.AudioResampler(first_format, self.layout, self.rate)
            for converted in chain.from_iterable(map(resampler.resample, chain(part, [None]))):
                converted.pts = round((converted.time or 0) / self.tick_seconds)
                converted.time_base = self.stream.time_base or converted.time_base
                yield converted

    @property
    def is_gapless(self) -> bool:
        """Whether the container format cannot represent a gap."""
        return self.format in _GAPLESS_FORMATS

    def is_seekable(self) -> bool:
        """Return whether the timestamps have no gap, overlap or restart. Reads all packets."""
        is_chained = self.format == "ogg" and ogg.split_heterogeneous_chain(self.file)
        if is_chained or self.format not in _TIMESTAMPED_FORMATS:
            return self.is_gapless
        packet_times = []
        for packet in self.container.demux(self.stream):
            if packet.pts is not None and packet.size:
                is_audio = self.format != "mp3" or memoryview(packet)[0] == _MP3_SYNC
                packet_times.append((packet.pts, (packet.duration or 0) if is_audio else -1))
        timestamps, durations = np.array(packet_times, np.int64).reshape(-1, 2).T
        if len(timestamps) < 3:  # the last packet is trimmed, so only earlier packets can show a gap
            return True
        if (durations[:-1] < 0).any():
            return False
        if self.format == "mov":  # MP4 stores a gap as one long packet
            durations = np.minimum(durations, np.median(durations))
        jumps = (np.diff(timestamps) - durations[:-1])[:-1]
        drift = np.cumsum(np.where(np.abs(jumps) > 1, jumps, 0))  # a difference of one tick is rounding
        return bool(np.abs(drift).max() * self.tick_seconds <= _MAX_DRIFT_SECONDS)


def is_decodable(stream: av.AudioStream) -> bool:
    return stream.codec_context is not None and bool(stream.codec_context.sample_rate)


def _decode_files(files: list[BinaryIO]) -> Iterator[av.AudioFrame]:
    for reader in map(FrameReader, files):
        with reader.container:
            yield from reader.read()


def _get_frame_format(frame: av.AudioFrame) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name
