"""ONNX Runtime sessions and graph construction. A session uses one core: the engine's workers give the parallelism."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lazy_loader
import numpy as np
import onnxruntime

from curator.files import write_file
from curator.types import Floats

if TYPE_CHECKING:
    from torch import Tensor, nn

onnx = lazy_loader.load("onnx")  # slow to import, and only for making or reading graphs
DENSE_WINDOWS_KEY = "dense_windows"  # in the metadata of an export that gives all windows' features in one run
OPSET = 18  # the lowest that torch's exporter writes; ONNX Runtime has run it since 1.14
_IR_VERSION = 8  # the version that was released with that opset
_LSTM_GATE_ORDER = [0, 3, 1, 2]  # ONNX orders the gates input, output, forget, cell; torch input, forget, cell, output


def convert_lstm_weights(lstm: "nn.LSTM", layer_index: int) -> "list[Tensor]":
    """Return the inputs W, R and B of ONNX's LSTM operator for one layer of `lstm`."""
    import torch  # the rest of this module also serves an installation without torch

    direction_count = 1 + lstm.bidirectional
    by_role = zip(*lstm.all_weights[layer_index * direction_count :][:direction_count], strict=True)
    input_weight, hidden_weight, *biases = (
        torch.stack(tensors).unflatten(1, (4, -1))[:, _LSTM_GATE_ORDER].flatten(1, 2) for tensors in by_role
    )
    return [input_weight, hidden_weight, torch.cat(biases, 1)]


class OnnxSession:
    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False  # it would keep a memory plan for every clip length
        options.log_severity_level = 4
        self._graph = graph
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.inputs = self._session.get_inputs()
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxSession, (self._graph,)

    def run(self, /, **inputs: Any) -> list[Floats]:
        return self._session.run(None, inputs)


def load_cached_session(path: Path, build_graph: Callable[[], bytes]) -> OnnxSession:
    """Return a session on the graph at `path`, which is built if missing. Building imports `onnx`, in over a second."""
    if not path.exists():
        write_file(path, build_graph())
    return OnnxSession(path.read_bytes())


class OnnxGraphBuilder:
    """`graph.Relu(x)` adds a node and returns the name of its output. Array arguments become constants."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="graph")

    def add_input(self, name: str, shape: list[int | str]) -> str:
        self._graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def declare_shape(self, name: str, shape: list[int | str]) -> None:
        self._graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add_node(*inputs: Any, **attributes: Any) -> str:
            names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
            output = f"{operator}{len(self._graph.node)}"
            self._graph.node.append(onnx.helper.make_node(operator, names, [output], output, **attributes))
            return output

        return add_node

    def _add_constant(self, values: Any) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def serialize(self, *outputs: str) -> bytes:
        self._graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
        opset = onnx.helper.make_opsetid("", OPSET)
        return onnx.helper.make_model(self._graph, opset_imports=[opset], ir_version=_IR_VERSION).SerializeToString()
