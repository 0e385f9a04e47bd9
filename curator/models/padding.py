"""Zero-padded batches of clips of unequal length, which a GPU processes in one pass."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn

from curator.types import SAMPLE_RATE

_LENGTH_STEP = SAMPLE_RATE // 2  # batch lengths are multiples of this, since cuDNN and cuFFT plan each new shape


def create_mask(lengths: Tensor, size: int) -> Tensor:
    """Return (batch, `size`): True at the first `lengths` indices of each row."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class PaddedBatch(NamedTuple):
    waves: Tensor
    """(batch, samples)."""
    lengths: Tensor
    """(batch,): each clip's sample count, on the device of `waves`."""

    @classmethod
    def from_clips(cls, clips: Sequence[Tensor]) -> Self:
        waves = rnn.pad_sequence(list(clips), batch_first=True)
        lengths = torch.tensor(list(map(len, clips))).to(waves.device, non_blocking=True)
        return cls(functional.pad(waves, (0, -waves.shape[1] % _LENGTH_STEP)), lengths)

    @property
    def mask(self) -> Tensor:
        return create_mask(self.lengths, self.waves.shape[1])

    def standardize_waves(self, epsilon: float = 1e-7) -> Tensor:
        """Return `standardize_waveform` of each clip, with the padding still zero."""
        lengths = self.lengths[:, None]
        centered = (self.waves - self.waves.sum(1, keepdim=True) / lengths) * self.mask
        return centered / (centered.square().sum(1, keepdim=True) / lengths + epsilon).sqrt()
