"""Matching a train clip's acoustic conditions to a pool clip's, so that they reveal neither its source nor its class.

Corpora differ from calls in level, bandwidth and background noise. In ASVspoof 2019 the leading silence also predicts
the class (Müller et al. 2021, "Speech is silver, silence is golden").
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from curator.types import SAMPLE_RATE, Floats

_FRAME_SAMPLES = 512  # 32 ms
_HOP_SAMPLES = _FRAME_SAMPLES // 2
_WINDOW = np.hanning(_FRAME_SAMPLES)
_FREQUENCIES = np.fft.rfftfreq(_FRAME_SAMPLES)
_POWER_FLOOR = 1e-14  # below the quantization noise of 16-bit audio
_FADE_SAMPLES = SAMPLE_RATE // 100

# Heuristics.
_SPEECH_RANGE_DB = 25.0  # frames further below the loudest are silence
_MARGIN_SAMPLES = SAMPLE_RATE // 10  # kept on each side of the speech, for weak consonants, if the reference has room
_NOISE_QUANTILE = 0.1  # the fraction of frames that is background noise
_VOICE_DIFFERENCE_DB = 12.0  # a larger difference between two long-term spectra is attributed to the channel
_MAX_PEAK = 0.9  # exceeded only if the reference's peak does


def match_conditions(wave: Floats, reference: Floats) -> Floats:
    """Return `wave` with the leading and trailing silence, bandwidth, level and noise floor of `reference`.

    No sample of `reference` is copied. Bandwidth is only ever reduced, and noise only added.
    """
    start, end = _find_speech(wave)
    reference_start, reference_end = _find_speech(reference)
    reference_speech = reference[reference_start:reference_end]
    lead_in, tail = reference_start, len(reference) - reference_end
    before, after = min(_MARGIN_SAMPLES, start, lead_in), min(_MARGIN_SAMPLES, len(wave) - end, tail)
    speech = _limit_bandwidth(wave[start - before : end + after], reference_speech)
    padded = np.pad(apply_fades(speech * _compute_gain(speech, reference_speech)), (lead_in - before, tail - after))
    return (padded + _synthesize_noise(reference, len(padded))).astype(np.float32)


def apply_fades(wave: Floats) -> Floats:
    """Fade in and out over 10 ms. A hard cut would click, and be mistaken for an artefact."""
    fade_in = np.minimum(1, np.arange(len(wave)) / _FADE_SAMPLES)
    return wave * fade_in * fade_in[::-1]


def _compute_power_spectra(wave: Floats) -> Floats:
    """Return (frames, bins), scaled so that white noise of variance 1 has a power of 1 in every bin."""
    frames = sliding_window_view(np.pad(wave, (0, max(0, _FRAME_SAMPLES - len(wave)))), _FRAME_SAMPLES)[::_HOP_SAMPLES]
    centred = frames - frames.mean(axis=1, keepdims=True)
    return np.abs(np.fft.rfft(centred * _WINDOW)) ** 2 / np.sum(_WINDOW**2) + _POWER_FLOOR


def _find_speech(wave: Floats) -> tuple[int, int]:
    """Return the range of samples from the first to the last frame of speech."""
    power = _compute_power_spectra(wave).mean(axis=1)
    first, last = np.flatnonzero(power >= power.max() * 10 ** (-_SPEECH_RANGE_DB / 10))[[0, -1]] * _HOP_SAMPLES
    return first, min(len(wave), last + _FRAME_SAMPLES)


def _apply_filter(wave: Floats, gains: Floats) -> Floats:
    """Apply a zero-phase filter with the amplitude `gains` at `_FREQUENCIES`."""
    size = 1 << (len(wave) + _FRAME_SAMPLES).bit_length()
    response = np.interp(np.fft.rfftfreq(size), _FREQUENCIES, gains)
    return np.fft.irfft(np.fft.rfft(wave, size) * response, size)[: len(wave)]


def _limit_bandwidth(speech: Floats, reference: Floats) -> Floats:
    """Attenuate the bands in which `reference` has much less power than `speech`, down to the power that it has."""
    spectrum, reference_spectrum = (_compute_power_spectra(wave).mean(axis=0) for wave in (speech, reference))
    ratio = spectrum / reference_spectrum
    # Align the levels in the band where both have most of their power.
    weights = np.sqrt(spectrum * reference_spectrum)
    excess_db = 10 * (np.log10(ratio) - np.average(np.log10(ratio), weights=weights))
    attenuation_db = excess_db * np.clip(excess_db / _VOICE_DIFFERENCE_DB - 1, 0, 1)
    return _apply_filter(speech, 10 ** (-attenuation_db / 20))


def _compute_gain(speech: Floats, reference: Floats) -> float:
    """Return the geometric mean of the gains that match the RMS level, which is heard, and the peak, which is seen."""
    peak, reference_peak = np.abs(speech).max(), np.abs(reference).max()
    if not speech.std():
        return 1.0
    gain = np.sqrt(reference.std() / speech.std() * reference_peak / peak)
    return float(min(gain, max(_MAX_PEAK, reference_peak) / peak))


def _synthesize_noise(reference: Floats, sample_count: int) -> Floats:
    """Return stationary noise with the spectrum of the quietest frames of `reference`."""
    spectra = _compute_power_spectra(reference)
    power = spectra.mean(axis=1)
    noise_spectrum = spectra[power <= np.quantile(power, _NOISE_QUANTILE)].mean(axis=0)
    # A reference without a pause has speech in its quietest frames.
    noise_spectrum *= min(1, power.max() * 10 ** (-_SPEECH_RANGE_DB / 10) / noise_spectrum.mean())
    return _apply_filter(np.random.default_rng(sample_count).standard_normal(sample_count), np.sqrt(noise_spectrum))
