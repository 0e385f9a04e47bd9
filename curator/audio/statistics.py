"""Simple clip statistics that should not predict the label, for detecting shortcut learning."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from curator.audio import speech
from curator.types import SAMPLE_RATE, Floats

_FRAME_SAMPLES = 512  # 32 ms analysis window, conventional for speech
_SILENCE_BELOW_PEAK_DB = 25.0  # heuristic: frames further below the loudest are silence
_BAND_EDGE_BELOW_PEAK_DB = 60.0  # heuristic: the bandwidth ends at the last bin within this range of the peak


def compute_clip_statistics(wave: Floats) -> dict[str, float]:
    levels = speech.compute_frame_levels(wave, round(speech.FRAME_SECONDS * SAMPLE_RATE))
    active_frames = np.flatnonzero(levels > levels.max() - _SILENCE_BELOW_PEAK_DB)
    edge_silence_frames = active_frames[0] + len(levels) - 1 - active_frames[-1]
    window = np.hanning(_FRAME_SAMPLES).astype(np.float32)
    frames = sliding_window_view(wave, _FRAME_SAMPLES)[:: _FRAME_SAMPLES // 2] * window
    spectrum = (np.abs(np.fft.rfft(frames, norm="ortho")) ** 2).mean(0)
    highest_bin = np.flatnonzero(spectrum >= spectrum.max() * 10 ** (-_BAND_EDGE_BELOW_PEAK_DB / 10))[-1]
    return {
        "duration": len(wave) / SAMPLE_RATE,
        "silence length": float(edge_silence_frames * speech.FRAME_SECONDS),
        "level": float(levels[active_frames].mean()),
        "bandwidth": float(highest_bin * SAMPLE_RATE / _FRAME_SAMPLES),
    }
