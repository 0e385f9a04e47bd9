"""The result type of `check`."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Literal["error", "warning"]
    """An error is damage to the workspace. A warning is about the data."""
    summary: str
    advice: str
    examples: list[str] = field(default_factory=list)
