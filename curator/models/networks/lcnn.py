"""LFCC, light CNN, LSTM, mean pooling and a linear head (Wang & Yamagishi, Interspeech 2021).

This is the reference implementation. `lcnn_optimized` computes the same outputs faster.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.base import Outputs, SpectrogramCountermeasure, pool_statistics
from curator.models.hardware import use_full_precision
from curator.models.networks.lfcc import Lfcc, PowerSpectrogram
from curator.types import BONAFIDE


class BlockLayout(NamedTuple):
    in_channels: int
    out_channels: int
    """Channels after the max-feature-map, which halves them."""
    kernel: int
    pool: bool
    has_norm: bool


BLOCK_LAYOUTS = (
    BlockLayout(1, 32, 5, pool=True, has_norm=False),
    BlockLayout(32, 32, 1, pool=False, has_norm=True),
    BlockLayout(32, 48, 3, pool=True, has_norm=True),
    BlockLayout(48, 48, 1, pool=False, has_norm=True),
    BlockLayout(48, 64, 3, pool=True, has_norm=False),
    BlockLayout(64, 64, 1, pool=False, has_norm=True),
    BlockLayout(64, 32, 3, pool=False, has_norm=True),
    BlockLayout(32, 32, 1, pool=False, has_norm=True),
    BlockLayout(32, 32, 3, pool=True, has_norm=False),
)
# Blocks whose activations are the `layers` feature. They retain information that the embedding discards.
FEATURE_BLOCK_INDICES = (2, 5, 8)
FRAME_WIDTH = 96  # of a frame that leaves the blocks: 32 channels by 3 rows
_DROPOUT = 0.7  # as published
_HIDDEN_WIDTH = 128  # of the AM-softmax head and the confidence branch, as published
_AM_SCALE = 20.0  # multiplies the cosine logits (Wang & Yamagishi, ICASSP 2022)
_AM_MARGIN = 0.9  # subtracted from the true class's cosine (the same paper)


class Block(nn.Module):
    """Convolution and max-feature-map (Wu et al., 2018), then pooling and normalisation where the layout has them."""

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__()
        self.layout = layout
        self.conv = nn.Conv2d(layout.in_channels, 2 * layout.out_channels, layout.kernel, padding=layout.kernel // 2)
        self.pool = nn.MaxPool2d(2) if layout.pool else nn.Identity()
        self.norm = nn.BatchNorm2d(layout.out_channels, affine=False) if layout.has_norm else nn.Identity()

    def forward(self, feature_maps: Tensor) -> Tensor:
        first, second = self.conv(feature_maps).chunk(2, 1)
        return self.norm(self.pool(torch.maximum(first, second)))


def flatten_to_frames(feature_maps: Tensor) -> Tensor:
    """Map (batch, channels, time, rows) to (batch, time, channels x rows)."""
    return feature_maps.transpose(1, 2).flatten(2)


class Lcnn(SpectrogramCountermeasure):
    kind = "lcnn"
    block_type: ClassVar[type[Block]] = Block

    def __init__(self, head: str = "softmax", branch: bool = False) -> None:
        super().__init__()
        self.spectrogram, self.lfcc = PowerSpectrogram(), Lfcc()
        self.blocks = nn.ModuleList(map(self.block_type, BLOCK_LAYOUTS))
        self.dropout = nn.Dropout(_DROPOUT)
        self.lstm = nn.LSTM(FRAME_WIDTH, FRAME_WIDTH // 2, num_layers=2, bidirectional=True, batch_first=True)
        is_am_softmax = head == "am-softmax"
        self.head = nn.Linear(FRAME_WIDTH, _HIDDEN_WIDTH if is_am_softmax else 2)
        self.centres = nn.Parameter(torch.empty(_HIDDEN_WIDTH, 2).uniform_(-1, 1)) if is_am_softmax else None
        self.margin = _AM_SCALE * _AM_MARGIN if is_am_softmax else 0.0
        self.branch = _build_confidence_branch(_HIDDEN_WIDTH if is_am_softmax else FRAME_WIDTH) if branch else None

    def get_spec(self) -> dict[str, Any]:
        return {"head": "softmax" if self.centres is None else "am-softmax", "branch": self.branch is not None}

    def forward_power(self, power: Tensor) -> Outputs:
        return self.forward_lfcc(self.lfcc(power))

    def forward_lfcc(self, features: Tensor) -> Outputs:
        feature_maps, layers = features[:, None], []
        for index, block in enumerate(self.blocks):
            feature_maps = block(feature_maps)
            if index in FEATURE_BLOCK_INDICES and not self.training:
                layers.append(pool_statistics(flatten_to_frames(feature_maps)))
        with use_full_precision(features):
            frames = flatten_to_frames(self.dropout(feature_maps)).float()
            outputs = self.forward_embedding((frames + self.lstm(frames)[0]).mean(1))
        return outputs | {"layers": torch.cat(layers, 1)} if layers else outputs

    def forward_embedding(self, embedding: Tensor) -> Outputs:
        outputs, branch_input = {"embedding": embedding, "logits": self.head(embedding)}, embedding
        if self.centres is not None:  # additive-margin softmax (Wang et al., 2018)
            branch_input = functional.normalize(outputs["logits"])
            logits = _AM_SCALE * (branch_input @ functional.normalize(self.centres, dim=0)).clamp(-1, 1)
            outputs |= {"logits": logits, "score": logits[:, BONAFIDE]}
        if self.branch is not None:
            outputs["branch"] = self.branch(branch_input)[:, 0]
        return outputs


def _build_confidence_branch(width: int) -> nn.Module:
    """Return the confidence head of DeVries & Taylor, 2018."""
    return nn.Sequential(nn.Linear(width, _HIDDEN_WIDTH), nn.Tanh(), nn.Linear(_HIDDEN_WIDTH, 1))
