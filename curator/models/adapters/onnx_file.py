"""An ONNX model that takes the waveform, and returns the classes and optionally an embedding."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.models.adapters.declaration import SINGLE_SCORE_DECLARATION
from curator.models.adapters.declared import ModelAdapter, split_classes_and_embedding
from curator.models.onnx_runtime import OnnxSession, onnx
from curator.types import SAMPLE_RATE, Floats

_NUMPY_TYPES = {"float": "float32"}  # ONNX Runtime names the others as NumPy does


class OnnxModel(ModelAdapter):
    kind = "onnx"
    has_gradients = False

    def __init__(self, declaration: dict[str, Any], graph: Tensor) -> None:
        super().__init__(declaration)
        self.register_buffer("graph", graph)
        self._session = OnnxSession(graph.numpy().tobytes())

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        return cls(spec["declaration"], state["graph"])

    @classmethod
    def from_file(cls, path: Path, declaration: dict[str, Any]) -> Self:
        try:
            graph = onnx.load(path).SerializeToString()  # with any weights that are kept in side files
            session = OnnxSession(graph)
        except Exception as error:  # protobuf and the runtime share no base error
            raise CuratorError(f"{path} is not a usable ONNX model: {str(error).splitlines()[0]}") from error
        wave_inputs = [node for node in session.inputs if _classify_input(node.name) == "wave"]
        if len(wave_inputs) != 1:
            names = ", ".join(node.name for node in session.inputs)
            raise CuratorError(
                f"{path} takes {names}. Export it with the waveform as its only input, or with a mask or a length too."
            )
        if isinstance(length := wave_inputs[0].shape[-1], int):
            declaration = declaration | {"window": length}
        declaration = declaration | _read_preprocessor(path, declaration)
        is_curator_export = {"lineage", "threshold"} <= session.metadata.keys()  # from `curator model export`
        defaults = SINGLE_SCORE_DECLARATION if is_curator_export else {}
        model = cls(defaults | declaration, torch.frombuffer(bytearray(graph), dtype=torch.uint8))
        model.threshold = float(session.metadata["threshold"]) if is_curator_export else 0.0
        return model

    def run_model(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        output_count = 1 if "lineage" in self._session.metadata else None  # curator's exports add window scores
        results = [self._session.run(**self._build_inputs(row))[:output_count] for row in wave.detach().cpu().numpy()]
        stacked = [torch.from_numpy(np.stack(arrays)).to(wave.device) for arrays in zip(*results, strict=True)]
        return split_classes_and_embedding(stacked, len(wave))

    def _build_inputs(self, wave: Floats) -> dict[str, Any]:
        """Return the graph's inputs for one clip. Nothing is padded, so a mask covers every sample."""
        values = {"wave": wave, "mask": np.ones_like(wave), "padding": np.zeros_like(wave), "length": len(wave)}
        inputs = {}
        for node in self._session.inputs:
            value, dtype = values[_classify_input(node.name)], node.type.removeprefix("tensor(").removesuffix(")")
            inputs[node.name] = np.array(value, _NUMPY_TYPES.get(dtype, dtype), ndmin=len(node.shape))
        return inputs


def _read_preprocessor(model_path: Path, declaration: dict[str, Any]) -> dict[str, Any]:
    """Return the normalization and sample rate of a Hugging Face export. The Hub keeps graphs in `onnx/`."""
    directory = model_path.absolute().parent
    directories = [directory, directory.parent] if directory.name.lower() == "onnx" else [directory]
    paths = (directory / "preprocessor_config.json" for directory in directories)
    if not (path := next(filter(Path.is_file, paths), None)):
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CuratorError(f"{path} is not valid JSON: {error}.") from error
    declared_rate = declaration.get("sample_rate", SAMPLE_RATE)
    sample_rate = settings.get("sampling_rate", declared_rate)
    if declared_rate not in (SAMPLE_RATE, sample_rate):
        raise CuratorError(f"--sample-rate is {declared_rate}, but {path} has sampling_rate={sample_rate}. Omit it.")
    return {"standardise": bool(settings.get("do_normalize")), "sample_rate": sample_rate}


def _classify_input(name: str) -> str:
    """Hugging Face's `attention_mask` marks the audio, fairseq's `padding_mask` the padding; NeMo takes a `length`."""
    name = name.lower()
    if "mask" in name:
        return "padding" if "pad" in name else "mask"
    return "length" if "length" in name else "wave"
