"""Features from Whisper's encoder (Radford et al., 2023), run on the clip alone and not padded to 30 s."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.base import Outputs, concatenate_outputs, pool_statistics, standardize_waveform
from curator.models.buffers import register_constants
from curator.models.dsp import build_slaney_mel_filters
from curator.models.extractors.encoder_layers import MatmulConvolution, optimize_linear_layers
from curator.models.extractors.whisper_layers import load_whisper_layers, split_clips
from curator.models.hardware import use_full_precision
from curator.models.padding import PaddedBatch, create_mask
from curator.types import SAMPLE_RATE

_FFT_SIZE = 400  # Whisper's own
_HOP = 160  # Whisper's own
_POWER_FLOOR = 1e-10  # Whisper's own
_RANGE_IN_BELS = 8.0  # Whisper's own dynamic range
_TARGET_RMS = 0.05  # every clip is scaled to -26 dB, the usual level of recorded speech
_CONCATENATED_SAMPLES = 10 * SAMPLE_RATE  # clips are concatenated up to about this length; longer is no faster
_DEVIATION_FLOOR = 1e-3  # keeps the log of a constant channel's standard deviation finite


class WhisperFeatures(nn.Module):
    """The mean and log standard deviation over time of each transformer layer."""

    model_types = ("whisper",)
    layer_count_key = "encoder_layers"
    window: Tensor
    filters: Tensor

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.first, self.second, self.layers = encoder.conv1, encoder.conv2, encoder.layers
        self.positions = encoder.embed_positions
        filters = build_slaney_mel_filters(_FFT_SIZE // 2 + 1, encoder.conv1.in_channels)
        register_constants(self, filters=filters, window=torch.hann_window(_FFT_SIZE))

    @staticmethod
    def load_network(source: str, config: dict[str, Any], layer_count: int) -> nn.Module:
        return load_whisper_layers(source, config, layer_count)

    def optimize_layers(self, precision: torch.dtype) -> None:
        self.first, self.second = MatmulConvolution(self.first), MatmulConvolution(self.second)
        optimize_linear_layers(self.layers)

    def forward(self, wave: Tensor) -> Outputs:
        return self._run_layers(self._embed_frames(self._compute_log_mel(wave)))

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        """Concatenate a few clips in time, so that they share each read of the weights. Attention stays in a clip."""
        outputs, clip_ends = [], zip(clips, accumulate(map(len, clips)), strict=True)
        for _, group in groupby(clip_ends, lambda pair: pair[1] // _CONCATENATED_SAMPLES):
            embedded = [self._embed_frames(self._compute_log_mel(clip[None])) for clip, _ in group]
            outputs.append(self._run_layers(torch.cat(embedded, 1), lengths=[frames.shape[1] for frames in embedded]))
        return concatenate_outputs(outputs)

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        """Run one padded batch, with the padding masked in the convolutions, the attention and the statistics."""
        batch = PaddedBatch.from_clips(clips)
        # The STFT reflects a clip at its end, so the padding must hold that reflection.
        waves, last_indices = batch.standardize_waves(), batch.lengths[:, None] - 1
        indices = torch.arange(waves.shape[1] + _FFT_SIZE // 2, device=waves.device)
        waves = waves.gather(1, (last_indices - (last_indices - indices).abs()).clamp(min=0))
        frame_mask = create_mask(batch.lengths // _HOP + 1, waves.shape[1] // _HOP + 1)
        log_mel = self._convert_to_log_mel(self._compute_power(waves) * frame_mask[..., None]) * frame_mask[..., None]
        return self._run_layers(self._embed_frames(log_mel, frame_mask), frame_mask[:, ::2])

    def _compute_log_mel(self, wave: Tensor) -> Tensor:
        """Return (batch, frames, bands)."""
        return self._convert_to_log_mel(self._compute_power(standardize_waveform(wave)))

    def _compute_power(self, standardized_wave: Tensor) -> Tensor:
        spectrum = torch.stft(_TARGET_RMS * standardized_wave, _FFT_SIZE, _HOP, window=self.window, return_complex=True)
        return (spectrum.real.square() + spectrum.imag.square()).mT

    def _convert_to_log_mel(self, power: Tensor) -> Tensor:
        with use_full_precision(power):
            bels = (power @ self.filters).clamp(min=_POWER_FLOOR).log10()
        return torch.maximum(bels, bels.amax((1, 2), keepdim=True) - _RANGE_IN_BELS) / 4 + 1

    def _embed_frames(self, log_mel: Tensor, frame_mask: Tensor | None = None) -> Tensor:
        """Return (batch, frames / 2, d): the convolutions' output plus the positional embedding."""
        maps = functional.gelu(self.first(log_mel.mT))
        frames = functional.gelu(self.second(maps if frame_mask is None else maps * frame_mask[:, None])).mT
        indices = torch.arange(frames.shape[1], device=frames.device) % self.positions.num_embeddings
        return frames + self.positions(indices)

    def _run_layers(self, frames: Tensor, frame_mask: Tensor | None = None, lengths: Sequence[int] = ()) -> Outputs:
        """`frame_mask` is False on padding. `lengths` are those of clips that are concatenated in time."""
        logit_bias, statistics = None if frame_mask is None else frame_mask[:, None, None].float().log(), []
        for layer in self.layers:
            frames = layer(frames, logit_bias, lengths)
            pooled = torch.cat([pool_statistics(clip, frame_mask) for clip in split_clips(frames, lengths)])
            mean, deviation = pooled.chunk(2, 1)
            statistics += [mean, (deviation + _DEVIATION_FLOOR).log()]
        return {"transformer": torch.cat(statistics, 1)}
