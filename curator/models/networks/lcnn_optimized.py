"""The LCNN, optimized for gradients on a CPU, scoring on a CPU, and batches on a GPU."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from curator.models.base import Outputs, concatenate_outputs, pool_statistics
from curator.models.networks import lcnn
from curator.models.networks.lcnn_graph import build_scoring_graph, compute_spectrum
from curator.models.networks.lfcc import PowerSpectrogram
from curator.models.onnx_runtime import OnnxSession, load_cached_session
from curator.models.padding import PaddedBatch, create_mask

_POINTS_IN_CACHE = 25_000  # feature-map points in one chunk of a batch; measured with 1 MB of L2 cache


class _Block(lcnn.Block):
    def forward(self, maps: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(maps)
        if not maps.is_cpu:
            if self.training or not maps.requires_grad:
                return super().forward(maps)
            first, second = self.pool(_convolve_by_matmul(self.conv, maps)).chunk(2, 1)
            return self.norm(torch.maximum(first, second))
        # A few clips at a time stay in the CPU's cache. Normalisation needs the whole batch, so it comes after.
        chunk_size = max(1, _POINTS_IN_CACHE // (maps.shape[2] * maps.shape[3]))
        chunks = [self._convolve(chunk) for chunk in maps.split(chunk_size)]
        return self.norm(torch.cat(chunks) if len(chunks) > 1 else chunks[0])

    def _convolve(self, maps: Tensor) -> Tensor:
        maps = self.conv(maps) if maps.shape[1] > 1 else _convolve_single_channel(self.conv, maps)
        # Pooling and the max-feature-map both take maxima, so pooling first gives the same on a quarter of the data.
        first, second = self.pool(maps).chunk(2, 1)
        return second + (first - second).relu_()  # the maximum, with a far cheaper gradient than `torch.maximum`


def _convolve_by_matmul(conv: nn.Conv2d, maps: Tensor) -> Tensor:
    """Return `conv(maps)`. cuDNN plans each new clip length, which takes four times as long as its heatmap."""
    size = conv.kernel_size[0]
    patches = functional.pad(maps, [size // 2] * 4).unfold(2, size, 1).unfold(3, size, 1)
    rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
    return functional.linear(rows, conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


def _convolve_single_channel(conv: nn.Conv2d, maps: Tensor) -> Tensor:
    """Return `conv(maps)`, with the kernel's columns as channels. A single channel leaves most SIMD lanes idle."""
    padding, width = conv.kernel_size[1] // 2, maps.shape[3]
    padded = functional.pad(maps[:, 0], (padding, padding))
    shifted = torch.stack([padded[..., shift : shift + width] for shift in range(2 * padding + 1)], 3)
    return functional.conv2d(shifted.permute(0, 3, 1, 2), conv.weight.transpose(1, 3), conv.bias, padding=(padding, 0))


class Lcnn(lcnn.Lcnn):
    """The class name equals the reference implementation's, since it is part of every stored LCNN's fingerprint."""

    block_type = _Block
    spectrogram: PowerSpectrogram

    def __init__(self, head: str = "softmax", branch: bool = False) -> None:
        super().__init__(head, branch)
        self._session: OnnxSession | None = None
        self.to(memory_format=torch.channels_last)

    def prepare(self, scratch: Path) -> None:
        if self.device.type == "cpu" and self._session is None:
            self._session = load_cached_session(scratch / "scoring.onnx", lambda: build_scoring_graph(self))

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        if self._session is None:
            return super().infer_sequentially(clips)
        spectra = (compute_spectrum(clip, self.spectrogram) for clip in clips)
        results = [map(torch.from_numpy, self._session.run(spectrum=spectrum.numpy())) for spectrum in spectra]
        return concatenate_outputs(
            [self.forward_embedding(embedding) | {"layers": layers} for embedding, layers in results]
        )

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        """Run one padded batch. The padding is zeroed before each convolution, so it equals a single clip's padding."""
        batch = PaddedBatch.from_clips(clips)
        lengths = batch.lengths // self.spectrogram.hop + 1
        features = self.lfcc(self.spectrogram(batch.waves, batch.mask), lengths)
        maps, layers = (features * create_mask(lengths, features.shape[1])[..., None])[:, None], []
        for index, (block, layout) in enumerate(zip(self.blocks, lcnn.BLOCK_LAYOUTS, strict=True)):
            maps = block(maps)
            lengths = lengths // 2 if layout.pool else lengths
            mask = create_mask(lengths, maps.shape[2])
            maps = maps * mask[:, None, :, None]
            if index in lcnn.FEATURE_BLOCK_INDICES:
                layers.append(pool_statistics(lcnn.flatten_to_frames(maps), mask))
        frames = lcnn.flatten_to_frames(maps)
        packed = rnn.pack_padded_sequence(frames, lengths.cpu(), batch_first=True, enforce_sorted=False)
        context = rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=frames.shape[1])[0]
        embedding = (frames + context).sum(1) / mask.sum(1, keepdim=True)
        return self.forward_embedding(embedding) | {"layers": torch.cat(layers, 1)}
