"""A model that `model export` wrote as ONNX, run without torch."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from curator.audio.windows import cut_windows
from curator.models.onnx_runtime import DENSE_WINDOWS_KEY, OnnxSession
from curator.types import Floats, Ints


class ExportedOnnxModel:
    def __init__(self, graph: bytes) -> None:
        self._graph, self._session = graph, OnnxSession(graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_once, (self._graph,)

    def read_metadata(self) -> dict[str, Any] | None:
        """Return the decoded metadata, or None if `model export` did not write this graph."""
        metadata = self._session.metadata
        if not {"lineage", "threshold"} <= metadata.keys():
            return None
        return {key: text if key == "name" else json.loads(text) for key, text in metadata.items()}

    def score_segment(self, wave: Floats, indices: Ints | None) -> tuple[float, Floats | None]:
        """Return the same as `curator.models.windows.score_segment`."""
        score, *features = self._session.run(wave=wave[None])
        if indices is None:
            return score.item(), None
        if DENSE_WINDOWS_KEY in self._session.metadata:
            return score.item(), features[0][indices]
        rows = [self._session.run(wave=window[None])[1] for window in cut_windows(wave, indices)]
        return score.item(), np.concatenate(rows)


@lru_cache(maxsize=1)
def _load_once(graph: bytes) -> ExportedOnnxModel:
    """A worker process receives the model with every batch, and creates its session only once."""
    return ExportedOnnxModel(graph)
