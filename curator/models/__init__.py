"""Countermeasures: the built-in networks, the probe, and adapters for users' own models."""

from typing import TYPE_CHECKING

from curator.registry import Registry

if TYPE_CHECKING:
    from curator.models.base import Countermeasure

NETWORKS: "Registry[type[Countermeasure]]" = Registry(
    "kind of model",
    "curator.models",
    {
        "lcnn": "curator.models.networks.lcnn_optimized:Lcnn",
        "res-tssdnet-1d": "curator.models.networks.tssdnet:ResTssdNet1d",
        "res-tssdnet-2d": "curator.models.networks.tssdnet:ResTssdNet2d",
        "pc-darts": "curator.models.networks.pcdarts:PcDarts",
        "student": "curator.models.networks.student:Student",
        "probe": "curator.models.networks.probe:Probe",
        "pytorch": "curator.models.adapters.pytorch:OwnModule",
        "hugging-face": "curator.models.adapters.hugging_face:HuggingFaceClassifier",
        "onnx": "curator.models.adapters.onnx_file:OnnxModel",
        "precomputed": "curator.models.adapters.precomputed:Precomputed",
    },
)


def is_head_only(kind: str) -> bool:
    """Return whether models of `kind` are heads on frozen features, whose scores take seconds to recompute."""
    return kind in NETWORKS.names() and NETWORKS[kind].has_frozen_features
