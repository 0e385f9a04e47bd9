"""The LCNN from one clip's spectrum to its embedding, as a graph that ONNX Runtime runs near the CPU's peak rate.

It is built node by node, which takes milliseconds. Torch's exporter takes many seconds, on every first use.
"""

import math
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.base import VARIANCE_FLOOR
from curator.models.networks import lcnn
from curator.models.networks.lfcc import BIN_COUNT, FFT_SIZE, POWER_FLOOR
from curator.models.onnx_runtime import OnnxGraphBuilder, convert_lstm_weights

_POOLED_CORNERS = ((0, 0), (0, 1), (1, 1), (1, 0))


def compute_spectrum(clip: Tensor, spectrogram: Any) -> Tensor:
    """Return (frames, 2 x bins) of real and imaginary parts. ONNX Runtime's STFT is 30 times slower than torch's."""
    window = spectrogram.window
    emphasized = functional.pad(clip, (len(window) // 2, len(window) // 2))
    emphasized[len(window) // 2 + 1 : -len(window) // 2].sub_(clip[:-1], alpha=spectrogram.emphasis)
    frames = emphasized.unfold(0, len(window), spectrogram.hop) * window
    return torch.view_as_real(torch.fft.rfft(frames, FFT_SIZE)).flatten(1)


@torch.no_grad()
def build_scoring_graph(model: lcnn.Lcnn) -> bytes:
    """Return a graph from `spectrum` to the embedding and the `layers` feature."""
    graph, layers = OnnxGraphBuilder(), []
    maps = _add_lfcc(graph, graph.add_input("spectrum", ["frames", 2 * BIN_COUNT]), model.lfcc)
    for index, block in enumerate(model.blocks):
        maps = (_add_block if index else _add_first_block)(graph, maps, block)
        if index in lcnn.FEATURE_BLOCK_INDICES:
            layers += _add_statistics_pooling(graph, maps)
    frames = context = graph.Reshape(graph.Transpose(maps, perm=[2, 0, 1, 3]), [-1, 1, lcnn.FRAME_WIDTH])
    for layer_index in range(model.lstm.num_layers):
        weights = convert_lstm_weights(model.lstm, layer_index)
        states = graph.LSTM(context, *weights, direction="bidirectional", hidden_size=model.lstm.hidden_size)
        context = graph.Reshape(states, [-1, 1, lcnn.FRAME_WIDTH])
    embedding = graph.ReduceMean(graph.Add(frames, context), [0], keepdims=0)
    return graph.serialize(embedding, graph.Concat(*layers, axis=1))


def _add_lfcc(graph: OnnxGraphBuilder, spectrum: str, lfcc: Any) -> str:
    # The frame's energy is one more filter, which replaces the first coefficient.
    filters = functional.pad(lfcc.filters, (1, 0), value=1 / FFT_SIZE).repeat_interleave(2, 0)
    transform = torch.block_diag(torch.ones(1, 1), lfcc.dct[:, 1:]) / math.log(10)
    bands = graph.MatMul(graph.Mul(spectrum, spectrum), filters)
    orders = [graph.MatMul(graph.Log(graph.Add(bands, torch.tensor(POWER_FLOOR))), transform)]
    for _ in range(2):
        padded = graph.Pad(orders[-1], [1, 0, 1, 0], mode="edge")
        orders.append(graph.Sub(graph.Slice(padded, [2], [2**62]), graph.Slice(padded, [0], [-2])))
    return graph.Unsqueeze(graph.Concat(*orders, axis=1), [0, 1])


def _get_mfm_parameters(block: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the weight and bias of each max-feature-map term, with batch norm folded in: it commutes with max."""
    halves = zip(block.conv.weight.chunk(2), block.conv.bias.chunk(2), strict=True)
    if not isinstance(block.norm, nn.BatchNorm2d):
        return list(halves)
    norm: Any = block.norm
    scale = (norm.running_var + norm.eps).rsqrt()
    return [(weight * scale[:, None, None, None], (bias - norm.running_mean) * scale) for weight, bias in halves]


def _add_maximum(graph: OnnxGraphBuilder, differences: list[str], last: str) -> str:
    """Add the maximum of terms given as consecutive `differences` and the `last` term, by max(a, b) = relu(a - b) + b.

    The runtime fuses each addition and each relu into the convolution that gives its term.
    """
    return reduce(lambda total, term: graph.Add(graph.Relu(total), term), [*differences, last])


def _add_block(graph: OnnxGraphBuilder, maps: str, block: Any) -> str:
    (weight, bias), (other_weight, other_bias) = _get_mfm_parameters(block)
    pads = [block.layout.kernel // 2] * 4
    difference = graph.Conv(maps, weight - other_weight, bias - other_bias, pads=pads)
    maps = _add_maximum(graph, [difference], graph.Conv(maps, other_weight, other_bias, pads=pads))
    return graph.MaxPool(maps, kernel_shape=[2, 2], strides=[2, 2]) if block.layout.pool else maps


def _add_first_block(graph: OnnxGraphBuilder, maps: str, block: Any) -> str:
    """Fuse pooling into the maximum: with one input channel, writing the maps costs more than computing them."""
    padding = block.layout.kernel // 2
    terms = [
        (functional.pad(weight, (right, 1 - right, down, 1 - down)), bias)
        for down, right in _POOLED_CORNERS
        for weight, bias in _get_mfm_parameters(block)
    ]
    differences = [
        (weight - next_weight, bias - next_bias) for (weight, bias), (next_weight, next_bias) in pairwise(terms)
    ]
    convolved = []
    for weight, bias in (*differences, terms[-1]):
        # Most of these kernels have an empty row or column, which costs as much as a full one.
        edges = weight[:, :, 0], weight[..., 0], weight[:, :, -1], weight[..., -1]
        top, left, bottom, right = trims = [int(not edge.any()) for edge in edges]
        kernel = functional.pad(weight, (-left, -right, -top, -bottom))
        convolved.append(graph.Conv(maps, kernel, bias, pads=[padding - trim for trim in trims], strides=[2, 2]))
        # The runtime fuses only tensors that are declared to have the same shape.
        graph.declare_shape(convolved[-1], [1, block.layout.out_channels, "pooled frames", "pooled rows"])
    return _add_maximum(graph, convolved[:-1], convolved[-1])


def _add_statistics_pooling(graph: OnnxGraphBuilder, maps: str) -> list[str]:
    mean = graph.ReduceMean(maps, [2])
    centered = graph.Sub(maps, mean)
    variance = graph.Add(graph.ReduceMean(graph.Mul(centered, centered), [2]), torch.tensor(VARIANCE_FLOOR))
    return [graph.Flatten(mean), graph.Flatten(graph.Sqrt(variance))]
