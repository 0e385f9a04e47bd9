"""`model import`: register a CM that was trained elsewhere."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference import stored_models
from curator.inference.polarity import check_polarity
from curator.lineage.adoption_status import describe_import
from curator.lineage.provenance import Provenance, register_import
from curator.manifests.scores import read_outputs
from curator.manifests.tables import TABLE_SUFFIXES
from curator.models.adapters import nii
from curator.models.adapters.declaration import SINGLE_SCORE_DECLARATION
from curator.models.adapters.declared import ModelAdapter
from curator.models.adapters.hugging_face import HuggingFaceClassifier
from curator.models.adapters.onnx_file import OnnxModel
from curator.models.adapters.precomputed import Precomputed
from curator.models.adapters.pytorch import OwnModule
from curator.models.base import Countermeasure
from curator.models.pretrained import pin_revision
from curator.models.serialization import load_model, read_header, read_weights
from curator.progress import format_count, log_info
from curator.store.arrays import to_key_array
from curator.store.lineage import ModelDetails, ModelRecord
from curator.trials.resolver import load_resolver

_FACTORY_PATTERN = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")
_HUB_PREFIX = "hf:"


def import_model(
    context: Context,
    source: str,
    *,
    name: str | None,
    weights: Path | None,
    threshold: float | None,
    trust_code: bool,
    declaration: dict[str, Any],
    provenance: Provenance,
    trust_polarity: bool,
) -> ModelRecord:
    """`declaration` contains the fields of a `Declaration` that the user set."""
    if threshold is not None and not math.isfinite(threshold):
        raise CuratorError(f"--threshold must be a finite number, not {threshold}.")
    path = Path(source).expanduser()
    default_name = source.partition(":")[0] if _is_factory(source) else path.stem
    if source.startswith(_HUB_PREFIX):
        default_name = Path(source.partition("@")[0]).stem
        source = _HUB_PREFIX + pin_revision(source.removeprefix(_HUB_PREFIX))
    if weights and not _is_factory(source):
        raise CuratorError(f"--weights needs a `package.module:factory` source, not {source}. Omit --weights.")
    if weights and not weights.is_file():
        raise CuratorError(f"There is no file {weights} for --weights.")
    model: Countermeasure | None = _create_adapter(context, source, path, weights, declaration)
    if isinstance(model, ModelAdapter):
        model.complete_declaration()
        threshold = None if threshold is None else model.convert_threshold(threshold)
    else:
        model = _load_builtin_model(path, declaration, trust_code)
    if not all(tensor.isfinite().all() for tensor in model.parameters()):
        raise CuratorError(f"{source} contains NaN or infinite weights.")
    if threshold is None and model.threshold:
        threshold = model.threshold
    model = stored_models.move_to_inference_device(context, model)
    details: ModelDetails = {"source": source}
    with context.lock_job("training"):
        if polarity := check_polarity(context, model, trust=trust_polarity):
            details["polarity"] = polarity
        record = register_import(context, model, details, provenance, name, default_name, threshold)
    for note in describe_import(record.details):
        log_info(note)
    return record


def _is_factory(source: str) -> bool:
    return bool(_FACTORY_PATTERN.fullmatch(source)) and not source.startswith(_HUB_PREFIX) and not Path(source).exists()


def _create_adapter(
    context: Context, source: str, path: Path, weights: Path | None, declaration: dict[str, Any]
) -> ModelAdapter | None:
    """Return the adapter for an external model, or None if `path` should contain a built-in network."""
    if source.startswith(_HUB_PREFIX):
        return HuggingFaceClassifier.from_hub(source.removeprefix(_HUB_PREFIX), declaration)
    if (path / "config.json").is_file():
        return HuggingFaceClassifier.from_hub(str(path), declaration)
    if _is_factory(source):
        module = OwnModule(declaration, source, str(Path.cwd()))
        if weights:
            module.load_weights(read_weights(weights))
        return module
    if not path.is_file():
        raise CuratorError(f"{source} is not a file, a Hugging Face directory, `hf:NAME` or `package.module:factory`.")
    if path.suffix.lower() == ".onnx":
        return OnnxModel.from_file(path, declaration)
    if path.suffix and path.suffix.lower() in (*TABLE_SUFFIXES, ".npz"):
        return _load_precomputed(context, path, declaration)
    return None


def _load_builtin_model(path: Path, declaration: dict[str, Any], trust_code: bool) -> Countermeasure:
    if {"score_by", "first_window"} & declaration.keys():
        raise CuratorError(f"{path} already defines how it scores, so omit --score-by and --first-window.")
    if read_header(path):
        return load_model(path, trust_code=trust_code)
    weights = read_weights(path)
    try:
        return nii.convert_checkpoint(weights)
    except CuratorError as error:
        advice = f"For your own network, run `curator model import package.module:factory --weights {path}`."
        raise CuratorError(f"Cannot import {path}: {error}. {advice}") from error


def _load_precomputed(context: Context, path: Path, declaration: dict[str, Any]) -> Precomputed:
    names, outputs, embeddings = read_outputs(path)
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise CuratorError(f"{path} lists '{duplicates[0]}' more than once.")
    rows = _map_keys_to_rows(context, path, names)
    indices = np.array(list(rows.values()), int)
    defaults = SINGLE_SCORE_DECLARATION if outputs.shape[1] == 1 else {}
    return Precomputed.from_arrays(defaults | declaration, to_key_array(rows), outputs[indices], embeddings[indices])


def _map_keys_to_rows(context: Context, path: Path, names: list[str]) -> dict[str, int]:
    """Return the row index of each content key. A recording's row applies to its segments that have no row."""
    with context.db.read() as tx:
        resolver = load_resolver(context, tx, names)
    matches = [[t for t in resolver.resolve_or_empty(name) if t.content_key and not t.excerpt] for name in names]
    unknown = [name for name, trials in zip(names, matches, strict=True) if not trials]
    if len(unknown) == len(names):
        example = "".join(names[:1])
        raise CuratorError(f"No trial in {path} (such as '{example}') is in this workspace. Run `curator add` first.")
    if unknown:
        row_count = format_count(len(unknown), "row")
        log_info(f"Ignored {row_count} naming no trial in this workspace, such as '{unknown[0]}'.")
    rows: dict[str, int] = {}
    for row in sorted(range(len(names)), key=lambda row: len(matches[row])):
        for trial in matches[row]:
            other = rows.setdefault(trial.content_key, row)
            if other != row and matches[other] == matches[row]:
                raise CuratorError(f"'{names[other]}' and '{names[row]}' in {path} both name '{trial.name}'. Keep one.")
    return rows
