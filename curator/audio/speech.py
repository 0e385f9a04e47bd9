"""Energy-based voice activity detection."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from curator.types import Bools, Floats

FRAME_SECONDS = 0.02  # the conventional frame length for speech

# Heuristic thresholds.
_SILENCE_DB = -75.0  # quieter frames are never speech
_ABOVE_FLOOR_DB = 6.0  # speech exceeds the local noise floor by this margin
_BELOW_PEAK_DB = 45.0  # speech lies within this range of the peak level
_TONE_SPREAD_DB = 1.0  # audio whose spectral slope varies less than this is a tone
_FLOOR_RADIUS = 125  # window radius, in frames, for the local noise floor


def compute_frame_levels(wave: Floats, frame_samples: int) -> Floats:
    """Return the level in dB of each complete frame, excluding any DC offset."""
    frames = wave[: len(wave) // frame_samples * frame_samples].reshape(-1, frame_samples)
    centred = frames - frames.mean(axis=1, keepdims=True)
    return 10 * np.log10(np.einsum("ij,ij->i", centred, centred) / frame_samples + 1e-12)


def compute_frame_features(wave: Floats, frame_samples: int) -> tuple[Floats, Floats]:
    """Return each frame's level and brightness (its first difference's level). Their gap measures mean frequency."""
    slope = np.diff(wave, prepend=wave[:1])
    return compute_frame_levels(wave, frame_samples), compute_frame_levels(slope, frame_samples)


def compute_speech_fraction(levels: Floats, brightness: Floats, is_speech: Bools) -> float:
    """Return the fraction of speech frames, or 0 for beeps and ring tones, whose frequency is constant."""
    if not is_speech.any():
        return 0.0
    speech_levels = levels[is_speech]
    is_loud = speech_levels >= np.sort(speech_levels)[len(speech_levels) // 2]
    slopes = np.sort((brightness[is_speech] - speech_levels)[is_loud])
    decile = len(slopes) // 10
    return len(speech_levels) / len(is_speech) if slopes[-1 - decile] - slopes[decile] > _TONE_SPREAD_DB else 0.0


def detect_speech_frames(levels: Floats) -> Bools:
    """Return a mask of the frames above the local noise floor, which excludes steady noise, hum and tones."""
    if len(levels) < 3:
        return np.zeros(len(levels), bool)
    padded = np.concatenate([levels[:1], levels, levels[-1:]])
    smooth = (padded[:-2] + levels + padded[2:]) / 3
    if len(smooth) <= 2 * _FLOOR_RADIUS:
        floor = smooth.min()
    else:
        floor = sliding_window_view(np.pad(smooth, _FLOOR_RADIUS, mode="edge"), 2 * _FLOOR_RADIUS + 1).min(axis=1)
    return smooth > np.maximum(floor + _ABOVE_FLOOR_DB, max(_SILENCE_DB, smooth.max() - _BELOW_PEAK_DB))
