"""The audio that a `Detector` takes: files, directories, archives and arrays."""

import os
import struct
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from curator.audio import directories, locations
from curator.audio.filenames import decode_path
from curator.errors import CuratorError
from curator.progress import format_count, log_info

_MAX_CHANNELS = 8  # tells the channel axis of an array from its time axis
_FULL_SCALES = {"float32": 1, "float64": 1, "int16": 2**15, "int32": 2**31}
_WAVE_FORMAT_IEEE_FLOAT = 3


def list_audio_locations(source: str | os.PathLike[str]) -> list[str]:
    """Return the audio files in a directory or archive, or else `source` itself, even if it is missing."""
    location = decode_path(os.path.expanduser(source))
    if locations.is_url(location):
        is_directory = not location.lower().endswith(locations.AUDIO_SUFFIXES)
    else:
        is_directory = directories.is_directory(location)
    if not is_directory:
        return [location]
    location = location.rstrip("/")
    listing = directories.list_directory(location)
    if not listing.audio_paths:
        raise CuratorError(f"{location} holds no audio files.")
    if listing.other_paths:
        file_types = ", ".join(listing.count_other_files())
        log_info(f"Skipped {format_count(len(listing.other_paths), 'other file')} in {location}: {file_types}.")
    return [f"{location}/{path}" for path in listing.audio_paths]


def write_array_as_wav(samples: NDArray[Any], sample_rate: int | None, path: Path) -> None:
    """Write `samples` losslessly, so that an array is verified, segmented and resampled by the same code as a file."""
    if sample_rate is None or sample_rate < 1:
        raise CuratorError(f"An array needs its rate in Hz, such as sample_rate=8000, not sample_rate={sample_rate}.")
    frames = samples[:, None] if samples.ndim == 1 else samples
    if frames.ndim != 2 or min(frames.shape) > _MAX_CHANNELS or frames.dtype.name not in _FULL_SCALES:
        raise CuratorError(
            f"Cannot use a {samples.dtype} array of shape {samples.shape}. Expected {', '.join(_FULL_SCALES)} "
            f"samples, of shape (samples,), (samples, channels) or (channels, samples), with up to {_MAX_CHANNELS} "
            "channels."
        )
    frames = frames.T if frames.shape[1] > _MAX_CHANNELS else frames
    data = (frames / _FULL_SCALES[frames.dtype.name]).astype("<f4").tobytes()
    channel_count, frame_bytes = frames.shape[1], 4 * frames.shape[1]
    fields = _WAVE_FORMAT_IEEE_FLOAT, channel_count, sample_rate, sample_rate * frame_bytes, frame_bytes, 32
    chunks = struct.pack("<4s4sIHHIIHH4sI", b"WAVE", b"fmt ", 16, *fields, b"data", len(data))
    path.write_bytes(b"RIFF" + struct.pack("<I", len(chunks) + len(data)) + chunks + data)


def to_absolute_location(location: str) -> str:
    return location if locations.is_url(location) else os.path.abspath(location)
