"""Scores or logits, and perhaps embeddings, that the user computed elsewhere."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.models.adapters.declared import ModelAdapter
from curator.types import Floats, Keys


class Precomputed(ModelAdapter):
    kind = "precomputed"
    has_gradients = False
    takes_audio = False
    keys: Tensor
    raw: Tensor
    embeddings: Tensor

    def __init__(self, declaration: dict[str, Any], keys: Tensor, raw: Tensor, embeddings: Tensor) -> None:
        super().__init__(declaration)
        for name, tensor in {"keys": keys, "raw": raw, "embeddings": embeddings}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        return cls(spec["declaration"], **state)

    @classmethod
    def from_arrays(cls, declaration: dict[str, Any], keys: Keys, raw: Floats, embeddings: Floats) -> Self:
        return cls(declaration, *map(torch.from_numpy, (keys.view(np.uint8).reshape(len(keys), -1), raw, embeddings)))

    def get_outputs(self) -> tuple[Keys, dict[str, Floats]]:
        """Return the content keys and their outputs."""
        arrays = {name: rows.cpu().numpy() for name, rows in self.declaration.convert_outputs(self.raw).items()}
        if self.embeddings.shape[1]:
            arrays["embedding"] = self.embeddings.cpu().numpy()
        return self.keys.cpu().numpy().view("S32")[:, 0], arrays

    def drop_rows(self, keys: Keys) -> Self:
        """Return a copy without the rows whose content keys are in `keys`."""
        keep_mask = torch.from_numpy(~np.isin(self.get_outputs()[0], keys))
        state = {name: rows.cpu()[keep_mask] for name, rows in self.state_dict().items()}
        model = self.from_saved(self.get_spec(), state)
        model.threshold = self.threshold
        return model

    def convert_threshold(self, native_threshold: float) -> float:
        return self.declaration.convert_threshold(native_threshold, self.raw.shape[1])

    def complete_declaration(self) -> None:
        self.declaration.validate_outputs(self.raw)

    def run_model(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        raise CuratorError("This model is a table of precomputed outputs, and cannot run on audio.")
