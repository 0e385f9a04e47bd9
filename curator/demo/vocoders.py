"""Four classic vocoders, which generate the demo's spoofs by analysis and resynthesis of real speech."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from curator.models.dsp import build_htk_mel_filters
from curator.types import SAMPLE_RATE

_FFT, _HOP = 512, 128
_WINDOW = torch.hann_window(_FFT)
_ENVELOPE_COEFFICIENTS = 28  # cepstral lifter length: shorter than the pitch period of a 500 Hz voice
_GRIFFIN_LIM_ITERATIONS = 6  # few enough to leave audible phase errors
_GRIFFIN_LIM_MOMENTUM = 0.9 / 1.9  # alpha / (1 + alpha) of the fast algorithm (Perraudin et al., 2013)


def _compute_stft(wave: Tensor) -> Tensor:
    return torch.stft(wave, _FFT, _HOP, window=_WINDOW, return_complex=True)


def _invert_stft(spectrum: Tensor, length: int) -> Tensor:
    return torch.istft(spectrum, _FFT, _HOP, window=_WINDOW, length=length)


def _compute_envelope(spectrum: Tensor) -> Tensor:
    cepstrum = torch.fft.irfft((spectrum.abs() + 1e-5).log(), dim=0)
    cepstrum[_ENVELOPE_COEFFICIENTS:-_ENVELOPE_COEFFICIENTS] = 0
    return torch.fft.rfft(cepstrum, dim=0).real.exp()


def _generate_noise(length: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(length, dtype=np.float32))


def _apply_envelope(source: Tensor, wave: Tensor) -> Tensor:
    excitation = _compute_stft(source)
    return _invert_stft(excitation / _compute_envelope(excitation) * _compute_envelope(_compute_stft(wave)), len(wave))


def vocode_with_pulses(wave: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply the speaker's spectral envelope to a pulse train with a random pitch contour."""
    time = torch.arange(len(wave)) / SAMPLE_RATE
    pitch = rng.uniform(100, 230) * (1 + 0.08 * torch.sin(2 * torch.pi * rng.uniform(0.3, 1.5) * time))
    cycles = (pitch / SAMPLE_RATE).cumsum(0).floor()
    return _apply_envelope(cycles.diff(prepend=cycles[:1]) + 0.01 * _generate_noise(len(wave), rng), wave)


def vocode_with_noise(wave: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply the speaker's spectral envelope to white noise."""
    return _apply_envelope(_generate_noise(len(wave), rng), wave)


def vocode_with_griffin_lim(wave: Tensor, rng: np.random.Generator) -> Tensor:
    """Estimate the phase from a mel spectrogram, as early neural text-to-speech did."""
    bands = build_htk_mel_filters(_FFT // 2 + 1, int(rng.integers(32, 56)))
    blurred = (bands / bands.sum(0)) @ (bands.T @ _compute_stft(wave).abs())
    spectrum, previous = blurred.to(torch.complex64), torch.zeros(())
    for _ in range(_GRIFFIN_LIM_ITERATIONS):
        consistent = _compute_stft(_invert_stft(spectrum, len(wave)))
        spectrum, previous = blurred * (consistent - _GRIFFIN_LIM_MOMENTUM * previous).sgn(), consistent
    return _invert_stft(spectrum, len(wave))


def smooth_spectrogram(wave: Tensor, rng: np.random.Generator) -> Tensor:
    """Smooth the log magnitude over time, as statistical parametric synthesis does."""
    spectrum, width = _compute_stft(wave), 2 * int(rng.integers(3, 6)) + 1
    smooth = torch.nn.functional.avg_pool1d(
        (spectrum.abs() + 1e-5).log(), width, 1, width // 2, count_include_pad=False
    )
    return _invert_stft(torch.polar(smooth.exp(), spectrum.angle()), len(wave))


VOCODERS: dict[str, Callable[[Tensor, np.random.Generator], Tensor]] = {
    "pulse": vocode_with_pulses,
    "whisper": vocode_with_noise,
    "griffin-lim": vocode_with_griffin_lim,
    "smoothed": smooth_spectrogram,
}
