"""PyTorch models in the form in which they are sent to a cluster's workers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch

from curator.files import write_file
from curator.models.base import Countermeasure, Extractor
from curator.models.hardware import select_device


@dataclass(frozen=True)
class SerializedModel:
    """A model serialised for a worker. A CM is sent as its spec and weights, since many networks cannot be pickled."""

    build: Callable[[], Extractor]
    threshold: float
    source_files: dict[str, str]

    @classmethod
    def from_model(cls, model: Extractor) -> Self:
        if not isinstance(model, Countermeasure):
            return cls(lambda: model, 0.0, {})
        parts = [part for part in model.modules() if isinstance(part, Countermeasure)]
        source_files = {name: text for part in parts for name, text in part.get_external_source_files().items()}
        build = partial(type(model).from_saved, model.get_saved_spec(), model.state_dict())
        return cls(build, model.threshold, source_files)

    def load_model(self, directory: Path, device: str) -> Extractor:
        torch.set_num_threads(1)
        for name, text in self.source_files.items():
            write_file(directory / name, text.encode())
        model = self.build()
        if isinstance(model, Countermeasure):
            model.threshold = self.threshold
        model.to(select_device(device)).eval().requires_grad_(False).prepare(directory)
        return model
