"""The protocol of the entries of `EXTRACTORS`."""

from pathlib import Path
from typing import Any

from curator.config import ProbeConfig
from curator.models.base import Extractor


class FeatureExtractor(Extractor):
    """Frozen features for a probe. `forward` maps (batch, samples) to `{"embedding": (batch, d)}`, differentiably.

    A probe's file stores `get_spec()`, which is passed back to the constructor as keywords, and the state dict.
    """

    @classmethod
    def get_options(cls, settings: ProbeConfig, workspace_root: Path) -> dict[str, Any]:
        """Return the constructor's arguments for a new extractor under `settings`."""
        return {}

    def describe_features(self) -> str:
        """Return a noun phrase for the description of a probe that reads this extractor."""
        return f"{type(self).__name__} features"
