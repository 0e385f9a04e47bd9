"""The student's front end: the waveform with its spectral envelope removed, which leaves the excitation.

Vocoders reproduce the envelope but not the pulses' shape, and a channel changes mostly the envelope. The inverse
filter is the minimum-phase one, from the low cepstrum (Oppenheim & Schafer, Discrete-Time Signal Processing).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.buffers import build_inverse_dft_matrix, register_constants

_FFT_SIZE = 512  # 32 ms frames
FRAME_HOP = _FFT_SIZE // 2  # overlap-add of Hann windows needs half overlap
BIN_COUNT = _FFT_SIZE // 2 + 1
_BAND_COUNT = 65  # points on the envelope: every fourth bin
_BAND_HALF_WIDTH = 6  # bins to each side of a band's center, which smooths the harmonics away
_CEPSTRUM_LENGTH = 24  # 1.5 ms: shorter than any pitch period
_DYNAMIC_RANGE = 1e-6  # an empty band is amplified by 60 dB at most
_EPSILON = 1e-6  # guards divisions and logarithms


def normalize_power(wave: Tensor) -> Tensor:
    return wave / (wave.square().mean(1, keepdim=True).sqrt() + _EPSILON)


def build_dft_matrix(window: Tensor, fft_size: int) -> Tensor:
    """Return the windowed `rfft` as a (window length, 2 x bins) matrix: the real and then the imaginary parts."""
    transform = torch.fft.rfft(torch.diag(window.double()), fft_size)
    return torch.cat([transform.real, transform.imag], 1).float()


def _take_samples(wave: Tensor, count: int) -> Tensor:
    """Return `wave[:, :count]`. A slice's length is a minimum, which `torch.export` cannot always simplify."""
    return functional.pad(wave, (0, count - wave.shape[1]))


def split_into_frames(wave: Tensor, frame_length: int) -> Tensor:
    """Map (batch, samples) to (batch, frames, `frame_length`), dropping the remainder."""
    frame_count = wave.shape[1] // frame_length
    return _take_samples(wave, frame_count * frame_length).reshape(wave.shape[0], frame_count, frame_length)


class Whitening(nn.Module):
    """Maps (batch, samples) to the residual, of the same shape, and the (batch, frames, bins) power spectrogram."""

    window: Tensor
    bands: Tensor
    to_cepstrum: Tensor
    to_log_gain: Tensor
    to_phase: Tensor
    analysis: Tensor
    synthesis: Tensor

    def __init__(self) -> None:
        super().__init__()
        distance = torch.arange(BIN_COUNT)[:, None] - torch.linspace(0, BIN_COUNT - 1, _BAND_COUNT)
        bands = (1 - distance.abs() / _BAND_HALF_WIDTH).clamp_min(0)
        # Folding the cepstrum onto its causal half gives minimum phase.
        causal = 2 * torch.eye(_CEPSTRUM_LENGTH, _FFT_SIZE)
        causal[0, 0] = 1
        log_response = torch.fft.rfft(causal)
        register_constants(
            self,
            window=torch.hann_window(_FFT_SIZE),
            bands=bands / bands.sum(0),
            to_cepstrum=torch.fft.irfft(torch.eye(_BAND_COUNT))[:, :_CEPSTRUM_LENGTH],
            to_log_gain=log_response.real,
            to_phase=log_response.imag,
            analysis=build_dft_matrix(torch.hann_window(_FFT_SIZE), _FFT_SIZE),
            synthesis=build_inverse_dft_matrix(_FFT_SIZE),
        )

    def _compute_spectrum(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the real and imaginary parts. In ONNX Runtime a matrix product is far faster than the DFT operator."""
        if torch.compiler.is_exporting():
            real, imaginary = (frames @ self.analysis).split(BIN_COUNT, 2)
            return real, imaginary
        spectrum = torch.fft.rfft(frames * self.window)
        return spectrum.real, spectrum.imag

    def _invert_spectrum(self, real: Tensor, imaginary: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return torch.cat([real, imaginary], 2) @ self.synthesis
        return torch.fft.irfft(torch.complex(real, imaginary), _FFT_SIZE)

    def forward(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        hops = split_into_frames(functional.pad(wave, (FRAME_HOP, _FFT_SIZE)), FRAME_HOP)
        real, imaginary = self._compute_spectrum(torch.cat([hops[:, :-1], hops[:, 1:]], 2))
        power = real.square() + imaginary.square()
        envelope = power @ self.bands
        envelope = envelope + _DYNAMIC_RANGE * envelope.mean(2, keepdim=True) + _EPSILON
        inverse_cepstrum = -0.5 * envelope.log() @ self.to_cepstrum
        gain, phase = (inverse_cepstrum @ self.to_log_gain).exp(), inverse_cepstrum @ self.to_phase
        cosine, sine = gain * phase.cos(), gain * phase.sin()
        frames = self._invert_spectrum(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
        residual = _take_samples((frames[:, 1:, :FRAME_HOP] + frames[:, :-1, FRAME_HOP:]).flatten(1), wave.shape[1])
        return residual * self.window.norm(), power[:, 1:-2]
