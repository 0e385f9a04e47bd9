"""Export of a model as one ONNX graph, from the waveform to the score, through `torch.export`."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.nn import functional

from curator.audio.inspection import MIN_TRIAL_SECONDS
from curator.errors import CuratorError
from curator.models.base import Countermeasure, Extractor, Outputs, compute_score
from curator.models.compaction import compact_features
from curator.models.dsp import preemphasize
from curator.models.networks.lcnn import Block
from curator.models.networks.lfcc import PowerSpectrogram, repeat_to_length
from curator.models.networks.student import Student
from curator.models.networks.whitening import build_dft_matrix, split_into_frames
from curator.models.onnx_runtime import DENSE_WINDOWS_KEY, OPSET, OnnxSession, convert_lstm_weights
from curator.models.windows import join_window_features
from curator.types import SAMPLE_RATE

INPUT_NAME, OUTPUT_NAMES = "wave", ("score", "window_features")
_EXAMPLE_SAMPLES = 5 * SAMPLE_RATE  # the length that is traced
_VERIFICATION_SAMPLE_COUNTS = (3001, 26_000, 100_003)  # lengths on both sides of the traced one
_SCORE_TOLERANCE = 0.01  # the accuracy to which scores agree across devices
_MIN_SAMPLES = round(MIN_TRIAL_SECONDS * SAMPLE_RATE)


class _Scorer(nn.Module):
    def __init__(self, model: Countermeasure) -> None:
        super().__init__()
        self.model = model

    def forward(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score, and the window features of each window for a `Student`, or else of the whole `wave`."""
        model, wave = self.model, repeat_to_length(wave, _MIN_SAMPLES)
        if isinstance(model, Student):
            encoding = model.network.encode(wave)
            outputs = model.fuse_with_base(model.network.pool_clips(encoding), wave)
            return compute_score(outputs), join_window_features(model, [model.network.pool_windows(encoding)])
        features = join_window_features(model, [source(wave) for source in model.sources])
        return features[:, -1], features


class _OnnxSpectrogram(nn.Module):
    """A `PowerSpectrogram` as a matrix product, which ONNX Runtime computes many times faster than its STFT."""

    transform: Tensor

    def __init__(self, spectrogram: PowerSpectrogram) -> None:
        super().__init__()
        self.hop, self.emphasis = spectrogram.hop, spectrogram.emphasis
        self.register_buffer("transform", build_dft_matrix(spectrogram.window, spectrogram.fft_size))

    def forward(self, wave: Tensor) -> Tensor:
        """The window is two hops long."""
        hops = split_into_frames(functional.pad(preemphasize(wave, self.emphasis), (self.hop, self.hop)), self.hop)
        real, imaginary = (torch.cat([hops[:, :-1], hops[:, 1:]], 2) @ self.transform).square().chunk(2, 2)
        return real + imaginary


class _CacheRoundedExtractor(nn.Module):
    """A probe's source, with its outputs rounded as in the cache that `curator score` reads."""

    def __init__(self, source: Extractor) -> None:
        super().__init__()
        self.source = source

    def forward(self, wave: Tensor) -> Outputs:
        return {name: compact_features(rows).float() for name, rows in self.source(wave).items()}


class _OnnxBlock(nn.Module):
    """An LCNN block whose max-feature-map is relu(a - b) + b, which ONNX Runtime fuses into the two convolutions."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.pool, self.norm, self.padding = block.pool, block.norm, block.layout.kernel // 2
        first, second = zip(*(tensor.chunk(2) for tensor in block.conv.parameters()), strict=True)
        self.difference = nn.ParameterList((a - b).contiguous() for a, b in zip(first, second, strict=True))
        self.second = nn.ParameterList(tensor.clone(memory_format=torch.contiguous_format) for tensor in second)

    def forward(self, maps: Tensor) -> Tensor:
        difference, second = (
            functional.conv2d(maps, weight, bias, padding=self.padding)
            for weight, bias in (self.difference, self.second)
        )
        return self.norm(self.pool(difference.relu() + second))


class _OnnxLstm(nn.Module):
    """A batch-first `nn.LSTM` as ONNX's own operator. The exporter would unroll it to the example's length."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.width, self.directions = lstm.hidden_size, 1 + lstm.bidirectional
        self.layers = nn.ModuleList(nn.ParameterList(convert_lstm_weights(lstm, n)) for n in range(lstm.num_layers))

    def forward(self, frames: Tensor) -> tuple[Tensor, None]:
        frames = frames.transpose(0, 1)
        direction = "bidirectional" if self.directions == 2 else "forward"
        options: dict[str, Any] = {"hidden_size": self.width, "direction": direction}
        for weights in self.layers:
            shape = (frames.shape[0], self.directions, frames.shape[1], self.width)
            states = torch.onnx.ops.symbolic(
                "LSTM", [frames, *weights.parameters()], options, dtype=frames.dtype, shape=shape
            )
            frames = states.transpose(1, 2).flatten(2)
        return frames.transpose(0, 1), None


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """Silence the exporter's reports on its internals, which no user can act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _make_traceable(model: Countermeasure) -> Countermeasure:
    for name, module in list(model.named_modules()):
        if name and module in model.sources:
            source = module.make_exportable()  # a user's model is cached in full precision
            model.set_submodule(name, source if source.is_user_declared else _CacheRoundedExtractor(source))
    return model.make_exportable()


def _export_graph(scorer: _Scorer, metadata: Mapping[str, str]) -> bytes:
    for name, module in list(scorer.named_modules()):
        if isinstance(module, nn.LSTM) and module.batch_first:
            scorer.set_submodule(name, _OnnxLstm(module))
        elif isinstance(module, Block):
            scorer.set_submodule(name, _OnnxBlock(module))
        elif isinstance(module, PowerSpectrogram) and len(module.window) == 2 * module.hop:
            scorer.set_submodule(name, _OnnxSpectrogram(module))
    program = torch.onnx.export(
        scorer.eval().requires_grad_(False),
        (torch.zeros(1, _EXAMPLE_SAMPLES),),
        input_names=[INPUT_NAME],
        output_names=OUTPUT_NAMES,
        dynamic_shapes=({1: "samples"},),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    # The exporter's full optimisation would drop the addition of a tiny constant, which guards a division.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update(metadata)
    if isinstance(scorer.model, Student):
        program.model.metadata_props[DENSE_WINDOWS_KEY] = "true"
    return program.model_proto.SerializeToString()


def export_onnx(model: Countermeasure, metadata: Mapping[str, str]) -> bytes:
    """Return a graph from `wave`, (1, samples) of any length, to `score`, (1,), and `window_features`.

    Tracing can silently fix a length or a branch, so the graph is verified against the model at other lengths.
    """
    generator = torch.Generator().manual_seed(0)
    waves = [0.1 * torch.randn(1, samples, generator=generator) for samples in _VERIFICATION_SAMPLE_COUNTS]
    scorer = _Scorer(_make_traceable(copy.deepcopy(model).cpu()))
    try:
        with _suppress_exporter_messages(), torch.no_grad():
            expected = torch.cat([scorer(wave)[0] for wave in waves])
            graph = _export_graph(scorer, metadata)
        session = OnnxSession(graph)
        actual = torch.tensor([session.run(wave=wave.numpy())[0].item() for wave in waves])
        torch.testing.assert_close(actual, expected, atol=_SCORE_TOLERANCE, rtol=0)
    except Exception as error:  # a user's code, the exporter and the runtime share no base error
        raise CuratorError(
            f"This '{model.kind}' model cannot be written as an ONNX graph that gives its scores at any clip length. "
            "Make one that can with `curator model compress`, or export to a .safetensors file."
        ) from error
    return graph
