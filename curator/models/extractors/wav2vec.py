"""Features from wav2vec 2.0 (Baevski et al., 2020) and the encoders that share its layout: XLS-R, HuBERT, WavLM."""

from typing import Any

import torch
from torch import Tensor, nn

from curator.models.base import VARIANCE_FLOOR, Extractor, Outputs, pool_statistics, standardize_waveform
from curator.models.extractors.encoder_layers import ChannelsLastConvolution, FramewiseLayer, optimize_linear_layers
from curator.models.pretrained import load_network, use_transformers

_MIN_RELATIVE_DEVIATION = 1e-3  # a floor for the log, as a fraction of the layer's mean standard deviation


class _Convolution(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (batch, time, channels) output frames, and each channel's mean and variance over them."""
        frames = self.layer(frames.mT).mT
        mean = frames.mean(1)
        return frames, mean, (frames - mean[:, None]).square().mean(1)


class Wav2VecFeatures(Extractor):
    """The mean and standard deviation over time of every convolutional layer and each transformer layer.

    The convolutions retain the fine waveform detail in which vocoders err, and add no computation.
    The first layer normalizes over time, so a batch cannot be padded.
    """

    model_types = ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
    layer_count_key = "num_hidden_layers"

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(map(_Convolution, network.feature_extractor.conv_layers))
        self.projection, self.positions = network.feature_projection, network.encoder.pos_conv_embed
        is_norm_last = getattr(network.config, "do_stable_layer_norm", False)
        self.norm = nn.Identity() if is_norm_last else network.encoder.layer_norm
        self.layers, self._has_position_bias = network.encoder.layers, network.config.model_type == "wavlm"

    @staticmethod
    def load_network(source: str, config: dict[str, Any], layer_count: int) -> nn.Module:
        options: dict[str, Any] = {"num_hidden_layers": layer_count, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}
        with use_transformers(source) as transformers:
            return load_network(transformers.AutoModel, source, dtype=torch.float32, **options)

    def optimize_layers(self, precision: torch.dtype) -> None:
        self.convolutions = nn.ModuleList(FramewiseLayer(conv.layer, precision) for conv in self.convolutions)
        for module in list(self.positions.modules()):
            if isinstance(getattr(module, "conv", None), nn.Conv1d):
                module.conv = ChannelsLastConvolution(module.conv)
        for module in (self.projection, self.positions, self.norm, self.layers):
            optimize_linear_layers(module.to(precision))

    def forward(self, wave: Tensor) -> Outputs:
        frames, statistics = standardize_waveform(wave)[..., None], []
        for layer in self.convolutions:
            frames, mean, variance = layer(frames)
            # Channel energies span orders of magnitude, so use mean / deviation and log(deviation).
            deviation = (variance + VARIANCE_FLOOR).sqrt()
            deviation = deviation + _MIN_RELATIVE_DEVIATION * deviation.mean(1, keepdim=True)
            statistics += [mean / deviation, deviation.log()]
        return {"conv": torch.cat(statistics, 1), "transformer": self._compute_transformer_statistics(frames)}

    def _compute_transformer_statistics(self, frames: Tensor) -> Tensor:
        projected = self.projection(frames)
        frames = projected[0] if isinstance(projected, tuple) else projected
        frames, bias = self.norm(frames + self.positions(frames)), None
        statistics = [pool_statistics(frames)]
        for layer in self.layers:
            frames, bias = layer(frames, position_bias=bias) if self._has_position_bias else (layer(frames), None)
            statistics.append(pool_statistics(frames))
        return torch.cat(statistics, 1)
