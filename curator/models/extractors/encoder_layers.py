"""A frozen encoder's `transformers` layers, rewritten for speed. Channels come last, so convolutions are matmuls."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.hardware import use_full_precision
from curator.models.onnx_runtime import OnnxGraphBuilder, OnnxSession, load_cached_session

_FRAMES_IN_CACHE = 256  # frames in a block, sized to stay in the CPU cache
_FRAME_STEP = 32  # row counts are padded to multiples of this, since torch compiles a bfloat16 kernel for each shape


class FrozenLinear(nn.Module):
    """`nn.Linear` with its weights packed once. Torch's own float32 matmul runs at half speed on AMD CPUs."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)
        self.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.detach(), requires_grad=False)
        self._session: OnnxSession | None = None

    def load_session(self, graph_path: Path) -> None:
        self._session = self._session or load_cached_session(graph_path, self._build_graph)

    def forward(self, frames: Tensor) -> Tensor:
        if not frames.is_cpu:
            return functional.linear(frames, self.weight, self.bias)
        rows = frames.flatten(0, -2)
        if torch.is_autocast_enabled("cpu") or self.weight.dtype == torch.bfloat16:
            padding = -len(rows) % _FRAME_STEP
            padded = functional.pad(rows.bfloat16(), (0, 0, 0, padding)) if padding else rows.bfloat16()
            product = functional.linear(padded, *self._bfloat16_parameters)[: len(rows)]
        elif not torch.is_inference_mode_enabled():
            product = functional.linear(rows, self.weight, self.bias)
        else:
            self._session = self._session or OnnxSession(self._build_graph())
            product = torch.from_numpy(self._session.run(rows=rows.contiguous().numpy())[0])
        return product.unflatten(0, frames.shape[:-1])

    @cached_property
    def _bfloat16_parameters(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            return self.weight.bfloat16(), self.bias.bfloat16()

    def _build_graph(self) -> bytes:
        graph = OnnxGraphBuilder()
        rows = graph.add_input("rows", ["frames", self.weight.shape[1]])
        return graph.serialize(graph.Gemm(rows, self.weight, self.bias, transB=1))


def optimize_linear_layers(module: nn.Module) -> None:
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, FrozenLinear(layer.weight, layer.bias))


def _convert_to_linear(conv: Any) -> FrozenLinear:
    return FrozenLinear(conv.weight.transpose(1, 2).flatten(1), conv.bias)


def _extract_windows(frames: Tensor, kernel: int, stride: int) -> Tensor:
    """Map (batch, time, channels) to (batch, windows, kernel x channels)."""
    return frames.unfold(1, kernel, stride).transpose(2, 3).flatten(2)


class MatmulConvolution(nn.Module):
    def __init__(self, conv: Any) -> None:
        super().__init__()
        (self.kernel,), (self.stride,), (self.padding,) = conv.kernel_size, conv.stride, conv.padding
        self.linear = _convert_to_linear(conv)

    def forward(self, feature_maps: Tensor) -> Tensor:
        frames = functional.pad(feature_maps.mT, (0, 0, self.padding, self.padding))
        return self.linear(_extract_windows(frames, self.kernel, self.stride)).mT


class FramewiseLayer(nn.Module):
    """One layer of wav2vec 2.0's feature extractor, on (batch, time, channels), in blocks that stay in the cache."""

    def __init__(self, layer: Any, precision: torch.dtype) -> None:
        super().__init__()
        (self.kernel,), (self.stride,) = layer.conv.kernel_size, layer.conv.stride
        self.linear, self.activation, self.precision = _convert_to_linear(layer.conv), layer.activation, precision
        self.norm = getattr(layer, "layer_norm", nn.Identity())
        self._takes_waveform = layer.conv.in_channels == 1  # which needs more than bfloat16's 8 bits
        if not self._takes_waveform:
            self.to(precision)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output frames, and each channel's mean and variance over them."""
        if not self._takes_waveform:
            return self._forward_in_blocks(frames)
        with use_full_precision(frames):
            return self._forward_in_blocks(frames)

    def _forward_in_blocks(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        windows = _extract_windows(frames, self.kernel, self.stride)
        convolve: Callable[[Tensor], Tensor] = self._convolve
        if isinstance(self.norm, nn.GroupNorm):
            windows, weight = _fold_group_norm(windows, self.linear.weight, self.norm)
            convolve = partial(torch.bmm, mat2=weight)
        blocks, sums, squares = [], [], []
        for window_block in windows.split(_FRAMES_IN_CACHE if frames.is_cpu else windows.shape[1], 1):
            block = self.activation(convolve(window_block.contiguous()))
            blocks.append(block.to(self.precision) if self._takes_waveform else block)
            block = block.float()
            sums.append(block.sum(1))
            squares.append((block * block).sum(1))
        mean, power = (torch.stack(block_sums).double().sum(0) / windows.shape[1] for block_sums in (sums, squares))
        return torch.cat(blocks, 1), mean.float(), (power - mean.square()).clamp(min=0).float()

    def _convolve(self, windows: Tensor) -> Tensor:
        return self.norm(self.linear(windows))


def _fold_group_norm(windows: Tensor, weight: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    """Return `windows` and per-clip weights with `norm` folded in. Variances come from the windows' covariance."""
    centered = windows - windows.mean(1, keepdim=True)
    covariance = centered.double().mT @ centered.double() / windows.shape[1]
    variance = ((weight.double() @ covariance) * weight).sum(2).float()
    scaled = weight.T * (norm.weight / (variance + norm.eps).sqrt())[:, None]
    return functional.pad(centered, (0, 1), value=1.0), torch.cat([scaled, norm.bias.expand(len(scaled), 1, -1)], 1)


class ChannelsLastConvolution(nn.Module):
    """The positional convolution, with its weight norm applied once and its input kept channels-last."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(conv.weight.detach()[:, :, None].contiguous(memory_format=torch.channels_last))
        self.bias, self.shape = conv.bias, ((1, conv.stride[0]), (0, conv.padding[0]), 1, conv.groups)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return functional.conv2d(feature_maps[:, :, None], self.weight, self.bias, *self.shape)[:, :, 0]
