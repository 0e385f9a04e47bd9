"""Filter banks, pre-emphasis and resampling on tensors.

torchaudio has these too, but its binaries load only beside a matching build of torch, which installers do not check.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from curator.types import SAMPLE_RATE

_NYQUIST_HZ = SAMPLE_RATE / 2
# Slaney's mel scale (Auditory Toolbox, 1998) is linear up to 15 mel at 1 kHz, and logarithmic above.
_SLANEY_BREAK_HZ, _SLANEY_BREAK_MEL, _SLANEY_LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27
_RESAMPLING_ZEROS = 64  # of the sinc on each side; a short filter attenuates the high band, which has vocoder artifacts
_RESAMPLING_CUTOFF = 0.99  # as a fraction of the lower Nyquist frequency


def preemphasize(wave: Tensor, coefficient: float = 0.97) -> Tensor:
    return wave - coefficient * functional.pad(wave, (1, -1))


def _build_triangular_filters(bin_count: int, edges_hz: Tensor) -> Tensor:
    """Return (bins, bands). Band k rises from `edges_hz[k]` to 1 at the next edge, and falls to the one after."""
    frequencies = torch.linspace(0, _NYQUIST_HZ, bin_count)[:, None]
    lower, center, upper = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
    return torch.minimum((frequencies - lower) / (center - lower), (upper - frequencies) / (upper - center)).relu()


def build_linear_filters(bin_count: int, band_count: int) -> Tensor:
    """Return (bins, bands) of evenly spaced triangles of height 1."""
    return _build_triangular_filters(bin_count, torch.linspace(0, _NYQUIST_HZ, band_count + 2))


def build_htk_mel_filters(bin_count: int, band_count: int) -> Tensor:
    """Return (bins, bands) of triangles of height 1 on HTK's scale, mel = 2595 log10(1 + Hz / 700)."""
    mels = torch.linspace(0, 2595 * math.log10(1 + _NYQUIST_HZ / 700), band_count + 2)
    return _build_triangular_filters(bin_count, 700 * (10 ** (mels / 2595) - 1))


def build_slaney_mel_filters(bin_count: int, band_count: int) -> Tensor:
    """Return (bins, bands) of triangles of area 1 on Slaney's scale."""
    max_mel = _SLANEY_BREAK_MEL + math.log(_NYQUIST_HZ / _SLANEY_BREAK_HZ) / _SLANEY_LOG_STEP
    mels = torch.linspace(0, max_mel, band_count + 2)
    logarithmic_hz = _SLANEY_BREAK_HZ * (_SLANEY_LOG_STEP * (mels - _SLANEY_BREAK_MEL)).exp()
    edges_hz = torch.where(mels < _SLANEY_BREAK_MEL, _SLANEY_BREAK_HZ / _SLANEY_BREAK_MEL * mels, logarithmic_hz)
    return _build_triangular_filters(bin_count, edges_hz) * (2 / (edges_hz[2:] - edges_hz[:-2]))


def build_dct_matrix(band_count: int, coefficient_count: int) -> Tensor:
    """Return the orthonormal DCT-II as a (bands, coefficients) matrix."""
    basis = torch.cos(
        math.pi / band_count * (torch.arange(band_count)[:, None] + 0.5) * torch.arange(coefficient_count)
    )
    basis[:, 0] *= 1 / math.sqrt(2)
    return basis * math.sqrt(2 / band_count)


def resample_wave(wave: Tensor, sample_rate: int) -> Tensor:
    """Resample (batch, samples) from 16 kHz to `sample_rate`, differentiably, by a polyphase Hann-windowed sinc."""
    if sample_rate == SAMPLE_RATE:
        return wave
    divisor = math.gcd(SAMPLE_RATE, sample_rate)
    input_step, phase_count = SAMPLE_RATE // divisor, sample_rate // divisor
    cutoff = _RESAMPLING_CUTOFF * min(1, sample_rate / SAMPLE_RATE)
    radius = math.ceil(_RESAMPLING_ZEROS / cutoff)
    output_positions = torch.arange(phase_count, dtype=torch.float64)[:, None] * input_step / phase_count
    offsets = cutoff * (torch.arange(-radius, radius + input_step) - output_positions)  # in zero crossings
    window = (offsets / _RESAMPLING_ZEROS).clamp(-1, 1).mul(math.pi / 2).cos().square()
    kernels = (cutoff * offsets.sinc() * window).to(wave)[:, None]
    phases = functional.conv1d(functional.pad(wave, (radius, radius + input_step))[:, None], kernels, stride=input_step)
    output_length = (wave.shape[1] * phase_count + input_step - 1) // input_step
    return phases.mT.flatten(1)[:, :output_length]
