"""`model export`: write a model as one file that needs no workspace."""

import json
from pathlib import Path
from typing import Any

from curator.context import Context
from curator.detection.settings import DetectorSettings
from curator.evaluation.decisions import fit_recording_threshold
from curator.evaluation.operating_points import fit_model_calibration
from curator.evaluation.window_scores import load_window_head
from curator.files import write_file
from curator.inference.stored_models import load_stored_model
from curator.manifests.tables import check_output_path
from curator.models.base import Countermeasure
from curator.models.networks.probe import KernelHead, Probe
from curator.models.onnx_export import export_onnx
from curator.models.serialization import save_model
from curator.progress import log_info
from curator.store import lineage
from curator.store.lineage import ModelRecord
from curator.types import SAMPLE_RATE

_LANDMARK_TENSORS = ("landmarks", "landmark_weight")


def _describe_ancestor(record: ModelRecord) -> dict[str, Any]:
    """Omit the workspace's paths and settings, since the exported file is distributed."""
    return {
        "name": record.name,
        "kind": record.kind,
        "fingerprint": record.fingerprint,
        "made_at": record.made_at.isoformat(),
        "labels": record.details.get("labels", 0),
    }


def _describe_clip_data(model: Countermeasure) -> str | None:
    """Return a statement of what the file holds about single clips, or None if it holds nothing."""
    if isinstance(model, Probe) and isinstance(model.head, KernelHead):
        count = len(model.head.landmarks)
        return (
            f"This file holds {model.head.landmarks.shape[1]} features of each of {count:,} training and pool clips, "
            "but no audio or ids. `curator model compress` makes a model without them."
        )
    return (
        None if model.takes_audio else "This file holds the precomputed outputs of each clip, by a hash of its audio."
    )


def _remove_unused_landmarks(model: Countermeasure) -> None:
    """A landmark is one clip's features. Those with a weight cannot be removed without changing the scores."""
    if isinstance(model, Probe) and isinstance(head := model.head, KernelHead):
        is_used = head.landmark_weight.any(1)
        if is_used.any():
            model.head = head.with_tensors({name: getattr(head, name)[is_used] for name in _LANDMARK_TENSORS})


def export_model(
    context: Context, name: str | None, output: Path | None, *, reject_real: float | None = None, windows: bool = True
) -> Path:
    check_output_path(output, ".onnx", ".safetensors")
    with context.db.read() as tx:
        ancestors = lineage.get_ancestry(tx, lineage.find_model(tx, name).name)
    output = output or Path(f"{ancestors[0].name}.safetensors")
    context.check_overwrite(output)
    record, model = load_stored_model(context, name)
    threshold = model.threshold
    if reject_real is not None:
        threshold = fit_recording_threshold(context, record.name, model, reject_real)
    calibration = fit_model_calibration(context, record.name, model)
    window_head = load_window_head(context, model) if windows else None
    metadata = DetectorSettings(record.name, threshold, reject_real, calibration, window_head).to_metadata()
    model.threshold = threshold
    _remove_unused_landmarks(model)
    metadata |= {
        "lineage": list(map(_describe_ancestor, ancestors)),
        "sample_rate": SAMPLE_RATE,
        "clip_data": _describe_clip_data(model),
    }
    if output.suffix.lower() == ".onnx":
        encoded = {key: json.dumps(value) for key, value in metadata.items()}
        write_file(output, export_onnx(model, encoded | {"name": record.name}))
    else:
        save_model(model, output, metadata)
    log_info(f"'{record.name}' accepts scores above {threshold:+.2f}. {metadata['clip_data'] or ''}".rstrip())
    return output
