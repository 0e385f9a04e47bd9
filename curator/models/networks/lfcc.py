"""The differentiable front end: waveform to power spectrogram to LFCC (Wang & Yamagishi, Interspeech 2021)."""

import torch
from torch import Tensor, nn

from curator.models.buffers import register_constants
from curator.models.dsp import build_dct_matrix, build_linear_filters, preemphasize
from curator.models.hardware import use_full_precision

FFT_SIZE = 512  # as published
BIN_COUNT = FFT_SIZE // 2 + 1
POWER_FLOOR = 2.0**-23  # float32's epsilon, which keeps the logs finite


class PowerSpectrogram(nn.Module):
    """Maps (batch, samples) to (batch, frames, bins), with centered frames. The defaults are the published LCNN's."""

    window: Tensor

    def __init__(self, fft_size: int = FFT_SIZE, hop: int = 160, window: int = 320, emphasis: float = 0.97) -> None:
        super().__init__()
        self.fft_size, self.hop, self.emphasis = fft_size, hop, emphasis
        register_constants(self, window=torch.hamming_window(window))

    def forward(self, wave: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is False on the padding of `wave`."""
        wave, window = preemphasize(wave, self.emphasis), self.window
        wave = wave if mask is None else wave * mask
        spectrum = torch.stft(
            wave, self.fft_size, self.hop, len(window), window, pad_mode="constant", return_complex=True
        ).transpose(1, 2)
        return spectrum.real.square() + spectrum.imag.square()


class Lfcc(nn.Module):
    """Maps (batch, frames, bins) of power to (batch, frames, 60): 20 coefficients and two orders of deltas."""

    filters: Tensor
    dct: Tensor

    def __init__(self, bins: int = BIN_COUNT, bands: int = 20, energy: bool = True) -> None:
        super().__init__()
        self.energy = energy
        register_constants(self, filters=build_linear_filters(bins, bands), dct=build_dct_matrix(bands, 20))

    def forward(self, power: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """With `frame_counts`, each row's later frames are padding, and their features are undefined."""
        with use_full_precision(power):
            static = (power @ self.filters + POWER_FLOOR).log10() @ self.dct
        if self.energy:
            fft_size = 2 * (len(self.filters) - 1)
            energy = (power.sum(2, keepdim=True) / fft_size + POWER_FLOOR).log10()
            static = torch.cat([energy, static[..., 1:]], 2)
        delta = _compute_delta(static, frame_counts)
        return torch.cat([static, delta, _compute_delta(delta, frame_counts)], 2)


def _compute_delta(features: Tensor, frame_counts: Tensor | None) -> Tensor:
    if frame_counts is not None:  # repeat each row's last frame over its padding
        indices = torch.arange(features.shape[1], device=features.device).minimum(frame_counts[:, None] - 1)
        features = features.take_along_dim(indices[..., None], 1)
    padded = torch.cat([features[:, :1], features, features[:, -1:]], 1)
    return padded[:, 2:] - padded[:, :-2]


def repeat_to_length(sequence: Tensor, min_length: int) -> Tensor:
    """Repeat axis 1 until its length is at least `min_length`, in a form that ONNX runs at any length."""
    length = sequence.shape[1]
    indices = torch.arange(torch.sym_max(min_length, length), device=sequence.device)
    return sequence.index_select(1, indices % indices.new_full((), length).clamp_min(1))
