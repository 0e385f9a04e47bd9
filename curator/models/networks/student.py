"""The small network that `model compress` trains, optionally fused with the user's LCNN for base-like audio."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.audio.windows import HOP_SAMPLES, HOPS_PER_WINDOW, WINDOW_SAMPLES
from curator.models import NETWORKS
from curator.models.base import (
    VARIANCE_FLOOR,
    Countermeasure,
    Outputs,
    compute_score,
    convert_score_to_logits,
    pool_statistics,
)
from curator.models.dsp import preemphasize
from curator.models.hardware import use_full_precision
from curator.models.networks.whitening import (
    BIN_COUNT,
    FRAME_HOP,
    Whitening,
    normalize_power,
    split_into_frames,
)

_FIRST_STRIDE = 6  # samples in one input frame; this and the sizes below are heuristics that trade accuracy for speed
_WAVE_WIDTHS = (32, 48, 64, 64, 96, 128, 128)  # channels of each waveform convolution
_FIRST_POOLED_LAYER = 3  # index of the first waveform layer whose statistics are features
_SPECTRUM_WIDTH = 96  # channels of the spectrogram convolutions
_STATISTIC_COUNT = 2 * (sum(_WAVE_WIDTHS[_FIRST_POOLED_LAYER:]) + _SPECTRUM_WIDTH)
_EMBEDDING_WIDTH = 128
_POWER_FLOOR = 1e-4  # about 60 dB below the clip's mean


class _Convolution(nn.Conv2d):
    """A convolution over time. It is 2D because only those have fast channels-last kernels on a CPU."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.training or torch.compiler.is_exporting():
            return super().forward(maps)
        # A convolution's kernel is compiled anew for each length of clip, and a matrix product's is not.
        padding = self.kernel_size[1] // 2
        frames = functional.pad(_convert_to_frames(maps), (0, 0, padding, padding))
        windows = frames.unfold(1, self.kernel_size[1], self.stride[1]).mT.flatten(2).contiguous()
        return _convert_to_maps(functional.linear(windows, self.weight.permute(0, 2, 3, 1).flatten(1)))


def _build_layer(inputs: int, outputs: int, *, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = _Convolution(inputs, outputs, (1, kernel), (1, stride), (0, kernel // 2), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _convert_to_maps(frames: Tensor) -> Tensor:
    return frames[:, None].permute(0, 3, 1, 2)


def _convert_to_frames(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


class Encoding(NamedTuple):
    """The frames that are pooled into features."""

    sample_count: int
    layers: list[tuple[Tensor, int]]
    """Each layer's (batch, time, channels), and its stride in samples."""


def _pool_window_statistics(frames: Tensor, frames_per_hop: int, hop_count: Any) -> Tensor:
    """Map one clip's (time, d) to (windows, 2d), as `pool_statistics` would map each window. A short clip repeats."""
    indices = torch.arange(hop_count * frames_per_hop, device=frames.device)
    frames = frames.float().index_select(0, indices % indices.new_full((), frames.shape[0]))
    hops = frames.reshape(hop_count, frames_per_hop, frames.shape[1])
    moments = torch.cat([hops.mean(1), hops.square().mean(1)], 1)
    mean, mean_square = functional.avg_pool1d(moments.T[None], HOPS_PER_WINDOW, 1)[0].T.chunk(2, 1)
    return torch.cat([mean, (mean_square - mean.square()).clamp_min(VARIANCE_FLOOR).sqrt()], 1)


class StudentNetwork(Countermeasure):
    """Seven convolutions on the waveform and its excitation, two on the spectrogram, and statistics pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.whitening = Whitening()
        self.wave_layers = nn.ModuleList([_build_layer(2 * _FIRST_STRIDE, _WAVE_WIDTHS[0])])
        self.wave_layers.extend(_build_layer(*widths, stride=2) for widths in pairwise(_WAVE_WIDTHS))
        self.spectrum_layers = nn.Sequential(
            nn.BatchNorm2d(BIN_COUNT),
            _build_layer(BIN_COUNT, _SPECTRUM_WIDTH, kernel=1),
            _build_layer(_SPECTRUM_WIDTH, _SPECTRUM_WIDTH),
        )
        self.embed = nn.Sequential(
            nn.BatchNorm1d(_STATISTIC_COUNT), nn.Linear(_STATISTIC_COUNT, _EMBEDDING_WIDTH), nn.ReLU()
        )
        self.head = nn.Linear(_EMBEDDING_WIDTH, 1)
        self.to(memory_format=torch.channels_last)

    def encode(self, wave: Tensor) -> Encoding:
        with use_full_precision(wave):
            residual, power = self.whitening(normalize_power(wave))
            signals = torch.stack([normalize_power(preemphasize(wave)), residual], 2)
        # Neighbouring samples become channels, as two channels alone would leave most SIMD lanes idle.
        maps = _convert_to_maps(split_into_frames(signals.flatten(1), 2 * _FIRST_STRIDE))
        spectrum_maps = self.spectrum_layers(_convert_to_maps((power + _POWER_FLOOR).log()))
        layers = [(_convert_to_frames(spectrum_maps), FRAME_HOP)]
        for depth, layer in enumerate(self.wave_layers):
            maps = layer(maps)
            if depth >= _FIRST_POOLED_LAYER:
                layers.append((_convert_to_frames(maps), _FIRST_STRIDE * 2**depth))
        return Encoding(wave.shape[1], layers)

    def _classify(self, statistics: Tensor) -> Outputs:
        with use_full_precision(statistics):
            embedding = self.embed(statistics)
            logits = convert_score_to_logits(self.head(embedding)[:, 0])
            return {"logits": logits, "embedding": embedding, "layers": statistics}

    def pool_clips(self, encoding: Encoding) -> Outputs:
        return self._classify(torch.cat([pool_statistics(frames) for frames, _ in encoding.layers], 1))

    def pool_windows(self, encoding: Encoding) -> Outputs:
        """Return one row for each window of the only clip in `encoding`."""
        hop_count = torch.sym_max(encoding.sample_count, WINDOW_SAMPLES) // HOP_SAMPLES
        layers = encoding.layers
        pooled = [_pool_window_statistics(frames[0], HOP_SAMPLES // stride, hop_count) for frames, stride in layers]
        return self._classify(torch.cat(pooled, 1))

    def forward(self, wave: Tensor) -> Outputs:
        return self.pool_clips(self.encode(wave))


class ScoreFusion(nn.Module):
    """Returns the calibrated score of the user's CM on audio like its training set, and the student's elsewhere."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.familiarity, self.calibration = nn.Linear(width, 1), nn.Linear(1, 1)

    def forward(self, student: Outputs, base: Outputs) -> Outputs:
        layers = torch.cat([student["layers"], base["layers"]], 1)
        base_weight = self.familiarity(layers)[:, 0].clamp(0, 1)
        score, base_score = compute_score(student), self.calibration(compute_score(base)[:, None])[:, 0]
        logits = convert_score_to_logits(score + base_weight * (base_score - score))
        return {"logits": logits, "embedding": student["embedding"], "layers": layers}


class Student(Countermeasure):
    kind = "student"
    is_trainable = False

    def __init__(
        self, network: StudentNetwork, base: Countermeasure | None = None, fusion: ScoreFusion | None = None
    ) -> None:
        super().__init__()
        self.network, self.base, self.fusion = network, base, fusion
        self.readout: nn.Linear | None = None
        """If set, it replaces the network's own classifier. It reads the network's layers, then the base's."""

    def get_spec(self) -> dict[str, Any]:
        return {"base": self.base and {"kind": self.base.kind, "spec": self.base.get_spec()}}

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        model = cls(StudentNetwork())
        if base := spec["base"]:
            model.base = NETWORKS[base["kind"]](**base["spec"])
            model.fusion = ScoreFusion(state["fusion.familiarity.weight"].shape[1])
        if "readout.weight" in state:
            model.readout = nn.Linear(state["readout.weight"].shape[1], 1)
        model.load_state_dict(state)
        return model

    def prepare(self, scratch: Path) -> None:
        if self.base:
            self.base.prepare(scratch)

    def forward(self, wave: Tensor) -> Outputs:
        return self.fuse_with_base(self.network(wave), wave)

    def fuse_with_base(self, student: Outputs, wave: Tensor) -> Outputs:
        return self._combine_outputs(student, self.base(wave) if self.base else None)

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        student = self.network.infer_sequentially(clips)
        return self._combine_outputs(student, self.base.infer_sequentially(clips) if self.base else None)

    def _combine_outputs(self, student: Outputs, base: Outputs | None) -> Outputs:
        if self.readout:
            layers = torch.cat([outputs["layers"] for outputs in (student, base) if outputs], 1)
            with use_full_precision(layers):
                student = student | {"logits": convert_score_to_logits(self.readout(layers.float())[:, 0])}
        return self.fusion(student, base) if base and self.fusion else student
