"""User confirmation of an operation that removes labels from training."""

from collections.abc import Callable
from typing import TypeAlias

from curator.errors import CuratorError

Confirmation: TypeAlias = bool | Callable[[str], bool]
"""A decision, or a callback that receives a description of the consequence and returns the decision."""


def require_confirmation(confirmation: Confirmation, consequence: str) -> None:
    if not (confirmation(consequence) if callable(confirmation) else confirmation):
        raise CuratorError(f"{consequence} Nothing was changed. To proceed, pass --yes (confirm=True in Python).")
