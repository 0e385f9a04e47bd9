"""PC-DARTS with the cell that Ge et al. published (Interspeech 2021). The search itself is not repeated."""

from typing import Any

import torch
from torch import Tensor, nn

from curator.models.base import Outputs, SpectrogramCountermeasure, pool_statistics
from curator.models.networks.lfcc import Lfcc, PowerSpectrogram, repeat_to_length

# Two (operation, input node) edges for each of nodes 2 to 5.
_NORMAL = (("sep5", 0), ("sep5", 1), ("sep3", 2), ("dil5", 0), ("avg", 2), ("max", 3), ("avg", 2), ("avg", 4))
_REDUCTION = (("sep5", 1), ("sep3", 0), ("dil3", 2), ("avg", 0), ("dil5", 2), ("sep3", 3), ("dil3", 2), ("avg", 4))
_MIN_FRAMES = 251  # 4 s, the published input length
_MAX_MASKED_ROWS = 14  # frequency masking in training, as published
_FINAL_DROP_PATH = 0.2  # the drop-path probability at the end of training, as published


def _build_separable_conv(width: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    depthwise = nn.Conv2d(width, width, kernel, stride, kernel // 2 * dilation, dilation, groups=width, bias=False)
    return [nn.ReLU(), depthwise, nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width)]


def _build_operation(name: str, width: int, stride: int) -> nn.Module:
    if name == "avg":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    if name == "max":
        return nn.MaxPool2d(3, stride, 1)
    kernel = int(name[-1])
    if name.startswith("dil"):
        return nn.Sequential(*_build_separable_conv(width, kernel, stride, dilation=2))
    return nn.Sequential(*_build_separable_conv(width, kernel, stride), *_build_separable_conv(width, kernel, 1))


def _build_input_projection(in_channels: int, width: int, stride: int = 1) -> nn.Module:
    # With stride 2 this equals the published pair of half-width convolutions, which have no offset between them.
    return nn.Sequential(
        nn.ReLU(), nn.Conv2d(in_channels, width, 1, stride, bias=False), nn.BatchNorm2d(width, affine=False)
    )


def _build_downsampling(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels)]


class _Cell(nn.Module):
    def __init__(self, older: int, newer: int, width: int, is_reduction: bool, follows_reduction: bool) -> None:
        super().__init__()
        self.older = _build_input_projection(older, width, 1 + follows_reduction)
        self.newer = _build_input_projection(newer, width)
        edges = _REDUCTION if is_reduction else _NORMAL
        self.sources = [source for _, source in edges]
        self.edges = nn.ModuleList(
            _build_operation(name, width, 1 + (is_reduction and source < 2)) for name, source in edges
        )

    def forward(self, older: Tensor, newer: Tensor, drop_rate: float) -> Tensor:
        nodes = [self.older(older), self.newer(newer)]
        for start in range(0, len(self.edges), 2):
            left, right = (self.edges[edge](nodes[self.sources[edge]]) for edge in (start, start + 1))
            nodes.append(_drop_path(left, drop_rate) + _drop_path(right, drop_rate))
        return torch.cat(nodes[2:], 1)


def _drop_path(maps: Tensor, drop_rate: float) -> Tensor:
    return maps * nn.functional.dropout(maps.new_ones(len(maps), 1, 1, 1), drop_rate) if drop_rate else maps


class PcDarts(SpectrogramCountermeasure):
    kind = "pc-darts"

    def __init__(self, layers: int = 4, width: int = 16) -> None:
        super().__init__()
        self._size = {"layers": layers, "width": width}
        self.spectrogram = PowerSpectrogram(fft_size=1024, hop=256, window=1024, emphasis=0.0)
        self.lfcc = Lfcc(bins=513, bands=70, energy=False)
        self.stem = nn.Sequential(
            *_build_downsampling(1, width // 2), nn.ReLU(), *_build_downsampling(width // 2, width)
        )
        self.second_stem = nn.Sequential(nn.ReLU(), *_build_downsampling(width, width))
        self.cells = nn.ModuleList()
        older, newer, follows_reduction = width, width, True
        for index in range(layers):
            is_reduction = index in (layers // 3, 2 * layers // 3)
            width *= 1 + is_reduction
            self.cells.append(_Cell(older, newer, width, is_reduction, follows_reduction))
            older, newer, follows_reduction = newer, 4 * width, is_reduction
        self.head = nn.Linear(newer, 2)

    def get_spec(self) -> dict[str, Any]:
        return self._size

    def forward_power(self, power: Tensor) -> Outputs:
        # Short clips are repeated to 4 s, as published. Long ones are kept whole, so that every frame is scored.
        features = repeat_to_length(self.lfcc(power), _MIN_FRAMES).transpose(1, 2)
        if self.training:
            row_count = int(torch.randint(_MAX_MASKED_ROWS + 1, ()))
            start = int(torch.randint(features.shape[1] - row_count + 1, ()))
            features = features.index_fill(1, torch.arange(start, start + row_count, device=power.device), 0.0)
        older = self.stem(features[:, None])
        newer, layers = self.second_stem(older), []
        for cell in self.cells:
            older, newer = newer, cell(older, newer, _FINAL_DROP_PATH * self.training_progress * self.training)
            layers.append(pool_statistics(newer.flatten(2).transpose(1, 2)))
        embedding = newer.mean((2, 3))
        logits = self.head(embedding)
        return {"logits": logits, "score": logits[:, 1], "embedding": embedding, "layers": torch.cat(layers, 1)}
