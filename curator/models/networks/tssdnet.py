"""Res-TSSDNet (Hua et al., IEEE SPL 2021) on the waveform, and its 2D form on the spectrogram (Ge et al., 2022)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from curator.models.base import Countermeasure, Outputs, SpectrogramCountermeasure, pool_statistics
from curator.models.networks.lfcc import POWER_FLOOR, PowerSpectrogram

_WIDTHS = (16, 32, 64, 128, 128)  # channels of the stem and of each block, as published
_CONV = {1: nn.Conv1d, 2: nn.Conv2d}
_NORM = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d}


def _build_convolution(dimensions: int, in_width: int, out_width: int, kernel: int) -> nn.Module:
    return _CONV[dimensions](in_width, out_width, kernel, padding=kernel // 2, bias=False)


class _Residual(nn.Module):
    def __init__(self, dimensions: int, in_width: int, out_width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_build_convolution(dimensions, in_width, out_width, 3), _NORM[dimensions](out_width), nn.ReLU()),
            *(_build_convolution(dimensions, out_width, out_width, 3), _NORM[dimensions](out_width), nn.ReLU()),
            _build_convolution(dimensions, out_width, out_width, 3),
        )
        self.shortcut = _build_convolution(dimensions, in_width, out_width, 1)
        self.norm = _NORM[dimensions](out_width)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(self.main(maps) + self.shortcut(maps)).relu()


class _Body(nn.Module):
    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.stem = nn.Sequential(
            _build_convolution(dimensions, 1, _WIDTHS[0], 7), _NORM[dimensions](_WIDTHS[0]), nn.ReLU()
        )
        self.pool = nn.MaxPool1d(4) if dimensions == 1 else nn.MaxPool2d(2)
        self.blocks = nn.ModuleList(_Residual(dimensions, *pair) for pair in pairwise(_WIDTHS))
        self.dense = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, signal: Tensor) -> Outputs:
        maps, layers = self.stem(signal[:, None]), []
        for block in self.blocks:
            maps = block(self.pool(maps))
            if not self.training:
                layers.append(pool_statistics(maps.flatten(2).transpose(1, 2)))
        embedding = self.dense(maps.amax(2) if self.dimensions == 1 else maps.mean((2, 3)))
        outputs = {"logits": self.head(embedding), "embedding": embedding}
        return outputs | {"layers": torch.cat(layers, 1)} if layers else outputs


class ResTssdNet1d(Countermeasure):
    kind = "res-tssdnet-1d"

    def __init__(self) -> None:
        super().__init__()
        self.body = _Body(1)

    def forward(self, wave: Tensor) -> Outputs:
        return self.body(wave)


class ResTssdNet2d(SpectrogramCountermeasure):
    kind = "res-tssdnet-2d"

    def __init__(self) -> None:
        super().__init__()
        self.spectrogram = PowerSpectrogram(fft_size=320)
        self.body = _Body(2).to(memory_format=torch.channels_last)

    def forward_power(self, power: Tensor) -> Outputs:
        # In decibels, as in Hua's 2D network. On Ge's linear power a few loud bins dominate.
        return self.body(10 * (power + POWER_FLOOR).log10())
