"""Channel adaptation: gives a clip from a train set the bandwidth, level, background and pauses of a pool segment.

A train set from another channel teaches a probe little about the pool, because its cues lie in bands and silences
that the pool does not have. A channel is measured on the audio itself, so nothing here assumes a telephone line.
"""

import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from torch import nn

from curator.models.base import Extractor
from curator.models.networks.probe import select_feature_names
from curator.types import SAMPLE_RATE, Floats

# All are heuristics.
_FFT_SIZE, _HOP = 512, 256
_POWER_FLOOR = 1e-14  # keeps the logarithm of digital silence finite
_SPEECH_RANGE_DB = 25.0  # frames within this of the loudest frame can be speech
_BACKGROUND_QUANTILE = 0.2  # frames below this quantile of level are background
_SMOOTHING_BINS = 17  # about 500 Hz, so that a spectrum keeps the channel and loses the harmonics
_MAX_BOOST = 10.0  # of a band relative to the overall gain, so that a band that a clip lacks is not filled with noise
_MIN_SPEECH_SAMPLES = SAMPLE_RATE  # a clip is not cropped to less speech than this


class ChannelProfile(NamedTuple):
    """Power spectra, and lengths in samples."""

    speech_power: Floats
    background_power: Floats
    lead_in: int
    speech_length: int
    tail: int


def measure_channel(wave: Floats) -> ChannelProfile:
    window = np.blackman(_FFT_SIZE)
    frames = sliding_window_view(np.pad(wave, (0, max(0, _FFT_SIZE - len(wave)))), _FFT_SIZE)[::_HOP]
    power = np.abs(fft.rfft(frames * window)) ** 2 / (window @ window) + _POWER_FLOOR
    levels = 10 * np.log10(power.sum(1))
    background_level = np.quantile(levels, _BACKGROUND_QUANTILE)
    speech = np.flatnonzero(levels >= max(levels.max() - _SPEECH_RANGE_DB, (background_level + levels.max()) / 2))
    first, last = int(speech[0]), int(speech[-1])
    return ChannelProfile(
        speech_power=_smooth_spectrum(power[speech].mean(0)),
        background_power=_smooth_spectrum(power[levels <= background_level].mean(0)),
        lead_in=first * _HOP,
        speech_length=(last - first) * _HOP + _FFT_SIZE,
        tail=(len(levels) - 1 - last) * _HOP,
    )


def adapt_to_channel(wave: Floats, target: ChannelProfile, rng: np.random.Generator) -> Floats:
    """Equalize `wave` to the speech spectrum of `target`, crop or pad it to its lengths, and add its background."""
    source = measure_channel(wave)
    overall_gain = np.sqrt(target.speech_power.sum() / source.speech_power.sum())
    gain = np.minimum(np.sqrt(target.speech_power / source.speech_power), _MAX_BOOST * overall_gain)
    speech_length = min(source.speech_length, max(target.speech_length, _MIN_SPEECH_SAMPLES))
    end = (
        source.lead_in + speech_length + (min(source.tail, target.tail) if speech_length == source.speech_length else 0)
    )
    speech = _apply_filter(wave, gain)[max(0, source.lead_in - target.lead_in) : end]
    padding = max(0, target.lead_in - source.lead_in), target.tail - (end - source.lead_in - speech_length)
    padded = np.pad(speech, padding)
    background = _apply_filter(rng.standard_normal(len(padded)), np.sqrt(target.background_power))
    return (padded + background).astype(np.float32)


def _smooth_spectrum(power: Floats) -> Floats:
    window = np.hanning(_SMOOTHING_BINS + 2)[1:-1]
    return np.exp(np.convolve(np.pad(np.log(power), _SMOOTHING_BINS // 2, "edge"), window / window.sum(), "valid"))


def _apply_filter(wave: Floats, gain: Floats) -> Floats:
    size = fft.next_fast_len(len(wave) + _FFT_SIZE, real=True)
    response = np.interp(fft.rfftfreq(size), fft.rfftfreq(_FFT_SIZE), gain)
    return fft.irfft(fft.rfft(wave, size) * response, size)[: len(wave)]


class AdaptedFeatures(Extractor):
    """The concatenated features of `sources` for a clip adapted to one of `profiles`, which its samples select."""

    def __init__(self, sources: Sequence[Extractor], profiles: Sequence[ChannelProfile]) -> None:
        super().__init__()
        self.sources: Any = nn.ModuleList(sources)
        self.profiles = profiles
        self.is_user_declared = any(source.is_user_declared for source in sources)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256("".join(source.fingerprint for source in self.sources).encode())
        for profile in self.profiles:  # whole decibels, since the last bits of a spectrum vary between machines
            digest.update(np.round(10 * np.log10(profile.speech_power.sum())).tobytes() + str(profile[2:]).encode())
        return f"adapted-{digest.hexdigest()[:24]}"

    def prepare(self, scratch: Path) -> None:
        for source in self.sources:
            source.prepare(scratch.with_name(source.fingerprint))

    def infer(self, waves: Sequence[Floats]) -> dict[str, Floats]:
        adapted = []
        for wave in waves:  # coarsely quantized, so that the seed does not depend on a decoder's rounding
            rng = np.random.default_rng(zlib.crc32(np.round(100 * wave).astype(np.int16).tobytes()))
            adapted.append(adapt_to_channel(wave, self.profiles[int(rng.integers(len(self.profiles)))], rng))
        outputs = [source.infer(adapted) for source in self.sources]
        return {"embedding": np.hstack([arrays[name] for arrays in outputs for name in select_feature_names(arrays)])}
