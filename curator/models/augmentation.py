"""Random channels that change how speech sounds but not whether it is spoofed."""

import hashlib
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy  # its submodules load on first use, and `score` needs none
import torch
from torch import Tensor

from curator.types import SAMPLE_RATE, Floats

RandomGenerator = np.random.Generator

_CHANNEL_PROBABILITY = 0.6  # that a training crop of pool audio passes through a channel; a heuristic
_FFT_STEP = 256  # speed perturbation rounds lengths to multiples of this, which transform quickly
_FILTER_TAIL_SAMPLES = 512  # padding for a filter's ringing, which would otherwise wrap around
_LEAD_IN_SAMPLES = SAMPLE_RATE // 4  # context before a crop, from which its reverberation comes
_MU = 255  # 8-bit companding, as in G.711


def _compute_fft_size(sample_count: int) -> int:
    return 2 * scipy.fft.next_fast_len(-(-sample_count // 2), real=True)


def _compute_bin_frequencies(fft_size: int) -> Floats:
    return np.maximum(scipy.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE), 1.0).astype(np.float32)


def _generate_white_noise(length: int, rng: RandomGenerator) -> Floats:
    return rng.standard_normal(length, dtype=np.float32)


def _compute_minimum_phase_response(gain: Floats) -> Floats:
    """Return the causal filter with magnitude `gain`, by folding its cepstrum (Oppenheim & Schafer)."""
    cepstrum = scipy.fft.irfft(np.log(gain + 1e-5))
    cepstrum[0] /= 2
    return np.exp(scipy.fft.rfft(cepstrum[: len(cepstrum) // 2], len(cepstrum)))


def _quantize_mu_law(wave: Floats) -> Floats:
    """Round `wave` in [-1, 1] to the nearest of `_MU` + 1 levels that are evenly spaced after companding."""
    compressed = np.sign(wave) * np.log1p(_MU * np.abs(wave)) / math.log1p(_MU)
    levels = np.floor((compressed + 1) / 2 * _MU + 0.5).astype(np.float32) / _MU * 2 - 1
    return np.sign(levels) * np.expm1(np.abs(levels) * math.log1p(_MU)) / _MU


def apply_telephone_channel(wave: Floats, rng: RandomGenerator, *, causal: bool = False) -> Floats:
    """Band-pass `wave`, usually with 8-bit companding at 8 kHz. A `causal` filter also disperses glottal pulses."""
    low, high, order = rng.uniform(100, 400), rng.uniform(3200, 3900), int(rng.integers(2, 9))
    fft_size = 2 * _compute_fft_size((len(wave) + _FILTER_TAIL_SAMPLES) // 2)
    frequencies = _compute_bin_frequencies(fft_size)[: fft_size // 4 + 1]
    gain = 1 / ((1 + (low / frequencies) ** order) * (1 + (frequencies / high) ** (2 * order)))
    response = _compute_minimum_phase_response(gain) if causal else gain
    narrowband = scipy.fft.irfft(scipy.fft.rfft(wave, fft_size)[: len(frequencies)] * response)
    if rng.random() < 0.7:
        peak = max(np.abs(narrowband).max(), 1e-6) * rng.uniform(1, 4)
        narrowband = _quantize_mu_law(narrowband / peak) * peak
    return scipy.fft.irfft(scipy.fft.rfft(narrowband), fft_size)[: len(wave)]


def add_colored_noise(wave: Floats, rng: RandomGenerator) -> Floats:
    """Add stationary noise between white and brown, at an SNR of 5 to 30 dB."""
    slope, fft_size = rng.uniform(0, 1), _compute_fft_size(len(wave))
    gain = np.maximum(_compute_bin_frequencies(fft_size), 40.0) ** -slope
    noise = scipy.fft.irfft(scipy.fft.rfft(_generate_white_noise(len(wave), rng), fft_size) * gain)[: len(wave)]
    return wave + noise * (np.linalg.norm(wave) / np.linalg.norm(noise) * 10 ** (-rng.uniform(5, 30) / 20))


def add_reverberation(wave: Floats, rng: RandomGenerator) -> Floats:
    """Convolve `wave` with a direct path and an exponentially decaying tail (RT60 of 0.15 to 0.8 s)."""
    length = int(rng.uniform(0.15, 0.8) * SAMPLE_RATE)
    response = _generate_white_noise(length, rng) * 10 ** np.linspace(0, -3, length, dtype=np.float32)
    response *= 10 ** (-rng.uniform(-8, 12) / 20) / np.linalg.norm(response)
    response[0] = 1.0
    fft_size = _compute_fft_size(len(wave) + length)
    return scipy.fft.irfft(
        scipy.fft.rfft(wave, fft_size) * scipy.fft.rfft(response / np.linalg.norm(response), fft_size)
    )[: len(wave)]


CHANNELS = (apply_telephone_channel, add_colored_noise, add_reverberation)
_TRAINING_CHANNELS: tuple[Callable[[Floats, RandomGenerator], Floats], ...] = (
    *(apply_telephone_channel, partial(apply_telephone_channel, causal=True)),
    *(add_colored_noise, add_colored_noise, add_reverberation, add_reverberation),  # twice, to weigh the three equally
)


def apply_random_channel(wave: Tensor, rng: RandomGenerator, channel: int | None = None) -> Tensor:
    """Pass a (samples,) waveform through one of `CHANNELS`, at a random level."""
    index = int(rng.integers(len(CHANNELS))) if channel is None else channel % len(CHANNELS)
    return torch.from_numpy(CHANNELS[index](wave.numpy(), rng) * 10 ** (rng.uniform(-6, 3) / 20)).clamp(-1, 1)


def slice_with_repetition(wave: Floats, start: int, length: int) -> Floats:
    """Return `length` samples from `start`, repeating short audio. Zero padding would make silence a class cue."""
    return np.resize(wave[start : start + length], length)


def crop_randomly(wave: Floats, length: int, rng: RandomGenerator) -> Floats:
    return slice_with_repetition(wave, int(rng.integers(max(1, len(wave) - length + 1))), length)


def _apply_random_gain(wave: Floats, rng: RandomGenerator) -> Floats:
    """Scale `wave` by -4 to +4 dB."""
    return wave * 10 ** (rng.uniform(-4, 4) / 20)


def _perturb_speed_and_gain(wave: Floats, rng: RandomGenerator) -> Floats:
    """Apply a random gain and, with probability 0.5, change the speed by up to 15 %."""
    if rng.random() < 0.5:
        step_count = len(wave) // _FFT_STEP
        new_length = round(step_count * rng.uniform(0.85, 1.15)) * _FFT_STEP
        wave = scipy.fft.irfft(scipy.fft.rfft(wave, step_count * _FFT_STEP), new_length)
    return _apply_random_gain(wave, rng)


def crop_with_random_channel(wave: Floats, length: int, rng: RandomGenerator) -> Floats:
    """Return a random crop, passed through a random channel with probability `_CHANNEL_PROBABILITY`."""
    if rng.random() >= _CHANNEL_PROBABILITY:
        return _apply_random_gain(crop_randomly(wave, length, rng), rng)
    end = int(rng.integers(length, max(length, len(wave)) + 1))
    start = max(0, end - length - _LEAD_IN_SAMPLES)
    channel = _TRAINING_CHANNELS[rng.integers(len(_TRAINING_CHANNELS))]
    return _apply_random_gain(channel(slice_with_repetition(wave, start, end - start), rng)[-length:], rng)


def crop_base_clip(wave: Floats, length: int, rng: RandomGenerator) -> Floats:
    """Return a random crop or, half the time, the clip's two ends joined: CMs use the silence that crops omit."""
    wave = _perturb_speed_and_gain(wave, rng)
    if len(wave) <= length or rng.random() < 0.5:
        return crop_randomly(wave, length, rng)
    head_length = int(rng.integers(length // 4, 3 * length // 4))
    return np.concatenate([wave[:head_length], wave[head_length - length :]])


def compute_view_key(content_key: str, view: int) -> str:
    """Return a view's cache key. View 0 is the clip itself; view n is the clip through `CHANNELS[n - 1]`."""
    return hashlib.sha256(f"{content_key}|view {view}".encode()).hexdigest()[:32] if view else content_key


def apply_view(wave: Floats, content_key: str, view: int) -> Floats:
    if not view:
        return wave
    rng = np.random.default_rng(int(compute_view_key(content_key, view), 16))
    return apply_random_channel(torch.from_numpy(wave), rng, view - 1).numpy()
