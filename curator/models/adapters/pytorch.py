"""A PyTorch module named as `package.module:factory`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from curator.errors import CuratorError
from curator.models.adapters import user_code
from curator.models.adapters.checkpoints import match_state_names
from curator.models.adapters.declared import ModelAdapter, split_classes_and_embedding
from curator.models.base import select_by_prefix
from curator.models.relocation import locate_directory
from curator.progress import log_info

_RELOAD_TOLERANCE: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-2}  # of test outputs across machines and devices
_BATCH_TOLERANCE: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-4}  # float32 rounding between batch sizes


class OwnModule(ModelAdapter):
    """`factory()` returns a module that maps (batch, samples) to outputs, with or without an embedding."""

    kind = "pytorch"
    is_trainable = True

    def __init__(self, declaration: dict[str, Any], factory: str, directory: str) -> None:
        super().__init__(declaration)
        self.factory, self.directory = factory, directory
        module_name = factory.partition(":")[0]
        directory = locate_directory(directory, f"{module_name.partition('.')[0]}*")
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # so that building twice gives one model
                self.module = user_code.call_factory(factory, directory)
        except Exception as error:  # the user's code can raise anything
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                cause = f"{error}. It must be installed, or be in {directory}"
            else:
                cause = f"{user_code.describe_error(error)}. It ran in the directory {Path.cwd()}"
            raise CuratorError(f"Cannot build `{factory}`: {cause}.") from error
        if not isinstance(self.module, nn.Module):
            raise CuratorError(f"`{factory}` returned a {type(self.module).__name__}, not a torch.nn.Module.")
        self._supports_batches: bool | None = None  # known after the first run
        self._changed_outputs = ""
        self._collect_sources()

    def _collect_sources(self) -> None:
        classes = [type(child).__module__ for child in self.module.modules()]
        self._sources = user_code.collect_sources([self.factory.partition(":")[0], *classes])

    def get_spec(self) -> dict[str, Any]:
        return super().get_spec() | {"factory": self.factory, "folder": self.directory}

    def get_cache_conditions(self) -> str:
        return user_code.compute_source_digest(self._sources) + self._changed_outputs

    def get_external_source_files(self) -> dict[str, str]:
        return user_code.get_uninstalled_files(self._sources)

    def get_saved_spec(self) -> dict[str, Any]:
        return self.get_spec() | {"behaviour": self.run_smoke_test()}

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        model = cls(spec["declaration"], spec["factory"], spec["folder"])
        model.load_weights(select_by_prefix(state, "module."))
        actual, expected = model.run_smoke_test(), spec["behaviour"]
        if len(actual) != len(expected) or not np.allclose(actual, expected, **_RELOAD_TOLERANCE):
            log_info(f"`{model.factory}` has changed since this model was saved. Scores use the current code.")
            # The cause may be outside the code, in a settings file or a library.
            model.has_changed_outputs, model._changed_outputs = True, str(np.round(actual, 2))
        return model

    def load_weights(self, state: dict[str, Tensor]) -> None:
        try:
            self.module.load_state_dict(match_state_names(state, self.module.state_dict()))
        except RuntimeError as error:
            raise CuratorError(
                f"The weights do not fit `{self.factory}`: {str(error).splitlines()[1].strip()[:300]}"
            ) from error

    def run_smoke_test(self) -> list[float]:
        single_outputs = super().run_smoke_test()
        if self._supports_batches is None:
            self._collect_sources()  # now with whatever its first run imported
            self._supports_batches = False
            with torch.no_grad(), suppress(Exception):  # it may be written for one clip at a time
                batch_outputs = self._run_batch(self.generate_test_windows())[0].flatten().tolist()
                self._supports_batches = np.allclose(batch_outputs, single_outputs, **_BATCH_TOLERANCE)
        return single_outputs

    def run_model(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._supports_batches or self.training:
            return self._run_batch(wave)
        # Something such as `wave / wave.max()` would let one clip change another's score.
        raw, embeddings = zip(*map(self._run_batch, wave.split(1)), strict=True)
        return torch.cat(raw), None if embeddings[0] is None else torch.cat(embeddings)

    def _run_batch(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        result = self.module(wave)
        if isinstance(result, Mapping):
            result = (result["logits"], result.get("embedding")) if "logits" in result else list(result.values())
        return split_classes_and_embedding(result if isinstance(result, tuple | list) else [result], len(wave))
