"""Encoding a trial's audio, without the source file's name or tags."""

import io

import av
import numpy as np

from curator.types import SAMPLE_RATE, Floats

_CODECS = {"flac": "flac", "ogg": "libopus", "mp3": "libmp3lame"}
_ENCODER_OPTIONS = {"mp3": {"compression_level": "7"}}  # LAME's fast setting


def encode_audio(wave: Floats, container: str = "flac", bit_rate: int = 24_000) -> bytes:
    """Return `wave` as 16-bit FLAC, or at `bit_rate` as Ogg Opus or as MP3, which every browser plays."""
    pcm = np.clip(np.round(wave * 32768), -32768, 32767).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
    frame.sample_rate = SAMPLE_RATE
    buffer, options = io.BytesIO(), _ENCODER_OPTIONS.get(container)
    with av.open(buffer, "w", format=container, options={"fflags": "bitexact"}) as output:
        stream = output.add_stream(_CODECS[container], rate=SAMPLE_RATE, layout="mono", options=options)
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.bit_rate = bit_rate
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def encode_excerpt(wave: Floats, *, seconds: int, container: str, bit_rate: int) -> bytes:
    return encode_audio(wave[: seconds * SAMPLE_RATE], container, bit_rate)
