"""A disk cache of decoded training audio. Decoding costs more than a training step, and a pool exceeds memory."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from curator.audio.trials import read_trial
from curator.learners.network.batches import AudioReader
from curator.types import Floats, Trial

_MAX_CACHE_BYTES = 6 * 1024**3  # a disk limit, 28 hours of audio; further clips are decoded on every read


@contextmanager
def open_caching_reader(directory: Path) -> Iterator[AudioReader]:
    """Yield a reader that caches waveforms in an anonymous file in `directory`, deleted even if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    byte_ranges: dict[str, tuple[int, int]] = {}
    lock = threading.Lock()

    def read_waveform(trial: Trial) -> Floats:
        if trial.content_key in byte_ranges:
            offset, size = byte_ranges[trial.content_key]
            with lock:
                file.seek(offset)
                return np.frombuffer(file.read(size), np.float32)
        wave = read_trial(trial)
        with lock:
            if (end := file.seek(0, os.SEEK_END)) < _MAX_CACHE_BYTES:
                byte_ranges[trial.content_key] = end, file.write(wave.tobytes())
        return wave

    with tempfile.TemporaryFile(dir=directory) as file:
        yield read_waveform
