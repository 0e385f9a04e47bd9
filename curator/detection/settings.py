"""What an exported model carries besides its weights: all that it takes to repeat the workspace's verdicts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from curator.audio.inspection import MAX_TRIAL_SECONDS, MIN_TRIAL_SECONDS
from curator.audio.windows import HOP_SAMPLES, WINDOW_SAMPLES
from curator.detection.windows import WindowHead
from curator.errors import CuratorError
from curator.metrics.calibration import Calibration
from curator.types import SAMPLE_RATE

# A threshold holds only for the methods that it was measured with. Raise a `revision` whenever its code changes scores.
METHODS = {
    "segmentation": {
        "method": "pauses",
        "revision": 2,
        "min_seconds": MIN_TRIAL_SECONDS,
        "max_seconds": MAX_TRIAL_SECONDS,
        "window_seconds": WINDOW_SAMPLES / SAMPLE_RATE,
        "window_hop_seconds": HOP_SAMPLES / SAMPLE_RATE,
    },
    "aggregation": {"method": "lowest-channel-mean", "revision": 2},
}


@dataclass(frozen=True)
class DetectorSettings:
    name: str
    threshold: float
    reject_real: float | None
    """The bona fide rejection rate that set `threshold`, or None for the model's own threshold."""
    calibration: Calibration | None
    window_head: WindowHead | None

    def to_metadata(self) -> dict[str, Any]:
        return asdict(self) | METHODS

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], path: str) -> Self:
        """Read the result of `to_metadata`. Only `threshold` is required, since a stored model has nothing else."""
        for key, expected in METHODS.items():
            if metadata.get(key, expected) != expected:
                raise CuratorError(
                    f"{path} was exported with {key}={metadata[key]}, but this version of curator has {expected}. "
                    "Use the version that exported it, or export the model again."
                )
        calibration, window_head = metadata.get("calibration"), metadata.get("window_head")
        return cls(
            metadata.get("name", path),
            metadata["threshold"],
            metadata.get("reject_real"),
            calibration and Calibration(**calibration),
            window_head and WindowHead(**window_head),
        )
