"""Frozen feature extractors that a probe reads."""

from typing import TYPE_CHECKING

from curator.registry import Registry

if TYPE_CHECKING:
    from curator.models.extractors.base import FeatureExtractor

EXTRACTORS: "Registry[type[FeatureExtractor]]" = Registry(
    "feature extractor",
    "curator.extractors",
    {
        "encoder": "curator.models.extractors.encoder:SpeechEncoder",
        "excitation": "curator.models.extractors.excitation:Excitation",
    },
)
