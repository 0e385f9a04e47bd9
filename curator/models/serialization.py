"""Model files: safetensors with a JSON header. No file's pickled code is ever run."""

import json
import warnings
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from curator.errors import CuratorError
from curator.files import write_file
from curator.models import NETWORKS
from curator.models.base import Countermeasure
from curator.models.relocation import use_model_location

_HEADER_KEY = "curator"
_FORMAT_VERSION = 1
_CORRUPT_FILE_ERRORS = (UnpicklingError, SafetensorError, RuntimeError, EOFError, LookupError, ValueError)


def save_model(model: Countermeasure, path: Path, notes: dict[str, Any] | None = None) -> None:
    header = {
        "format": _FORMAT_VERSION,
        "kind": model.kind,
        "spec": model.get_saved_spec(),
        "threshold": model.threshold,
        "notes": notes or {},
    }
    state = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in model.state_dict().items()
    }
    write_file(path, safetensors.torch.save(state, {_HEADER_KEY: json.dumps(header)}))


def read_header(path: Path) -> dict[str, Any] | None:
    """Return the JSON header, or None if `save_model` did not write `path`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[_HEADER_KEY])
    except (SafetensorError, KeyError, OSError, ValueError):
        return None


def load_model(path: str | Path, *, trust_code: bool = False) -> Countermeasure:
    """Load a file from `curator model export`. One that names a Python factory needs `trust_code`."""
    header = read_header(Path(path))
    if header is None:
        raise CuratorError(f"{path} is missing or damaged, or is not a model that curator saved.")
    if header["format"] > _FORMAT_VERSION:
        raise CuratorError(f"{path} was saved by a newer curator, in format {header['format']}. Upgrade curator.")
    if not trust_code and (factory := _find_factory(header)):
        raise CuratorError(f"{path} would run the Python code `{factory}`. If you trust it, pass --trust-code.")
    with use_model_location(Path(path)):
        model = NETWORKS[header["kind"]].from_saved(header["spec"], read_weights(Path(path)))
    model.threshold = header.get("threshold", 0.0)
    return model.eval().requires_grad_(False)


def _find_factory(header: dict[str, Any]) -> str | None:
    spec = header["spec"]
    return spec.get("factory") or (_find_factory(spec["base"]) if spec.get("base") else None)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a safetensors file or a PyTorch checkpoint."""
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except _CORRUPT_FILE_ERRORS as error:
        raise CuratorError(
            f"{path} is damaged, is not a checkpoint, or holds pickled code, which is never run. "
            "Save plain weights with torch.save(model.state_dict(), ...)."
        ) from error
    for wrapper_key in ("state_dict", "model_state_dict", "model"):
        if isinstance(checkpoint, dict) and isinstance(checkpoint.get(wrapper_key), dict):
            checkpoint = checkpoint[wrapper_key]
    if not isinstance(checkpoint, dict) or not all(isinstance(value, Tensor) for value in checkpoint.values()):
        raise CuratorError(f"{path} holds no state dict; expected a mapping from names to tensors.")
    return checkpoint
